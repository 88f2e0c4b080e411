"No score counts a text whose label the model, its start or its teacher has learned."

import json
import random
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import ROOT, cli
from scipy.stats import binom
from sklearn.metrics import f1_score

from ulmfit_dist.all import Corpus, Predictor, UlmfitError, evaluate_bundle, fit_ulmfit, load_bundle, prepare_corpus
from ulmfit_dist.corpus.identity import hash_of
from ulmfit_dist.fewshot import teachers
from ulmfit_dist.recipe.folds import folds_of, trial_fold
from ulmfit_dist.report.review import review_run
from ulmfit_dist.report.scores import held_out_decisions

pytestmark = pytest.mark.full

WORDS = [f"{a}{b}{c}" for a in "bdfgklmn" for b in "aéö" for c in "lmnrs"]
SPELLINGS = [
    str.upper,
    str.title,
    lambda text: text.replace(" ", "  ", 1),
    lambda text: text.replace(" ", "\u00a0\n", 1),
    lambda text: unicodedata.normalize("NFD", text),
]
PLAIN = dict(teacher="none", lm_epochs=0, workers=0)


def coins(n, seed):
    "Texts whose labels are coin tosses, half of each."
    rng = random.Random(seed)
    return [(" ".join(rng.sample(WORDS, 5)).capitalize(), ["heads", "tails"][i % 2]) for i in range(n)]


def respelled(rows, seed=0):
    rng = random.Random(seed)
    return [(rng.choice(SPELLINGS)(text), label) for text, label in rows]


OLD = coins(48, seed=0)


@pytest.fixture(scope="module")
def by_heart(tmp_path_factory):
    "A run that has learned `OLD`."
    run = tmp_path_factory.mktemp("coins") / "run"
    fit_ulmfit(OLD, run, valid_pct=0, epochs=15, min_freq=1, **PLAIN)
    found = cli(f"predict {run} {table(run.parent / 'old.csv', OLD)}").splitlines()
    assert np.mean([json.loads(line)["label"] == label for line, (_, label) in zip(found, OLD)]) > 0.9
    return run


def table(path, rows):
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("seed", range(2))
def test_on_coin_tosses_no_score_in_a_chain_of_runs_beats_chance(by_heart, seed):
    rng = random.Random(seed)
    links = [("start_from", {}), ("teacher", {}), ("start_from", {"lm_epochs": 1})]
    rng.shuffle(links)
    last, known = by_heart, OLD
    for i, (flag, options) in enumerate(links):
        new = coins(18, seed=100 * seed + i + 1)
        # The middle run never reads the first texts, which the last must still know through it
        rows = new + respelled(new, i) + ([] if i == 1 else respelled(known, i))
        options = options | ({"lm_epochs": 0} if flag == "teacher" else {})
        options |= {"valid_pct": 0.5} if (seed + i) % 2 else {}
        result = fit_ulmfit(rows, f"run{i}", epochs=3, lr=1e-2, workers=0, **{flag: last}, **options)
        held = Corpus(f"run{i}/corpora/labelled").valid
        last = Path(f"run{i}")

        review = review_run(last)["stages"][-1]["scores"]
        scores = [result["accuracy"], result["tfidf"], review["accuracy"], result.get("teacher", review)["accuracy"]]
        assert 0 < result["documents"] == review["documents"] <= 2 * len(new)
        n_texts = result["documents"] // 2  # Two copies of a text are one toss
        assert max(scores) <= binom.ppf(0.995, n_texts, 0.5) / n_texts, (flag, options, scores)

        validated = set(held.keys.tolist())
        known = known + [row for row in new if hash_of(row[0].lower()) not in validated]
        fresh = coins(40, seed=999)
        found = evaluate_bundle(last, respelled(known, seed=7) + fresh)
        assert (found["trained_on"], found["scored"]) == (len(known), 40) and found["accuracy"] < 0.72


def test_with_no_new_text_there_is_no_score_and_no_calibration(by_heart, capsys):
    runs = {
        "folds": dict(start_from=by_heart, workers=0),
        "split": dict(start_from=by_heart, valid_pct=0.3, workers=0),
        "copies": dict(valid=respelled(OLD), **PLAIN),
    }
    for run, options in runs.items():
        assert fit_ulmfit(OLD, run, epochs=1, **options).get("accuracy") is None
        assert "will be no score" in capsys.readouterr().err and "temperature" not in load_bundle(run).head
        assert "scores" not in review_run(run)["stages"][-1]
    assert json.loads(cli(f"classify split/corpora/labelled again --from {by_heart} --epochs 1"))["accuracy"] is None
    found = json.loads(cli(f"evaluate again {table('old.csv', OLD)} --json --out page.html"))
    assert (found["n"], found["scored"]) == (48, 0) and "accuracy" not in found
    assert "No document" in cli("evaluate again old.csv")
    with pytest.raises(UlmfitError, match="--patience"):
        fit_ulmfit(OLD, "patient", patience=1, **runs["split"])


def test_a_language_model_hands_on_what_its_start_learned(by_heart):
    prepare_corpus([text for text, _ in coins(60, seed=1)], "text", like=by_heart, workers=0)
    cli(f"lm text lm --from {by_heart} --epochs 1")
    assert fit_ulmfit(OLD + coins(12, seed=2), "run", start_from="lm", epochs=1, **PLAIN)["documents"] == 12


