"An export gives what its bundle gives, with no torch, fastai or ulmfit_dist."

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, cli, contents, in_full, small_classifier, small_lm, steps

from ulmfit_dist.all import Predictor, UlmfitError, bundle_from, docstrings, export_onnx, prepare_corpus
from ulmfit_dist.predict.export.runtime import ExportedModel

TEXTS = [
    "Return the SOCKET's name... or None!!!!! (if if if it isn't there)",
    "",
    "  &lt;b&gt;sunny&lt;/b&gt;<br />a/b #2 \\n ",
    "zzqx",
    "Ünïcödé İ ǅ 中文字 🙂\u00a0x\u2028y\tz",
    "xxpad xxfld 1 [PAD] <|endoftext|>",
    "w" * 5000,
    " ".join(docstrings(per_library=40).text).replace("\n", " ")[:9000] * 6,
]
WITHOUT_TRAINING = """
import runpy, sys

class Absent:
    def find_spec(self, name, *rest):
        if name in ("torch", "fastai", "ulmfit_dist", "transformers", "pandas", "sklearn"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Absent())
sys.argv = sys.argv[1:]
sys.path.insert(0, "out")
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def assert_as_bundle(bundle, command=(sys.executable, "-c", WITHOUT_TRAINING)):
    text = "\r\n".join(TEXTS).encode()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([*command, "out/predict.py"], input=text, capture_output=True, timeout=200, env=env)
    assert done.returncode == 0, done.stderr.decode()
    expected = Predictor(bundle).predict([text.strip() for text in TEXTS])
    for line, result in zip(done.stdout.splitlines(), expected, strict=True):
        found = json.loads(line)
        assert list(found) == list(result)
        for name, value in result.items():
            is_number = name == "probability" or isinstance(value, float)
            assert found[name] == (pytest.approx(value, rel=1e-4, abs=1e-4) if value and is_number else value)


def lstm_with(tok, max_len=40):
    corpus = prepare_corpus(docstrings(per_library=40), f"{tok}-corpus", tok=tok, max_vocab=500, workers=1)
    steps(learn := small_classifier(corpus, max_len=max_len), 12)
    return bundle_from(learn)


@pytest.mark.parametrize("tok, max_len", [("spacy", 40), *in_full(("sentencepiece", 40), ("bpe", None))])
def test_each_tokenizer_with_a_window_and_without(tok, max_len):
    export_onnx(bundle := lstm_with(tok, max_len), "out")
    assert_as_bundle(bundle)


@pytest.mark.full
@pytest.mark.parametrize("kind, options", [("single", {"bidirectional": True}), ("multi", {}), ("regression", {})])
def test_each_kind_of_label_and_both_directions(trained, kind, options):
    cli(f"export {trained(kind, **options)} out")
    assert Path("out/backward.onnx").exists() == bool(options)
    assert_as_bundle(trained(kind, **options))


@pytest.mark.full
@pytest.mark.parametrize("name", ["bert", "roberta", "sentence", "gpt2"])
def test_transformers(trained, models, name):
    export_onnx(run := trained(start_from=models[name]), "out")
    assert_as_bundle(run)
    assert export_onnx(run, "out", int8=True)["int8"]["largest_change"] < 0.05


@pytest.mark.full
def test_a_first_release_bundle():
    bundle = next(
        file.parent for file in (ROOT / "tests/formats/1").rglob("bundle.json") if "classifier" in file.read_text()
    )
    export_onnx(bundle, "out")
    assert_as_bundle(bundle)


@pytest.mark.full
def test_int8_is_smaller_and_ignores_the_batch(trained):
    cost = export_onnx(trained(), "small", int8=True)["int8"]
    export_onnx(trained(), "out")
    assert cost["tried_on"] == "validation" and abs(cost["accuracy_before"] - cost["accuracy_after"]) < 0.03
    assert Path("small/model.onnx").stat().st_size < 0.6 * Path("out/model.onnx").stat().st_size
    model = ExportedModel("small")
    documents = model.tokenizer.encode(TEXTS[:6])
    assert np.allclose(model.outputs(documents)[0], model.outputs(documents[:1]), atol=1e-6)


@pytest.mark.full
def test_only_its_own_files_are_replaced(trained):
    Path("out").mkdir()
    Path("out/requirements.txt").write_text("flask")
    assert "requirements.txt is in the way" in cli(f"export {trained()} out", 2)
    assert contents("out") == {Path("out/requirements.txt"): b"flask"}
    Path("out/requirements.txt").rename("out/mine.txt")
    export_onnx(trained(bidirectional=True), "out")
    export_onnx(trained(), "out")
    assert Path("out/mine.txt").exists() and not Path("out/backward.onnx").exists()


@pytest.mark.full
def test_a_wrong_graph_is_not_written(trained, monkeypatch):
    monkeypatch.setattr("ulmfit_dist.predict.export.graphs._gates", lambda weights: weights)
    with pytest.raises(UlmfitError, match="differ from the bundle's"):
        export_onnx(trained(), "out")
    assert not list(Path().iterdir())


def test_what_cannot_be_exported_is_named(corpus):
    with pytest.raises(UlmfitError, match="is a language model"):
        export_onnx(bundle_from(small_lm(corpus)), "out")
    own = prepare_corpus(docstrings(per_library=20), "own", rules=[str.lower], workers=1)
    with pytest.raises(UlmfitError, match="uses your own lower"):
        export_onnx(bundle_from(small_classifier(own)), "out")


@pytest.mark.slow
@pytest.mark.parametrize("tok", ["spacy", "sentencepiece", "bpe"])
def test_in_a_new_environment(tok):
    export_onnx(bundle := lstm_with(tok), "out")
    venv.create("env", with_pip=True)
    subprocess.run(["env/bin/pip", "install", "-q", "-r", "out/requirements.txt"], check=True, timeout=500)
    assert not list(Path("env").glob("lib/*/site-packages/torch"))
    assert_as_bundle(bundle, ["env/bin/python"])
