import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from fastai.text.all import Callback, CSVLogger, EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback, ranger
from harness import MICRO, SMALL, Job, flat, gap, on_ranks, rank, small_classifier, small_lm, wait_until

from ulmfit_dist.all import EncoderHandoff, Resumable, UlmfitError, docstrings, prepare_corpus
from ulmfit_dist.base.errors import DamagedError, DivergedError, MismatchError
from ulmfit_dist.resume.checkpoint import Checkpoints
from ulmfit_dist.resume.history import read_metrics

pytestmark = pytest.mark.full


def script(corpus, run):
    "A language model in two fits and a classifier in two, as a user would write them."
    Path(run).mkdir(exist_ok=True)
    Path(run, "started").touch()
    lm = small_lm(corpus, 32, 40, path=run, cbs=[Resumable(f"{run}/lm", 2), EncoderHandoff(f"{run}/lm/bundle")])
    lm.to_fp16(init_scale=2.0**20, growth_interval=5).recorder.train_metrics = True
    with lm.distrib_ctx():
        lm.fit_one_cycle(1, 1e-2)
        lm.save("between")
        lm.fit(
            4, 1e-2, cbs=[ReduceLROnPlateau(min_delta=9), EarlyStoppingCallback(min_delta=9, patience=2), CSVLogger()]
        )
    learn = small_classifier(corpus, 48, start_from=f"{run}/lm", path=run, cbs=Resumable(f"{run}/classifier", 3))
    with learn.distrib_ctx():
        learn.fit_one_cycle(1, 1e-2)
        learn.unfreeze()
        learn.fit_one_cycle(2, slice(1e-3, 1e-2), cbs=SaveModelCallback())
    records = [
        [list(row) for row in one.recorder.values] + [float(x) for x in one.recorder.losses] for one in (lm, learn)
    ]
    return flat(lm).tolist(), flat(learn).tolist(), records


def left_behind(run):
    "What the script writes, apart from timings."
    metrics = [{**row, "seconds": 0} for name in ("lm", "classifier") for row in read_metrics(f"{run}/{name}")]
    log = [line.rpartition(",")[0] for line in Path(run, "history.csv").read_text().splitlines()]
    between = torch.load(f"{run}/models/between.pth", weights_only=False)["model"]["0.encoder.weight"].tolist()
    return metrics, log, between, Path(run, "lm/bundle/model.safetensors").read_bytes()


def killed_at_the_nth_rename(n, after, corpus, run):
    "Renames end every write, so this lands in saves, between their files, and at the edges of epochs and stages."
    replace, count = os.replace, iter(range(1, 10**6))

    def fatal(*args):
        doomed = next(count) == n
        if after or not doomed:
            replace(*args)
        if doomed:
            os.kill(os.getpid(), signal.SIGKILL)

    os.replace = fatal
    return script(corpus, run)


@pytest.mark.parametrize("procs", [1, 2])
def test_twenty_kills_change_no_bit(corpus, procs):
    expected, rng, kills = on_ranks(procs, script, corpus, "unbroken")[0], random.Random(procs), 0
    for run in ("first", "second", "third", "fourth", "fifth"):
        outcome = None
        while not isinstance(outcome, tuple):
            Path(run, "started").unlink(missing_ok=True)
            by_clock = rng.random() < 0.4
            n = 0 if by_clock or kills >= 20 else rng.randint(1, 30)
            job = Job(procs, killed_at_the_nth_rename, n, rng.random() < 0.5, corpus, run)
            if by_clock and kills < 20:
                wait_until(Path(run, "started").exists)
                time.sleep(rng.uniform(0.05, 1.0))
                job.kill()
            outcome = job.outcomes()[0]
            assert not isinstance(outcome, BaseException) or by_clock and procs > 1 and "gloo" in outcome.trace, (
                outcome.trace
            )
            kills += not isinstance(outcome, tuple)
        for found, wanted in zip((*outcome, *left_behind(run)), (*expected, *left_behind("unbroken")), strict=True):
            assert found == wanted
        if kills >= 20:
            break
    assert kills >= 20


