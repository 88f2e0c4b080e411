"A run's folder can be trusted."

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fastai.text.all import Callback, CrossEntropyLossFlat, EarlyStoppingCallback, TerminateOnNaNCallback, load_learner
from harness import (
    CPU,
    SMALL,
    Job,
    cli,
    cli_until,
    contents,
    flat,
    on_ranks,
    python,
    rank,
    small_classifier,
    small_lm,
    steps,
    wait_until,
    weather,
)

from ulmfit_dist.all import (
    Corpus,
    EncoderHandoff,
    Resumable,
    UlmfitError,
    bundle_from,
    clas_dls,
    export_fastai,
    fit_ulmfit,
    load_bundle,
    predict_texts,
    prepare_corpus,
)
from ulmfit_dist.base.options.groups import Training
from ulmfit_dist.lm.defaults import Batch, LMDefaults

pytestmark = pytest.mark.full

FIT = "--teacher none --valid-pct 0.1 --size tiny --lm-epochs 1 --epochs 3 --workers 1"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    weather(name=folder / "t.csv")
    cli(f"fit {folder}/t.csv {folder}/r {FIT}")
    return folder


@pytest.fixture
def run(finished):
    "A copy of a finished fit in r, and its table."
    shutil.copytree(finished, ".", dirs_exist_ok=True)
    return cli("predict r t.csv")


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    "name",
    [
        "metrics.jsonl",
        "curves.json",
        "run.json",
        "checkpoints",
        "guesses.json",
        "finetune/metrics.jsonl",
        "bundle/bundle.json",
        "finetune/bundle/notes.txt",
        "corpora/labelled/a.txt",
    ],
)
def test_a_users_file_in_the_way_stops_fit_before_it_writes(name):
    weather()
    put(f"r/{name}", '{"mine": 1}')
    assert "left alone" in cli(f"fit t.csv r {FIT}", 2)
    assert contents("r") == {Path("r", name): b'{"mine": 1}'}


def test_a_users_files_beside_ours_survive(corpus):
    names = [
        "checkpoints/20240101/weights.pt",
        "checkpoints/00000001/model.safetensors",
        "checkpoints/00000003/checkpoint.json",
        "report.html",
    ]
    for name in names:
        put(f"r/{name}")

    def meddle(cb):
        if cb.train_iter == 3:
            cb.resumable.saver.wait()
            shutil.copytree("r/checkpoints/00000002", "r/checkpoints/20250101")
            put("r/checkpoints/00000002/notes.txt")

    small_lm(corpus, 32, cbs=[Resumable("r", 2), EncoderHandoff("r/bundle"), Callback(before_step=meddle)]).fit(1)
    put("r/bundle/tokenizer/notes.txt")
    bundle_from(small_classifier(corpus)).save("r/bundle")
    cli("inspect r")
    names += ["checkpoints/00000002/notes.txt", "bundle/tokenizer/notes.txt"]
    assert all(Path("r", name).read_text() == "mine" for name in names) and len(contents("r/checkpoints/20250101")) == 3
    put("other/metrics.jsonl")
    with pytest.raises(UlmfitError, match="metrics.jsonl is in the way"):
        small_lm(corpus, cbs=Resumable("other")).fit(1)


def test_export_fastai_replaces_only_its_own_files(corpus):
    bundle = bundle_from(small_lm(corpus))
    put("theirs/config.json")
    with pytest.raises(UlmfitError, match="config.json is in the way"):
        export_fastai(bundle, "theirs")
    assert len(contents("theirs")) == 1
    export_fastai(bundle, "ours")
    export_fastai(bundle_from(small_classifier(corpus)), "ours")
    put("ours/model.pth")
    with pytest.raises(UlmfitError, match="model.pth is in the way"):
        export_fastai(bundle, "ours")


CHANGES = "--drop-mult 0.1,--wd 0.5,--muon,--no-fast,--lr 0.1,--lm-lr 0.1,--bs 8,--seed 1"
CHANGES += ",--seq-len 9,--patience 1,--schedule slanted"
CHANGES += ",--precision fp16,--backwards,--bidirectional,--epochs 1,--size small"
CHANGES += ",--tok bpe,--max-vocab 12,--valid-pct 0.3,--unlabelled t.csv"


