"The labels choose the teacher, and above 5,000 of them it has to earn its place."

import json
import shutil
from pathlib import Path

import pytest
from harness import weather
from safetensors.torch import load_file, save_file

from ulmfit_dist.all import fit_ulmfit, load_bundle, suggest_texts

pytestmark = pytest.mark.full

ROWS = list(dict(weather(140)).items())
QUICK = dict(epochs=1, workers=0)


@pytest.fixture
def defaults(models, monkeypatch):
    "Sets the default teachers. `blind` gives nearly one vector for every text, and `sighted` tells words apart."
    for name in "blind", "sighted":
        shutil.copytree(models["sentence"][3:], name)
    weights = load_file("blind/model.safetensors")
    for key in weights:
        if "word_embeddings" in key or "attention.self.query" in key:
            weights[key] = weights[key] * 0
    save_file(weights, "blind/model.safetensors", {"format": "pt"})
    monkeypatch.setattr("ulmfit_dist.fewshot.teachers.promises_tuning", lambda *facts: False)

    def set_defaults(first, second):
        for name, folder in ("SHORT", first), ("LONG", second):
            monkeypatch.setattr(f"ulmfit_dist.fewshot.teacher_plan.{name}", folder)

    return set_defaults


def test_fit_and_suggest_take_the_teacher_that_the_labels_favour(defaults, capsys):
    defaults("blind", "sighted")
    result = fit_ulmfit(ROWS, "run", valid_pct=0.2, **QUICK)
    assert "sighted as the teacher" in capsys.readouterr().err and result["teacher"]["accuracy"] > 0.8
    pool = [text for text, _ in weather(20, seed=5)]
    labels = {row["text"]: row["label"] for row in suggest_texts(ROWS, "other", unlabelled=pool, n=20)}
    assert sum(labels.get(text) == label for text, label in weather(20, seed=5)) >= 17


def test_a_teacher_that_can_be_had_stands_in_for_one_that_cannot(defaults, capsys):
    defaults("./no/teacher", "sighted")
    assert fit_ulmfit(ROWS, "run", valid_pct=0, **QUICK)["teacher"]["way"] == "frozen"
    assert "./no/teacher cannot be had, so only sighted is used" in capsys.readouterr().err


@pytest.mark.parametrize("teacher, is_taught", [("sighted", True), ("blind", False), ("./no/teacher", False)])
def test_with_many_labels_a_teacher_stays_only_if_it_helps(defaults, monkeypatch, teacher, is_taught):
    defaults(teacher, teacher)
    for module in "recipe.plan", "fewshot.teacher_plan":
        monkeypatch.setattr(f"ulmfit_dist.{module}.FEW_LABELS", 100)
    if is_taught:  # N-grams get this task all right, so they are made to guess
        monkeypatch.setattr("ulmfit_dist.fewshot.choice.ngram_scores", lambda *args: args[-1][:, :2].toarray() * 0)
    result = fit_ulmfit(ROWS, "run", valid_pct=0.1, **QUICK)
    assert ("teacher" in result) == is_taught != Path("run/finetune").exists()
    assert load_bundle("run").tokenizer.spec["kind"] == ("hf" if is_taught else "spacy")
    record = json.loads(Path("run/run.json").read_text())
    assert fit_ulmfit(ROWS, "run", valid_pct=0.1, **QUICK) == result
    assert json.loads(Path("run/run.json").read_text()) == record