class Crash(Callback):
    def __init__(self, at):
        self.at = at

    def before_batch(self):
        if self.train_iter == self.at:
            raise ConnectionAbortedError("crash")


def two_epochs(corpus, kind, *cbs, **kwargs):
    learn = SMALL[kind](corpus, **{"bs": 32, "cbs": list(cbs)} | kwargs)
    with learn.distrib_ctx():
        learn.fit_one_cycle(2, 1e-2 if kind == "lm" else 1e-3)
    return learn.step_losses.seen


@pytest.mark.parametrize("kind", SMALL)
def test_resuming_on_other_layouts_and_disks(corpus, kind):
    def work(crash, micro_bs):
        folder = "run" if rank() == 0 else f"another-machine-{rank()}"
        return two_epochs(corpus, kind, Resumable(folder, 5), Crash(crash), micro_bs=micro_bs, opt_func=ranger)

    expected = two_epochs(corpus, kind, opt_func=ranger)
    for procs, crash, micro_bs in (2, 7, None), (3, 12, 4):
        assert all(isinstance(error, ConnectionAbortedError) for error in Job(procs, work, crash, micro_bs).outcomes())
    assert gap(work(None, 5), expected[10:]) < 1e-4
    assert os.listdir() == ["run"] and json.loads(Path("run/curves.json").read_text())["restarts"] == [5, 10]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
