"Scores and probabilities describe the model that ships, and a restart goes on from what the run has stored."

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import Job, cli, cli_until, contents, weather

from ulmfit_dist.all import Corpus, UlmfitError, evaluate_bundle, fit_ulmfit, load_bundle, prepare_corpus
from ulmfit_dist.base.devices import local_device, peak_memory
from ulmfit_dist.fewshot.teachers import Teachers
from ulmfit_dist.predict.classify import Classifier
from ulmfit_dist.readers.sources import Reader
from ulmfit_dist.recipe.scoring import fit_temperature

pytestmark = pytest.mark.full
PLAIN = dict(teacher="none", lm_epochs=0, workers=1)
FIT = "fit t.csv r --teacher none --lm-epochs 1 --epochs 2 --valid-pct 0.2 --workers 1 --save-every 2"


def test_folds_learn_in_the_way_of_the_teacher_that_ships_although_they_would_have_chosen_another(models, monkeypatch):
    "Only the first trial favours fine-tuning, so a fold that chose for itself would stay frozen."
    verdicts = iter(["fine-tuned"])
    stock = Teachers._try_tuning
    monkeypatch.setattr(Teachers, "_try_tuning", lambda teachers: stock(teachers) and next(verdicts, "frozen"))
    monkeypatch.setattr("ulmfit_dist.fewshot.teachers.promises_tuning", lambda *facts: True)
    rows = list(dict(weather(60)).items())
    result = fit_ulmfit(rows, "r", teacher=models["sentence"], epochs=1, workers=1)
    tuned = sorted(file.parent.name for file in Path("r/teacher").glob("*/curves.json"))
    assert result["teacher"]["way"] == "fine-tuned" and tuned == ["fold0", "fold1", "trial", "tuned"]
    assert [str(file) for file in Path("r/teacher").rglob("model.safetensors")] == [
        "r/teacher/bundle/model.safetensors"
    ]
    logits, targets = [], []
    for i, held in enumerate(json.loads(Path("r/scores.json").read_text())["held"]):
        student, split = Classifier(f"r/fold{i}"), Corpus(f"r/fold{i}/corpora/labelled").train
        logits.append(student.logits([split[row] for row in held]))
        targets.append(split.targets[held])
    expected = fit_temperature(student.postprocessor, np.concatenate(logits, 1), np.concatenate(targets))
    assert load_bundle("r").head["temperature"] == pytest.approx(expected)
    before = contents("r")
    assert fit_ulmfit(rows, "r", teacher=models["sentence"], epochs=1, workers=1) == result
    assert contents("r") == before


def test_a_text_of_two_columns_is_known_again_under_another_tokenizer(models):
    table = pd.DataFrame([(text, text[::-1], label) for text, label in weather(30)], columns=["a", "b", "label"])
    options = dict(text_col=["a", "b"], epochs=1, workers=1)
    fit_ulmfit(table, "big", start_from=models["sentence"], valid_pct=0, **options)
    result = fit_ulmfit(table, "small", teacher="big", lm_epochs=0, valid_pct=0.4, **options)
    assert result["accuracy"] is None and "accuracy" not in result["teacher"]


def test_the_texts_that_chose_the_epoch_do_not_score_it():
    rows = list(dict(weather(140)).items())
    valid = [(text, random.Random(n).choice(["up", "down"])) for n, (text, _) in enumerate(rows[80:])]
    result = fit_ulmfit(rows[:80], "r", valid=valid, patience=5, epochs=6, **PLAIN)
    scored = evaluate_bundle("r", valid)
    assert scored["scored"] == result["documents"] == len(valid) // 2 and scored["accuracy"] == result["accuracy"]


def test_the_texts_that_chose_the_thresholds_are_not_scored():
    rows = [(text, [label, *["long"] * (len(text) > 40)]) for text, label in dict(weather(140)).items()]
    fit_ulmfit(rows[:80], "r", valid=rows[80:120], epochs=1, **PLAIN)
    load_bundle("r").save("copy")
    assert evaluate_bundle("copy", rows[80:])["scored"] == len(rows) - 120


def test_a_language_model_remembers_its_starts_texts_and_does_not_validate_on_them(capsys):
    texts = list(dict(weather(300)))
    prepare_corpus(texts[:100], "old", valid_pct=0, workers=1)
    cli("lm old first --steps 5")
    prepare_corpus(texts[100:200], "new", valid=texts[90:100] + texts[200:230], like="first", workers=1)
    result = json.loads(cli("lm new second --from first --steps 5"))
    assert evaluate_bundle("second", texts[:100])["trained_on"] == 100
    prepare_corpus(texts[100:200], "unseen", valid=texts[200:230], like="first", workers=1)
    assert json.loads(cli("lm unseen third --from first --steps 5"))["perplexity"] == result["perplexity"]


def test_a_starting_model_that_knows_none_of_the_words_is_refused(models):
    rows = [(f"ήλιος ζέστη {'φως ' * n}", "ab"[n % 2]) for n in range(30)]
    with pytest.raises(UlmfitError, match="cannot read this text: 100% of its words are unknown"):
        fit_ulmfit(rows, "r", start_from=models["sentence"], workers=1)


def test_a_restart_goes_on_from_its_corpora_whatever_a_reader_would_now_make_of_the_source(monkeypatch):
    weather()
    expected = json.loads(cli(FIT.replace(" r ", " unbroken ")))
    cli_until("r/curves.json", FIT)
    Path("t.csv").write_bytes(Path("t.csv").read_bytes())  # The same bytes, with another time
    documents = Reader.documents
    monkeypatch.setattr(Reader, "documents", lambda *args: iter(list(documents(*args))[5:]))
    result = json.loads(cli(FIT))
    assert (result["valid_loss"], result["accuracy"]) == (expected["valid_loss"], expected["accuracy"])
    weather(flip=True)
    assert "other text or labels" in cli(FIT, 2)


@pytest.mark.parametrize("lost", [["run.json"], ["run.json", ".run.json"]])
def test_a_run_goes_on_without_its_record(lost):
    weather()
    expected = cli(FIT)
    for name in lost:
        Path("r", name).write_text("{")
    if len(lost) == 2:
        assert "delete it to go on" in cli(FIT, 2)
        Path("r/run.json").unlink()
    assert cli(FIT) == expected


@pytest.mark.parametrize("text", [" ".join(["the day was mild"] * 5000), "ab" * 500_000], ids=["words", "one word"])
def test_one_long_document_adds_little_to_a_taught_fits_memory(models, text):
    def work():
        before = peak_memory(local_device())
        fit_ulmfit([*weather(12), (text, "up")], "r", teacher=models["sentence"], epochs=1, workers=1, valid_pct=0)
        return peak_memory(local_device()) - before

    (added,) = Job(1, work).outcomes()
    assert added < 1e9
