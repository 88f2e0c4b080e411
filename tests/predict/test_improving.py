"More epochs, a kept head, and runs side by side."

import json
import shutil

import pandas as pd
import pytest
from harness import cli, contents

from ulmfit_dist.all import Predictor, UlmfitError, evaluate_bundle, fit_ulmfit
from ulmfit_dist.resume.history import read_metrics

pytestmark = pytest.mark.full

READING = dict(text_col="body", label_col="single", valid_pct=0.2, bs=32, workers=1)


def test_more_epochs_continue_a_finished_run(tables, capsys):
    def fit(epochs):
        options = dict(teacher="none", lm_epochs=0, size="tiny")
        return fit_ulmfit(tables / "train.csv", "run", epochs=epochs, **READING, **options)

    fit(2)
    first = read_metrics("run")
    shutil.copytree("run", "before")
    fit(3)
    assert "added epoch(s) get a learning-rate cycle of their own" in capsys.readouterr().err
    assert read_metrics("run")[:-1] == first
    bundle = contents("run/bundle")
    fit(3)
    assert contents("run/bundle") == bundle
    with pytest.raises(UlmfitError, match="--epochs is 3 there and 1 here"):
        fit(1)
    before, after = json.loads(cli("inspect before run --json"))["runs"]
    assert (before["settings"], after["settings"]) == ({"added_epochs": None}, {"added_epochs": 1})
    assert after["scores"]["epochs done"] == 3 and "bundle size" in cli("inspect before run")


@pytest.mark.parametrize("kind, score", [("single", "accuracy"), ("multi", "micro_f1"), ("regression", "r2")])
def test_starting_from_a_classifier_keeps_its_head(trained, tables, kind, score):
    labels = {"label_col": kind, "label_delim": ";" if kind == "multi" else None, "label_kind": kind}
    fit_ulmfit(tables / "train.csv", "run", start_from=trained(kind), epochs=1, **READING | labels)
    before, after = (evaluate_bundle(run, tables / "test.csv")[score] for run in (trained(kind), "run"))
    assert after > before - 0.07 > 0.5


def test_a_kept_head_takes_new_classes(trained, tables):
    more = pd.read_csv(tables / "train.csv")
    more.loc[:99, "body"] = [f"hail sleet {'ice ' * (i % 2)}{text[-9:]}" for i, text in enumerate(more.body[:100])]
    more.loc[:99, "single"] = "cold"
    fit_ulmfit(more, "run", start_from=trained(), **READING)
    predictor = Predictor("run")
    assert predictor.classes == ["fog", "sun", "wind", "cold"]
    assert [one["label"] for one in predictor.predict(["hail sleet the day", "sunny mild day"])] == ["cold", "sun"]
