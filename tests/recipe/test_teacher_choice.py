"The labels choose the teacher, and above 5,000 of them it has to earn its place."

import json
import shutil
from pathlib import Path

import pytest
from harness import weather
from safetensors.torch import load_file, save_file

from ulmfit_dist.all import fit_ulmfit, load_bundle, suggest_texts
from ulmfit_dist.corpus.identity import hash_of
from ulmfit_dist.fewshot.lesson import taught_split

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


@pytest.mark.parametrize(
    "teacher, has_much_text, is_taught",
    [("sighted", False, True), ("sighted", True, False), ("blind", False, False), ("./no/teacher", False, False)],
)
def test_with_many_labels_a_teacher_stays_only_if_it_helps(defaults, monkeypatch, teacher, has_much_text, is_taught):
    if has_much_text:
        monkeypatch.setattr("ulmfit_dist.fewshot.taught.AMPLE_TOKENS", 500)
    defaults(teacher, teacher)
    for module in "recipe.plan", "fewshot.teacher_plan":
        monkeypatch.setattr(f"ulmfit_dist.{module}.FEW_LABELS", 100)
    if teacher == "sighted":  # N-grams get this task all right, so they are made to guess
        monkeypatch.setattr("ulmfit_dist.fewshot.choice.ngram_scores", lambda *args: args[-1][:, :2].toarray() * 0)
    result = fit_ulmfit(ROWS, "run", valid_pct=0.1, **QUICK)
    assert ("teacher" in result) == is_taught != Path("run/finetune").exists()
    assert load_bundle("run").tokenizer.spec["kind"] == ("hf" if is_taught else "spacy")
    record = json.loads(Path("run/run.json").read_text())
    assert fit_ulmfit(ROWS, "run", valid_pct=0.1, **QUICK) == result
    assert json.loads(Path("run/run.json").read_text()) == record


def n_texts_read(run):
    return sum(len(load_file(file)["keys"]) for file in Path(run, "teacher/outputs").glob("*.safetensors"))


def test_the_folds_reuse_most_of_the_copies_that_a_frozen_teacher_has_read(defaults):
    options = dict(teacher="hf:sighted", unlabelled=[text for text, _ in ROWS[30:]], **QUICK)
    assert fit_ulmfit(ROWS[:30], "scored", **options)["documents"] == 30
    fit_ulmfit(ROWS[:30], "unscored", valid_pct=0, **options)
    assert n_texts_read("unscored") > 1000
    assert n_texts_read("scored") < 1.15 * n_texts_read("unscored")


@pytest.mark.parametrize("n_classes, size, shape", [(2, None, (64, 1)), (12, None, (128, 1)), (2, "tiny", (64, 2))])
def test_a_student_has_one_layer_which_is_wider_for_many_classes(defaults, n_classes, size, shape):
    defaults("sighted", "./no/teacher")
    rows = [(text, f"kind {i % n_classes}") for i, (text, _) in enumerate(ROWS[:36])]
    fit_ulmfit(rows, "run", size=size, valid_pct=0, **QUICK)
    weights = load_bundle("run").weights
    n_layers = sum(name.endswith("weight_hh_l0_raw") for name in weights)
    assert (weights["0.module.encoder.weight"].shape[1], n_layers) == shape


def test_a_default_teacher_is_fine_tuned_on_a_bounded_sample_of_many_labels(defaults, monkeypatch):
    defaults("sighted", "./no/teacher")
    for module in "recipe.plan", "fewshot.teacher_plan":
        monkeypatch.setattr(f"ulmfit_dist.{module}.FEW_LABELS", 100)
    for rule in "promises_tuning", "tuning_wins", "beats_ngrams":
        monkeypatch.setattr(f"ulmfit_dist.fewshot.teachers.{rule}", lambda *facts: True)
    monkeypatch.setattr("ulmfit_dist.fewshot.teachers.MOST_TAUGHT", 40)
    assert fit_ulmfit(ROWS, "run", valid_pct=0, **QUICK)["teacher"]["way"] == "fine-tuned"
    by_teacher, by_student = (
        sum(hash_of(text) in load_bundle(path).trained_on for text, _ in ROWS) for path in ("run/teacher", "run")
    )
    assert (by_teacher, by_student) == (40, len(ROWS))
    assert json.loads(Path("run/run.json").read_text())["plan"]["size"] == "tiny"


@pytest.mark.parametrize("wanted_words, is_softened", [(100, True), (20_000, False)])
def test_real_labels_are_softened_where_they_are_much_of_the_lesson(defaults, monkeypatch, wanted_words, is_softened):
    defaults("sighted", "./no/teacher")
    monkeypatch.setattr("ulmfit_dist.fewshot.student_texts.WANTED_WORDS", wanted_words)
    splits = []
    monkeypatch.setattr(
        "ulmfit_dist.fewshot.taught.taught_split", lambda *given: splits.append(taught_split(*given)) or splits[-1]
    )
    fit_ulmfit(ROWS, "run", valid_pct=0, **QUICK)
    real = splits[0].train.targets[: len(ROWS)]
    assert sorted(real.argmax(1)) == sorted(label == "up" for _, label in ROWS)
    assert real.max(1).min() > 0.5 and (real.max(1).mean() < 1) == is_softened
