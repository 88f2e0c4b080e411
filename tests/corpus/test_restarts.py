"However the work is shared or interrupted, the corpus is the same bytes."

import itertools
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ulmfit_dist.base.errors import UlmfitError
from ulmfit_dist.corpus import shards
from ulmfit_dist.corpus.prepare import prepare_corpus
from ulmfit_dist.corpus.store import Corpus
from ulmfit_dist.corpus.tokenizers.kinds import WordTokenizer

FORK = multiprocessing.get_context("fork")
pytestmark = [pytest.mark.full, pytest.mark.usefixtures("small_shards")]


def contents(folder):
    "Every file in `folder`, hidden ones too."
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved_shards(folder):
    "The shards in `folder`, each with what tells it from a second making of itself."
    return {(path.name, path.stat().st_mtime_ns) for path in folder.glob(".prepare/shards/*.npz")}


def start(function, *args):
    process = FORK.Process(target=function, args=args)
    process.start()
    return process


def finish(process):
    process.join(120)
    process.kill()
    return process.exitcode


@pytest.fixture
def source(texts, tmp_path):
    path = tmp_path / "source.csv"
    path.write_text("text,label\n" + "".join(f"{text},{len(text) % 3}\n" for text in texts), "utf-8")
    return path


@pytest.fixture
def expected(source, tmp_path, small_shards):
    prepare_corpus(source, tmp_path / "reference", workers=1)
    assert len(saved_shards(tmp_path / "reference")) > 10
    return contents(tmp_path / "reference")


def on_each_shard(monkeypatch, action):
    "Call `action` with each shard's texts before they are cut, here and in forked processes."
    cut = WordTokenizer.cut
    monkeypatch.setattr(
        WordTokenizer, "cut", lambda self, texts: (len(texts) > 1 and action(texts), cut(self, texts))[1]
    )


def test_workers_and_threads(source, expected, tmp_path):
    prepare_corpus(source, tmp_path / "forks", workers=2)
    with ThreadPoolExecutor(2) as executor:
        prepare_corpus(source, tmp_path / "threads", executor=executor)
    assert contents(tmp_path / "forks") == contents(tmp_path / "threads") == expected


def test_spawned_workers(source, expected, tmp_path):
    def run():
        multiprocessing.set_start_method("spawn", force=True)
        assert shards._pool(Corpus(tmp_path / "reference").tokenizer, 2)._mp_context.get_start_method() == "spawn"
        prepare_corpus(source, tmp_path / "corpus", workers=2)

    assert finish(start(run)) == 0 and contents(tmp_path / "corpus") == expected


def test_dask(source, expected, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None, "local_directory": tmp_path}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        prepare_corpus(source, tmp_path / "corpus", executor=client.get_executor())
    assert contents(tmp_path / "corpus") == expected