def test_other_settings_or_text_are_named_and_touch_nothing(run):
    before = contents("r")
    for change in CHANGES.split(","):
        assert change.split()[0].replace("no-", "") in cli(f"fit t.csv r {FIT} {change}", 2)
    weather(name="other.csv", seed=1)
    weather(name="flipped.csv", flip=True)
    for source in "other.csv", "flipped.csv":
        assert "other text or labels" in cli(f"fit {source} r {FIT}", 2)
    assert "run of `fit`" in cli("classify r/corpora/labelled r", 2)
    assert contents("r") == before
    cli(f"fit t.csv r {FIT} --micro-bs 3 --save-every 2 --seed 0 --workers 2 --fast")
    assert cli("predict r t.csv") == run


def test_a_run_keeps_the_defaults_that_it_began_with(corpus, monkeypatch):
    line = f"lm {corpus.path} r --size tiny"
    monkeypatch.setattr(LMDefaults, "epochs", 1)
    result = cli(line)
    monkeypatch.setattr(LMDefaults, "epochs", 2)
    monkeypatch.setattr("ulmfit_dist.lm.defaults.batch_for", lambda *args: Batch(5, 30))
    monkeypatch.setattr(
        Training.__init__, "__defaults__", tuple(8 if one == 32 else one for one in Training.__init__.__defaults__)
    )
    assert Training().optimizer_bits == 8 and cli(line) == cli(f"{line} --seq-len 36 --fast") == result


def test_settings_may_change_until_something_is_saved():
    weather()
    cli(f"fit t.csv r {FIT} --text-col Review", 2)
    assert json.loads(cli(f"fit t.csv r {FIT}"))["accuracy"] > 0.5


def test_resumable_notices_the_loss_and_other_settings(corpus):
    def fit(weight=2.0, **changes):
        loss = CrossEntropyLossFlat(weight=torch.tensor([1, 1, weight]))
        small_classifier(corpus, 64, **{"loss_func": loss, "cbs": Resumable("r")} | changes).fit(1)

    fit()
    fit()
    smooth = CrossEntropyLossFlat(label_smoothing=0.1)
    for change, name in (
        (dict(weight=3.0), "loss"),
        (dict(loss_func=smooth), "loss"),
        (dict(wd=0.3), "wd"),
        (dict(drop_mult=0.1), "drop_mult"),
    ):
        with pytest.raises(UlmfitError, match=f"holds another run.*{name}"):
            fit(**change)


def test_one_writer_and_a_killed_one_blocks_nobody(corpus):
    line = f"lm {corpus.path} r --size tiny --epochs 2"

    def hold():
        from fastai.learner import Learner

        Learner.one_batch = lambda *args: (Path("training").touch(), wait_until(lambda: False))
        cli(line)

    holder = Job(1, hold)
    try:
        wait_until(Path("training").exists)
        assert f"in use by process {holder.processes[0].pid}" in cli(line, 2)
        with pytest.raises(UlmfitError, match="in use by"):
            small_lm(corpus, cbs=Resumable("r")).fit(1)
    finally:
        holder.kill()
    assert json.loads(cli(line))["epoch"] == 1


def test_machines_with_their_own_disks_end_with_one_bundle_and_a_new_one_can_join():
    def work():
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        os.makedirs(f"disk{rank()}", exist_ok=True)
        os.chdir(f"disk{rank()}")
        weather(60)
        cli(f"fit t.csv r {FIT} --bidirectional")
        return contents("r/bundle")

    first, second = on_ranks(2, work)
    assert first == second and b"temperature" in second[Path("r/bundle/bundle.json")]
    assert Path("r/bundle/backward/bundle.json") in second
    shutil.rmtree("disk1")
    assert on_ranks(2, work) == [first, first]


def test_a_copy_holds_no_path_to_itself_and_keeps_its_scores(run, finished):
    assert not [file for file, data in contents("r").items() if str(finished).encode() in data]
    assert (
        "gone" not in cli("inspect r") and json.loads(cli("inspect r --json"))["stages"][1]["scores"]["accuracy"] > 0.5
    )


def test_an_unfinished_run_inside_its_source_moves_with_it(run):
    put("data/t.csv", Path("t.csv").read_text())
    cli_until("data/r/curves.json", f"fit data data/r {FIT}", step=2)
    os.rename("data", "moved")
    cli(f"fit moved moved/r {FIT}")
    assert cli("predict moved/r moved") == run
    assert "is the source itself" in cli(f"fit moved moved {FIT}", 2)


