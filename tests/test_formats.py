"What earlier releases wrote still opens, whole. The samples in tests/formats are never regenerated."

import json
import shutil
from pathlib import Path

import pytest
from harness import ROOT, gap, quiet

from ulmfit_dist.all import Corpus, Resumable, UlmfitError, generate, lm_dls, lm_learner, load_bundle, predict_texts


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests" / "formats").iterdir()))
def expected(request):
    shutil.copytree(ROOT / "tests" / "formats" / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def resume():
    config = dict(emb_sz=4, n_hid=6, n_layers=2)
    learn = quiet(lm_learner(lm_dls("corpus", 4, 8), config=config, drop_mult=0, cbs=Resumable("run")))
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
