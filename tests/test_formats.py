"""What earlier releases wrote still opens, whole. The samples in tests/formats are never regenerated.

Folder 1 is from release ebd733f, 2 from 5fc5510 and 5 from 12942c0. Folders 3 and 4 are from between releases.
"""

import json
import runpy
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fastai.learner import load_learner
from harness import ROOT, cli, contents, gap, python, recorded

from ulmfit_dist.all import (
    Corpus,
    ModuleClassifier,
    Muon,
    Resumable,
    UlmfitError,
    fit_ulmfit,
    generate,
    lm_dls,
    lm_learner,
    load_bundle,
    predict_texts,
    register_family,
)
from ulmfit_dist.models import registry
from ulmfit_dist.predict.export.runtime import ExportedModel


@pytest.fixture
def expected():
    shutil.copytree(ROOT / "tests/formats/1", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def resume():
    config = dict(emb_sz=4, n_hid=6, n_layers=2)
    learn = recorded(lm_learner(lm_dls("corpus", 4, 8), config=config, drop_mult=0, cbs=Resumable("run")))
    learn.fit_one_cycle(2, 1e-2)
    return learn.step_losses.seen


def test_a_corpus(expected):
    corpus = Corpus("corpus")
    assert [[corpus.tokenizer.decode(ids), label] for ids, label in zip(corpus.valid, corpus.valid.labels)] == expected[
        "valid"
    ]
    assert corpus.train.n_tokens == corpus.counts.sum() == expected["tokens"]


def test_bundles(expected):
    (found,) = predict_texts("classifier", ["The soup was warm."])
    assert found == expected["prediction"] | {
        "probability": pytest.approx(expected["prediction"]["probability"], abs=1e-5)
    }
    assert generate("lm", "The", 4, temperature=0) == expected["generated"]


def test_a_checkpoint(expected):
    assert gap(resume(), expected["losses"]) < 1e-4


@pytest.fixture
def samples():
    "The programs that left tests/formats/1/interrupted, in a copy of it."
    shutil.copytree(ROOT / "tests/formats/1/interrupted", ".", dirs_exist_ok=True)
    return SimpleNamespace(
        **runpy.run_path(ROOT / "tests/scripts/samples.py"), **json.loads(Path("expected.json").read_text())
    )


@pytest.mark.parametrize("name", ["muon", "classifier", "transformer", "fit"])
def test_an_interrupted_run_of_the_first_release_goes_on_from_its_checkpoint(samples, name, capsys):
    assert samples.finish(name, name) == pytest.approx(samples.scores[name], rel=1e-4)
    assert "at epoch 1, step" in capsys.readouterr().err
    assert "gone" not in cli(f"inspect {name}") or name != "fit"


@pytest.mark.parametrize("generation", [2, 3])
@pytest.mark.parametrize("name", ["lstm", "module"])
def test_an_interrupted_classifier_goes_on_from_its_checkpoint(generation, name, capsys):
    shutil.copytree(ROOT / f"tests/formats/{generation}/interrupted", ".", dirs_exist_ok=True)
    loss = runpy.run_path(ROOT / "tests/scripts/interrupted.py")["finish"](name, name)
    # The second release pooled a window of the text, and drew other dropout masks
    tolerance = 1e-4 if generation == 3 else 2e-2
    assert loss == pytest.approx(json.loads(Path("expected.json").read_text())[name], rel=tolerance)
    assert "at epoch 0, step 2" in capsys.readouterr().err


def test_a_fit_of_the_first_release_is_unchanged_when_refused_and_gets_a_record_when_it_ends(samples):
    before = contents("fit")
    options = dict(start_from="start", lm_epochs=2, epochs=4, bs=8, fast=False)
    with pytest.raises(UlmfitError, match="trained on other text"):
        fit_ulmfit(samples.rows()[2:], "fit", **options)
    assert all(file.read_bytes() == data for file, data in before.items())
    for change in dict(lr=0.5), dict(balance=True):
        with pytest.raises(UlmfitError, match="holds (another|a) run"):
            fit_ulmfit(samples.rows(), "fit", **options | change)
    # The same text is prepared again, which adds digests to its manifests
    assert all(file.read_bytes() == data for file, data in before.items() if file.name != "corpus.json")
    assert not Path("fit/run.json").exists()
    scores = samples.finish("fit", "fit")
    record = Path("fit/run.json").read_bytes()
    assert samples.finish("fit", "fit") == scores and Path("fit/run.json").read_bytes() == record
    with pytest.raises(UlmfitError, match="--lr is not given there"):
        fit_ulmfit(samples.rows(), "fit", lr=0.5, **options)


@pytest.mark.skipif(version("transformers") < "5", reason="transformers 5 saved the samples' teacher")
@pytest.mark.parametrize("generation", [2, 3, 5])
def test_an_interrupted_fit_with_a_teacher_and_folds_goes_on_from_its_checkpoint(generation, capsys):
    shutil.copytree(ROOT / f"tests/formats/{generation}/taught", ".", dirs_exist_ok=True)
    finish = runpy.run_path(ROOT / "tests/scripts/taught.py")["finish"]
    before = contents("run")
    with pytest.raises(UlmfitError, match="--seed is 0 there"):
        finish("run", seed=1)
    assert contents("run") == before
    expected = json.loads(Path("expected.json").read_text())
    # Today's teacher is asked about other variations of the texts
    assert finish("run") == expected | {"train_loss": pytest.approx(expected["train_loss"], rel=2e-2)}
    said = capsys.readouterr().err
    assert "at epoch 0, step 3" in said and "Fine-tuning the teacher" not in said
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 4


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="fastai's exports hold the bytecode of one Python")
@pytest.mark.parametrize(
    "name, loaders",
    [
        ("muon", "lm_dls('words', 8, 12)"),
        ("classifier", "clas_dls('words', 8)"),
        ("transformer", "lm_dls('bytes', 8, 32)"),
    ],
)
def test_an_export_of_the_first_release_predicts_and_trains_on(samples, name, loaders):
    if name == "transformer" and version("transformers") < "5":
        pytest.skip("the sample pickles the classes of transformers 5")
    script = f"""if True:
        from fastai.text.all import *
        learn = load_learner("{name}.pkl")
        set_seed(0)
        found = learn.predict({samples.TEXT!r})
        Path("found.json").write_text(json.dumps(found if isinstance(found, str) else found[2].tolist()))
        from ulmfit_dist.all import *
        learn.dls = {loaders}
        learn.fit(1, 1e-2)
        assert len(learn.recorder.losses) == len(learn.dls.train) and not hasattr(learn, "resumable")"""
    python("-c", script)
    assert json.loads(Path("found.json").read_text()) == pytest.approx(samples.predictions[name], abs=1e-6)