@pytest.mark.parametrize("by_callback", [False, True])
def test_a_backward_model_does_not_outlive_its_forward_one(corpus, by_callback):
    bundle_from(small_classifier(corpus, backwards=True)).save("b/backward")
    small_classifier(corpus, 64, cbs=EncoderHandoff("b")).fit(2)
    assert load_bundle("b").backward_model
    learn = small_classifier(corpus, 64, cbs=[EncoderHandoff("b")] * by_callback)
    learn.fit(1) if by_callback else bundle_from(learn).save("b")
    assert list(predict_texts("b", ["Close it."])) == list(predict_texts(bundle_from(learn), ["Close it."]))
    assert load_bundle("b/backward.unused1").backwards


@pytest.mark.parametrize("kind", SMALL)
@pytest.mark.parametrize("value", [torch.nan, 3e4])
def test_divergence_stops_every_rank_and_keeps_what_was_good(corpus, kind, value):
    def work(spoil):
        def ruin(cb):
            if spoil and (cb.epoch, cb.iter) == (1, 1) and (rank() or value == value):
                for p in cb.model[1].parameters():
                    p.data.add_(value * torch.linspace(-1, 1, p.numel()).view_as(p))

        cbs = [Resumable("r", 1), EncoderHandoff("r/bundle"), TerminateOnNaNCallback(), Callback(after_step=ruin)]
        learn = SMALL[kind](corpus, 64, cbs=cbs)
        with learn.distrib_ctx():
            learn.fit(3, 1e-2 if spoil else 1e-3, cbs=EarlyStoppingCallback(patience=9))
        return float(flat(learn).abs().max()), learn.opt.hypers[-1]["lr"]

    assert all(isinstance(error, UlmfitError) and "diverged" in str(error) for error in Job(2, work, True).outcomes())
    assert all(tensor.abs().max() < 100 for tensor in load_bundle("r").weights.values())
    largest, lr = work(False)
    assert largest < 100 and lr == 1e-3


@pytest.mark.parametrize("flags", ["--lm-lr 1e9", "--lm-lr 300 --save-every 1", "--lr 1e4 --patience 1"])
def test_a_command_that_diverges_goes_on_at_a_lower_rate(flags):
    weather()
    flag, _, *others = flags.split()
    assert f"lower {flag}" in cli(f"fit t.csv r {FIT} --lm-epochs 4 {flags}", 2)
    line = f"fit t.csv r {FIT} --lm-epochs 4 {' '.join(others)} {flag}"
    assert json.loads(cli(f"{line} 0.01"))["valid_loss"] < 50
    assert flag in cli(f"{line} 0.001", 2)


def test_large_regression_targets_and_skipped_steps_are_not_divergence(corpus):
    prices = prepare_corpus([(text, 1e5 * len(text) ** 2) for text, _ in weather()], "prices", label_kind="regression")
    small_classifier(prices, cbs=Resumable("prices-run")).fit(1)
    learn = small_lm(corpus, cbs=Resumable("r")).to_fp16(init_scale=2.0**60)
    before = flat(learn)
    steps(learn, 5)
    assert torch.equal(flat(learn), before)


@pytest.mark.parametrize(
    "name, noticed_by",
    [
        ("bundle/model.safetensors", "predict r t.csv"),
        ("bundle/bundle.json", "predict r t.csv"),
        ("bundle/tokenizer/vocab.json", "predict r t.csv"),
        ("finetune/bundle/model.safetensors", "generate r/finetune"),
        ("corpora/text/train.ids.npy", "inspect r/corpora/text"),
        ("corpora/labelled/train.targets.npy", "classify r/corpora/labelled other"),
    ],
)
def test_damage_is_noticed_and_mended(run, name, noticed_by):
    data = (file := Path("r", name)).read_bytes()
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert "damaged" in cli(noticed_by, 2)
    cli(f"fit t.csv r {FIT}")
    assert file.read_bytes() == data and cli("predict r t.csv") == run