@pytest.mark.parametrize("training", [True, False])
def test_a_signal_to_one_rank_saves_for_all(corpus, number, training):
    def send(cb):
        if rank() == 1 and (cb.epoch, cb.iter, cb.training) == (0, 1, training):
            os.kill(os.getpid(), number)
        if (cb.epoch, cb.iter) == (1, 0) or number == signal.SIGUSR1 and cb.training and cb.iter == 4 and training:
            raise ConnectionAbortedError("still running")

    def work(*cbs):
        return two_epochs(corpus, "lm", Resumable("run"), *cbs)

    expected, outcomes = (
        on_ranks(2, two_epochs, corpus, "lm")[0],
        Job(2, lambda: work(Callback(before_batch=send))).outcomes(),
    )
    stop = {signal.SIGTERM: SystemExit, signal.SIGINT: KeyboardInterrupt, signal.SIGUSR1: ConnectionAbortedError}[
        number
    ]
    assert isinstance(outcomes[1], stop) and isinstance(outcomes[0], stop | SystemExit)
    assert on_ranks(2, work)[0] == expected[2 if training else len(expected) // 2 :]
    assert [row["epoch"] for row in read_metrics("run")] == [0, 1]


def test_saving_by_time(corpus):
    with pytest.raises(ConnectionAbortedError):
        two_epochs(corpus, "lm", Resumable("run", every_minutes=1e-9), Crash(6))
    assert two_epochs(corpus, "lm", Resumable("run")) == two_epochs(corpus, "lm")[6:]


@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-40] + b"7" + data[-39:]])
def test_a_damaged_newest_checkpoint_falls_back(corpus, name, damage):
    with pytest.raises(ConnectionAbortedError):
        two_epochs(corpus, "lm", Resumable("run", 2), Crash(7))
    older, newest = sorted(Path("run/checkpoints").iterdir())
    (newest / name).write_bytes(damage((newest / name).read_bytes()))
    with pytest.warns(UserWarning, match="Falling back"):
        assert two_epochs(corpus, "lm", Resumable("run")) == two_epochs(corpus, "lm")[4:]
    for folder in Path("run/checkpoints").iterdir():
        (folder / name).write_bytes(b"")
    with pytest.raises(UlmfitError, match="No whole checkpoint is left"):
        two_epochs(corpus, "lm", Resumable("run"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(corpus):
    def fill(cb):
        if cb.train_iter == 5:
            cb.resumable.saver.wait()  # For the checkpoint of step 4
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    errors = Job(2, lambda: two_epochs(corpus, "lm", Resumable("run", 2), Callback(before_batch=fill))).outcomes()
    assert all(isinstance(error, UlmfitError) and str(error).startswith("Could not write") for error in errors)
    assert gap(two_epochs(corpus, "lm", Resumable("run")), two_epochs(corpus, "lm")[4:]) < 1e-4


def test_a_drive_without_links_or_locks(corpus, monkeypatch):
    def unsupported(*args, **kwargs):
        raise OSError(95, "Operation not supported")

    for name in ("os.symlink", "os.link", "fcntl.flock", "fcntl.lockf", "os.fsync", "os.chmod"):
        monkeypatch.setattr(name, unsupported)
    with pytest.raises(ConnectionAbortedError):
        two_epochs(corpus, "lm", Resumable("run", 2), Crash(5))
    assert two_epochs(corpus, "lm", Resumable("run"), EncoderHandoff("run/bundle")) == two_epochs(corpus, "lm")[4:]


def test_a_finished_run_rewrites_nothing(corpus):
    def stamps():
        files = [p for p in Path("run").rglob("*") if p.is_file() and p.name not in ("started", "between.pth")]
        return {file: file.stat().st_mtime_ns for file in files}

    expected, before = script(corpus, "run"), stamps()
    assert script(corpus, "run") == expected and stamps() == before


def two_fits(corpus, rate, *cbs):
    learn = small_lm(corpus, 64, cbs=Resumable("run", 2))
    learn.fit(1, rate)
    learn.fit(1, rate, cbs=list(cbs))
    return flat(learn)


def test_another_rate_is_refused_except_after_divergence(corpus):
    def diverge(cb):
        if cb.train_iter == 5:
            raise DivergedError("Training diverged.")

    with pytest.raises(ConnectionAbortedError):
        two_fits(corpus, 1e-2, Crash(3))
    with pytest.raises(MismatchError, match="in fit 0, the learning rate goes 0.01.* there and 0.001"):
        two_fits(corpus, 1e-3)
    with pytest.raises(DivergedError):
        two_fits(corpus, 1e-2, Callback(before_batch=diverge))
    assert gap(two_fits(corpus, 1e-3), two_fits(corpus, 1e-3)) == 0
    with pytest.raises(MismatchError, match="in fit 1, the learning rate"):
        two_fits(corpus, 1e-4)


def test_later_weights_do_not_stand_in_for_a_fits_own(corpus):
    two_fits(corpus, 1e-2)
    first_end = Checkpoints("run").end_of(0)
    (first_end / "model.safetensors").write_bytes(b"")
    with pytest.raises(DamagedError, match="model.safetensors is missing or damaged. Restore it"):
        two_fits(corpus, 1e-2)
    shutil.rmtree(first_end)
    with pytest.raises(DamagedError, match="lacks the weights that fit 0 ended with"):
        two_fits(corpus, 1e-2)


def test_another_run_is_refused_by_name(corpus):
    two_epochs(corpus, "lm", Resumable("run"))
    other = prepare_corpus(docstrings(per_library=150), "other", like=corpus, workers=1)
    for text, changes, difference in [
        (other, {}, "corpus is"),
        (corpus, {"bs": 16}, "bs is 32 there and 16 here"),
        (corpus, {"seq_len": 21}, "seq_len is 20 there and 21 here"),
        (corpus, {"config": MICRO | {"n_hid": 8}}, "n_hid is 24 there and 8 here"),
    ]:
        with pytest.raises(UlmfitError, match=difference):
            two_epochs(text, "lm", Resumable("run"), **changes)
    with pytest.raises(UlmfitError, match="has 2 epochs there and 3 here"):
        small_lm(corpus, 32, cbs=Resumable("run")).fit(3)