def test_a_bundle_of_format_2_and_a_runs_record(monkeypatch):
    class Bag(ModuleClassifier):
        name = "bag"

        def owns(self, model):
            return False

        def build(self, description):
            return torch.nn.Sequential(torch.nn.EmbeddingBag(len(description.vocab), description.config["width"]))

    monkeypatch.setattr(registry, "_FAMILIES", [*registry._FAMILIES])
    register_family(Bag())
    shutil.copytree(ROOT / "tests/formats/2", ".", dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert next(predict_texts("bag", "The soup was warm.")) == pytest.approx(expected["prediction"], abs=1e-5)
    shutil.copytree(ROOT / "tests/formats/1/interrupted/words", "words")
    assert "--wd is 0.2 there" in cli("lm words run --epochs 1", 2)
    before = contents("run")
    shutil.copytree(ROOT / "tests/formats/1/corpus", "other")
    longer = ["other" if word == "words" else word for word in expected["command"]] + ["--epochs", "2"]
    assert "holds another run" in cli(longer, 2)
    assert contents("run") == before
    assert json.loads(cli(expected["command"])) == expected["result"]


def test_an_interrupted_run_of_format_3_goes_on_by_its_recorded_recipe():
    shutil.copytree(ROOT / "tests/formats/4", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/formats/1/interrupted/words", "words")
    expected = json.loads(Path("expected.json").read_text())
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 3
    result = json.loads(cli(expected["command"]))
    assert (result["step"], result["valid_loss"]) == (30, pytest.approx(expected["valid_loss"], rel=1e-3))
    assert json.loads(Path("run/curves.json").read_text())["restarts"]


LONG_TEXT = "sunny mild clear " * 20 + "foggy bleak damp " * 9


@pytest.mark.skipif(version("transformers") < "5", reason="the samples were written by transformers 5")
@pytest.mark.parametrize("generation", [2, 3, 5])
def test_a_transformer_classifiers_bundle_reads_a_long_text_as_it_did(generation):
    folder = ROOT / f"tests/formats/{generation}/models"
    expected = json.loads((folder / "expected.json").read_text())["bundle"]
    assert next(predict_texts(folder / "bundle", [LONG_TEXT])) == pytest.approx(expected, abs=1e-5)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="fastai's exports hold the bytecode of one Python")
@pytest.mark.skipif(version("transformers") < "5", reason="the samples pickle the classes of transformers 5")
@pytest.mark.parametrize("generation", [2, 5])
def test_the_exports_of_later_releases_load_and_predict(generation):
    folder = ROOT / f"tests/formats/{generation}/models"
    lm, masked, sequence = (load_learner(folder / f"{name}.pkl") for name in ("lm", "masked", "sequence"))
    assert isinstance(lm.muon, Muon) and lm.predict("the day", 2).startswith("the day")
    assert masked.model(torch.tensor([[9, 10]])).shape == (1, 2, 300)
    assert gap(sequence.predict(LONG_TEXT)[2], json.loads((folder / "expected.json").read_text())["sequence"]) < 1e-5


def test_an_onnx_export_of_format_1_predicts(expected):
    "The sample is the export of tests/formats/1/classifier, without the code that an export carries."
    (found,) = ExportedModel(ROOT / "tests/formats/5/onnx").predict("The soup was warm.")
    assert found == pytest.approx(expected["prediction"], abs=1e-5)


def test_newer_formats_are_refused(expected):
    checkpoint = max(Path("run/checkpoints").glob("*/checkpoint.json"))
    for file, read in (
        (checkpoint, resume),
        ("lm/bundle.json", lambda: load_bundle("lm")),
        ("corpus/corpus.json", resume),
    ):
        Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99}))
        with pytest.raises(UlmfitError, match=f"{Path(file).stem} of format 99.*Upgrade ulmfit_dist"):
            read()
    assert checkpoint.exists()