@pytest.mark.parametrize("has_parts", [True, False], ids=["new", "of an earlier release"])
def test_each_part_of_a_large_corpus_is_checked_when_it_is_first_read(monkeypatch, has_parts):
    for name in "store.LARGE", "store.PART", "assemble.PART":
        monkeypatch.setattr(f"ulmfit_dist.corpus.{name}", 1000)
    rows = weather(1000)
    file = prepare_corpus(rows, "c", workers=1).path / "train.ids.npy"
    if not has_parts:
        manifest = json.loads(Path("c/corpus.json").read_text())
        del manifest["digests"]["train.ids.npy"]["parts"]
        Path("c/corpus.json").write_text(json.dumps(manifest))
    ids, data = Corpus("c").train.ids.tolist(), file.read_bytes()
    file.write_bytes(data[:-2] + b"\5\0")
    train = Corpus("c").train
    assert not has_parts or train.take([0, 1500]).tolist() == [ids[0], ids[1500]]
    for read in lambda: train[-1], lambda: train.take([len(ids) - 900, len(ids) - 2]), lambda: train.ids:
        with pytest.raises(UlmfitError, match="train.ids.npy is missing or damaged"):
            read()
    assert "damaged" in cli("inspect c", 2)
    assert prepare_corpus(rows, "c", workers=1).train.ids.tolist() == ids


@pytest.mark.parametrize("how, file", [("save", "models/a.pth"), ("save_encoder", "models/a.pth"), ("export", "a")])
def test_a_death_while_saving_a_learner_leaves_the_earlier_file(corpus, how, file):
    def die():
        import resource
        import signal

        learn = small_classifier(corpus)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        getattr(learn, how)("a")
        return "saved"

    getattr(small_classifier(corpus), how)("a")
    before = Path(file).read_bytes()
    assert Job(1, die).outcomes() == [None] and Path(file).read_bytes() == before


@pytest.mark.filterwarnings("ignore:load_learner")
def test_an_export_stands_alone_and_trains_on(corpus):
    for kind, make in SMALL.items():
        learn = make(corpus, 64, cbs=[Resumable(kind), EncoderHandoff(f"{kind}/bundle")])
        learn.fit(1)
        learn.remove_cb(learn.step_losses).export(f"{kind}.pkl")
        assert learn.resumable in learn.cbs and len(learn.dls.train) and learn.opt.state
    python("-c", "from fastai.text.all import *; assert load_learner('lm.pkl').predict('Close', 5).startswith('Close')")
    before, again = contents("classifier"), load_learner("classifier.pkl")
    again.dls = clas_dls(corpus)
    again.fit(1)
    assert not torch.equal(flat(again), flat(learn)) and contents("classifier") == before


def test_fast_with_a_validation_set_smaller_than_one_batch():
    words = [f"w{a}{b}" for a in "abcdefghijklmnopqrstuvwxyz" for b in "abcdefghijklmnopqrstuvwxyz"]
    texts = [" ".join(words[(i * 7 + j * j) % len(words)] for j in range(90)) for i in range(150)]
    prepare_corpus(texts[1:], "c", valid=texts[:1], workers=1)
    assert json.loads(cli("lm c r --size tiny --epochs 3 --fast"))["epoch"] == 2


RESUMED = """
from fastai.text.all import *
from ulmfit_dist.all import *
def fit(stop):
    def interrupt(cb):
        if (cb.epoch, cb.iter) == stop: raise ConnectionAbortedError("stop")
    cbs = [Resumable("run", 2), Callback(before_step=interrupt)]
    learn = lm_learner(lm_dls({corpus!r}, 64), config=dict(emb_sz=8, n_hid=8, n_layers=2), cbs=cbs)
    try: learn.fit_one_cycle(4, 1e-2)
    except ConnectionAbortedError: pass
    return learn
Path("epochs").write_text(str(len([fit(stop) for stop in ((1, 0), (2, 3), None)][-1].recorder.values)))
"""


@pytest.mark.parametrize("where", ["pipe", "terminal", "notebook"])
def test_resuming_with_the_progress_bar(corpus, where):
    Path("resumed.py").write_text(script := RESUMED.format(corpus=str(corpus.path)))
    if where == "notebook":
        import nbformat
        from nbclient import NotebookClient

        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(script)])
        shown = str(NotebookClient(notebook, timeout=200, kernel_name="python3").execute())
    elif where == "terminal":
        command = [sys.executable, "-c", "import pty, sys; pty.spawn([sys.executable, 'resumed.py'])"]
        shown = subprocess.run(
            command, env=os.environ | CPU, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200
        ).stdout
    else:
        shown = python("resumed.py").stdout
    assert Path("epochs").read_text() == "4" and "valid_loss" in shown