def test_an_older_bundle_is_known_by_its_hashes_and_one_without_a_list_gives_no_score(by_heart):
    shutil.copytree(by_heart / "bundle", "start")
    np.save("start/trained_on.npy", np.array([hash_of(text) for text, _ in OLD], np.uint64))
    assert evaluate_bundle("start", OLD + respelled(OLD))["scored"] == 0
    new, options = coins(12, seed=1), dict(epochs=1, workers=0)
    assert fit_ulmfit(OLD + respelled(OLD) + new, "old", start_from="start", **options)["documents"] == 12
    Path("start/trained_on.npy").unlink()
    assert "documents" not in fit_ulmfit(OLD, "first", start_from="start", valid_pct=0.3, **options)
    assert "documents" not in fit_ulmfit(new, "second", start_from="first", **options)
    assert fit_ulmfit(OLD, "third", start_from="first", valid=new, **options)["documents"] == 12


@pytest.mark.parametrize("kind", ["single", "regression", None])
def test_respelled_copies_stay_on_one_side(kind, monkeypatch):
    monkeypatch.setattr("ulmfit_dist.corpus.assemble.MOST_COMPARED", 100)
    rows = [(spell(text), n % 2) for n, (text, _) in enumerate(OLD) for spell in SPELLINGS]
    source = rows if kind else [text for text, _ in rows]
    corpus = prepare_corpus(source, "c", label_kind=kind, valid_pct=0.3, workers=0)
    assert len(corpus.valid) % len(SPELLINGS) == 0 and 40 <= len(corpus.valid) <= 110
    assert len({*corpus.train.keys}) + len({*corpus.valid.keys}) == len(OLD)


def test_a_corpus_that_is_prepared_again_keeps_an_older_split():
    shutil.copytree(ROOT / "tests/formats/1/corpus", "c")
    rows = OLD + respelled(OLD)
    corpus = prepare_corpus(rows, "c", valid_pct=0.3, workers=0)
    crossing = np.isin(corpus.valid.keys, corpus.train.keys).sum()
    assert crossing and prepare_corpus(iter(rows), "c", valid_pct=0.3, workers=0).fingerprint == corpus.fingerprint
    cli("classify c run --size tiny --epochs 1")
    assert review_run("run")["stages"][-1]["scores"]["documents"] == len(corpus.valid) - crossing


def test_the_labels_that_score_a_teacher_choose_neither_its_encoder_nor_its_way(models, monkeypatch):
    monkeypatch.setattr("ulmfit_dist.fewshot.teacher_plan.MULTILINGUAL", models["sentence"][3:])
    monkeypatch.setattr(teachers, "promises_tuning", lambda *facts: True)
    try_tuning = teachers.Teachers._try_tuning
    monkeypatch.setattr(teachers.Teachers, "_try_tuning", lambda self: try_tuning(self) and "frozen")
    choosers, stock = [], teachers.best_encoder
    monkeypatch.setattr(teachers, "best_encoder", lambda embeds, known: choosers.append(known) or stock(embeds, known))
    result = fit_ulmfit(coins(60, seed=0), "run", epochs=1, workers=0)
    corpus = Corpus("run/corpora/teacher-labelled")
    scored = json.loads(Path("run/scores.json").read_text())["held"]
    assert Path("run/teacher/trial/curves.json").exists() and result["documents"] == 40
    assert not np.isin(trial_fold(corpus, 0).held, np.concatenate(scored)).any()
    assert scored == [fold.held.tolist() for fold in folds_of(corpus, 0, has_trial=True)]
    for known, held in zip(choosers[-2:], scored, strict=True):
        assert len(known.keys) == 40 and not np.isin(known.keys, corpus.train.keys[held]).any()


def test_evaluate_reads_missing_labels_as_fit_does():
    rows = [(text, n % 2) for n, (text, _) in enumerate(OLD)]
    fit_ulmfit(rows, "run", valid_pct=0, epochs=1, **PLAIN)
    found = evaluate_bundle("run", [(text, label) for (text, _), label in zip(coins(4, 1), ["1", "NA", "?", "1"])])
    assert (found["scored"], found["left_out"], found["unseen_labels"]) == (2, 2, [])


def test_thresholds_are_not_scored_on_the_texts_that_chose_them():
    rng = random.Random(0)
    rows = [(text, [tag for tag in "abcdef" if rng.random() < 0.2] or ["g"]) for text, _ in coins(400, seed=3)]
    fit_ulmfit(rows[:200], "run", valid=rows[200:], epochs=10, size="tiny", **PLAIN)
    reported = [f1 for _, _, _, f1, _ in review_run("run")["stages"][-1]["scores"]["classes"]]
    outputs = Predictor("run").probabilities([text for text, _ in rows[200:]])
    targets = np.array([[tag in tags for tag in "abcdefg"] for _, tags in rows[200:]], int)
    assert reported == pytest.approx(f1_score(targets, held_out_decisions(outputs, targets), average=None))
    assert reported != pytest.approx(f1_score(targets, outputs > load_bundle("run").head["thresholds"], average=None))