def test_ranks_share_the_shards(source, expected, tmp_path, monkeypatch):
    cuts, together = FORK.Array("i", 2), FORK.Barrier(2)
    per_token = Corpus(tmp_path / "reference").manifest["per_token"]

    def count(texts):
        cuts[rank := int(os.environ["RANK"])] += 1
        if cuts[rank] == 1:
            together.wait(60)  # Passes only if each rank holds a shard while the other does

    def run(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        assert len(prepare_corpus(source, tmp_path / "corpus", workers=1).train) > 800

    on_each_shard(monkeypatch, count)
    monkeypatch.setattr("ulmfit_dist.corpus.prepare.size_per_token", lambda *_: per_token)  # It too cuts text
    assert [finish(process) for process in [start(run, rank) for rank in range(2)]] == [0, 0]
    assert min(cuts) > 0 and sum(cuts) == len(saved_shards(tmp_path / "reference"))
    assert contents(tmp_path / "corpus") == expected


def test_a_rank_takes_over_from_one_that_dies(source, expected, tmp_path, monkeypatch):
    holding, passed = FORK.Event(), FORK.Event()

    def hold_and_die():
        on_each_shard(monkeypatch, lambda texts: (holding.set(), passed.wait(60), os.kill(os.getpid(), signal.SIGKILL)))
        prepare_corpus(source, tmp_path / "corpus", workers=1)

    doomed = start(hold_and_die)
    assert holding.wait(60)
    on_each_shard(monkeypatch, lambda texts: passed.set())
    prepare_corpus(source, tmp_path / "corpus", workers=1)
    assert finish(doomed) == -signal.SIGKILL and contents(tmp_path / "corpus") == expected


@pytest.mark.slow
def test_torchrun(source, expected, tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys\n"
        "from ulmfit_dist.corpus import prepare, shards\n"
        f"shards.SHARD_BYTES = {shards.SHARD_BYTES}\n"
        "print(prepare.prepare_corpus(*sys.argv[1:], workers=2).fingerprint)\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run(
        [*launch, tmp_path / "job.py", source, tmp_path / "corpus"], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.count(Corpus(tmp_path / "reference").fingerprint) == 2, done.stderr
    assert contents(tmp_path / "corpus") == expected


def test_runs_with_different_options_each_get_their_corpus(source, tmp_path):
    def run(size):
        assert len(prepare_corpus(source, tmp_path / "corpus", max_vocab=size, workers=1).vocab) == size + 8

    assert [finish(process) for process in [start(run, size) for size in (200, 400, 800)]] == [0, 0, 0]
    assert len(Corpus(tmp_path / "corpus").vocab) in (208, 408, 808)


@pytest.mark.parametrize("tok", ["sentencepiece", "bpe"])
def test_subword_models_do_not_depend_on_the_workers(tok, source, tmp_path):
    def run(name, workers):
        prepare_corpus(source, tmp_path / name, tok=tok, max_vocab=500, workers=workers)

    run("one", 1)  # In this process, which then forks: the trainer's threads must not be missed in the forks

    assert [finish(process) for process in [start(run, "two", 2), start(run, "two", 2)]] == [0, 0]
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_kills_at_random_moments(source, expected, tmp_path):
    "Only the parent is killed: its workers must follow, or their locks would hold up the next run."
    rng, kept, kills = random.Random(0), set(), 0
    for attempt in itertools.count():
        process = start(lambda: prepare_corpus(source, tmp_path / "corpus", workers=2))
        process.join(rng.uniform(0, 0.02) + 0.01 * 1.3**attempt)
        process.kill()
        process.join(120)
        assert kept <= (kept := saved_shards(tmp_path / "corpus"))
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL and attempt < 35
        kills += 1
    assert kills and contents(tmp_path / "corpus") == expected


def test_kills_among_the_renames_of_an_update(source, expected, tmp_path):
    def run(fatal):
        calls, rename = itertools.count(), os.replace
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == fatal else rename(*paths)
        prepare_corpus(source, tmp_path / "corpus", workers=1)

    new = Corpus(tmp_path / "reference")
    for fatal in range(0, 99, 3):
        old = prepare_corpus(source, tmp_path / "corpus", max_vocab=100, workers=1)
        if finish(start(run, fatal)) == 0:
            break
        if (tmp_path / "corpus/corpus.json").exists():
            found = Corpus(tmp_path / "corpus")
            assert (found.train.ids == {old.fingerprint: old, new.fingerprint: new}[found.fingerprint].train.ids).all()
        prepare_corpus(source, tmp_path / "corpus", workers=1)
        assert contents(tmp_path / "corpus") == expected
    assert 10 < fatal < 96


def test_only_what_changed_is_redone(source, tmp_path):
    folder = tmp_path / "corpus"
    first = prepare_corpus(source, folder, workers=1)
    before, written = saved_shards(folder), (folder / "corpus.json").stat().st_mtime_ns
    source.touch()
    prepare_corpus(source, folder, workers=1)
    assert (folder / "corpus.json").stat().st_mtime_ns == written
    for options in {"max_vocab": 99}, {"valid_pct": 0.3}, {"seed": 1}, {"label_col": False}, {"like": first.tokenizer}:
        changed = prepare_corpus(source, folder, workers=1, **options)
        assert saved_shards(folder) == before and (changed.fingerprint == first.fingerprint) == ("like" in options)

    prepare_corpus(source, folder, workers=1)
    stat, lines = source.stat(), source.read_bytes().split(b"\n")
    lines[500] = lines[500].swapcase()
    source.write_bytes(b"\n".join(lines))
    os.utime(source, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepare_corpus(source, folder, workers=1).fingerprint != first.fingerprint
    assert 1 <= len(saved_shards(folder) - before) <= 3
    prepare_corpus(source, tmp_path / "fresh", workers=1)
    assert contents(folder) == contents(tmp_path / "fresh")


def test_a_dead_worker_names_the_shard(source, expected, texts, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UlmfitError, match=r"worker died.* shard \w+\.npz \(documents"):
        on_each_shard(patch, lambda shard: texts[800] in shard and os.kill(os.getpid(), signal.SIGKILL))
        prepare_corpus(source, tmp_path / "corpus", workers=2)
    kept = saved_shards(tmp_path / "corpus")
    prepare_corpus(source, tmp_path / "corpus", workers=2)
    assert len(kept) > 5 and kept < saved_shards(tmp_path / "corpus") and contents(tmp_path / "corpus") == expected


@pytest.mark.parametrize("room, message", [(12_000, r"shards/\w+\.npz"), (80_000, "Finished shards are kept")])
def test_a_full_disk_loses_nothing(room, message, source, expected, texts, tmp_path):
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(UlmfitError, match=message):
            prepare_corpus(source, tmp_path / "corpus", workers=2)

    old = prepare_corpus(texts[:20], tmp_path / "corpus")
    assert finish(start(run)) == 0 and Corpus(tmp_path / "corpus").fingerprint == old.fingerprint
    prepare_corpus(source, tmp_path / "corpus", workers=1)
    assert contents(tmp_path / "corpus") == expected


@pytest.mark.parametrize("name", ["notes.txt", "corpus.json"])
def test_another_folder_is_left_alone(name, source, tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / name).write_text("{}")
    for path in folder, folder / name:
        with pytest.raises(UlmfitError, match="left alone"):
            prepare_corpus(source, path)
    assert os.listdir(folder) == [name]