def test_a_misspelt_keyword_names_the_nearest():
    with pytest.raises(UlmfitError, match="no option 'lm_epoch'. Did you mean 'lm_epochs'"):
        fit_ulmfit(weather(), "r", lm_epoch=1)
    with pytest.raises(TypeError, match="Did you mean 'text_col'"):
        prepare_corpus(weather(), "c", text_cols="text")


def test_a_learner_that_diverged_does_not_train_on_over_a_good_bundle(corpus):
    learn = small_lm(corpus, 64, cbs=[Resumable("r"), EncoderHandoff("r/bundle")])
    learn.fit(1, 1e-2)
    before = contents("r/bundle")
    for lr, message in (300, "Training diverged"), (1e-3, "still has the weights that diverged"):
        with pytest.raises(UlmfitError, match=message):
            learn.fit(1, lr)
    assert contents("r/bundle") == before


def test_a_resumed_run_sets_aside_an_old_twin_and_a_finished_one_restores_its_own_bundle(corpus):
    def fit(run, *cbs, lr=1e-2):
        small_classifier(corpus, 64, cbs=[Resumable(run, 2), EncoderHandoff("b"), *cbs]).fit(1, lr)
        return contents("b")[Path("b/model.safetensors")]

    bundle_from(small_classifier(corpus)).save("b")
    bundle_from(small_classifier(corpus, backwards=True)).save("b/backward")
    with pytest.raises(ZeroDivisionError):
        fit("r", Callback(before_batch=lambda cb: 1 / (cb.train_iter - 3)))
    assert fit("r") != fit("other", lr=1e-3) and load_bundle("b").backward_model is None
    assert fit("r") == fit("fresh")


def test_a_full_disk_leaves_both_models_of_a_bundle(corpus, monkeypatch):
    bundle_from(small_classifier(corpus)).save("b")
    bundle_from(small_classifier(corpus, backwards=True)).save("b/backward")
    both, forward, before = load_bundle("b"), bundle_from(small_classifier(corpus)), contents("b")

    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("ulmfit_dist.base.tensors.save_file", full)
    for bundle in both, forward:
        with pytest.raises(UlmfitError, match="No space left"):
            bundle.save("b")
    assert contents("b") == before


def test_a_run_inside_a_new_one_does_not_pass_for_its_beginning(corpus):
    for run in "r/first", "r":
        cli(f"lm {corpus.path} {run} --size tiny --epochs 1")
    assert "--schedule" in cli(f"lm {corpus.path} r --size tiny --epochs 1 --schedule slanted", 2)


def test_an_edited_loss_is_noticed_and_an_annealed_one_is_not_taken_for_that(corpus):
    class Annealed(torch.nn.Module):
        def __init__(self, temperature=1.0):
            super().__init__()
            self.temperature = temperature

        def forward(self, logits, y):
            return torch.nn.functional.cross_entropy(logits / self.temperature, y)

    def fit(run, loss, *cbs):
        learn = small_classifier(corpus, 64, loss_func=loss, cbs=[Resumable(run), *cbs])
        learn.fit(1)
        learn.fit(1)
        return flat(learn)

    def cool(cb):
        cb.learn.loss_func.temperature *= 0.9

    assert torch.equal(*(fit("r", Annealed(), Callback(after_train=cool)) for _ in range(2)))
    fit("s", lambda x, y: torch.nn.functional.cross_entropy(x, y, torch.tensor([1.0, 1.0, 9.0])))
    with pytest.raises(UlmfitError, match="the loss is"):
        fit("s", lambda x, y: torch.nn.functional.cross_entropy(x, y, torch.tensor([9.0, 1.0, 1.0])))


def test_the_forked_child_of_a_killed_holder_blocks_nobody(corpus):
    def fork_and_die(cb):
        if not os.fork():
            wait_until(Path("over").exists)
        os._exit(0)

    job = Job(1, lambda: small_lm(corpus, 64, cbs=[Resumable("r"), Callback(before_step=fork_and_die)]).fit(1))
    try:
        wait_until(lambda: job.processes[0].exitcode is not None)
        assert len(steps(small_lm(corpus, 64, cbs=Resumable("r")), 2)) == 2
    finally:
        Path("over").touch()
        job.kill()


def test_saving_keeps_a_files_mode(corpus):
    (file := (learn := small_lm(corpus)).save("a")).chmod(0o600)
    learn.save("a")
    assert file.stat().st_mode & 0o777 == 0o600
