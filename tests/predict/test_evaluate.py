"`evaluate`, against scikit-learn on what `predict` writes."

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import cli, small_lm
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from ulmfit_dist.all import Predictor, bundle_from, docstrings, evaluate_bundle, load_bundle, prepare_corpus
from ulmfit_dist.predict.postprocess import Postprocessor
from ulmfit_dist.report.scores import Scorer

pytestmark = pytest.mark.full


def by_sklearn(kind, truth, lines):
    guesses = [line["label"] for line in lines]
    if kind == "regression":
        return {
            "mse": metrics.mean_squared_error(truth, guesses),
            "mae": metrics.mean_absolute_error(truth, guesses),
            "r2": metrics.r2_score(truth, guesses),
        }
    if kind == "multi":
        binarizer = MultiLabelBinarizer()
        truth, guesses = binarizer.fit_transform(truth.str.split(";")), binarizer.transform(guesses)
        found = {"micro_f1": metrics.f1_score(truth, guesses, average="micro")}
    else:
        cases = pd.DataFrame({"sure": [line["probability"] for line in lines], "right": truth == guesses})
        bins = cases.groupby(pd.cut(cases.sure, np.linspace(0, 1, 16)), observed=True).sum()
        found = {"balanced_accuracy": metrics.balanced_accuracy_score(truth, guesses)}
        found["calibration_error"] = (bins.sure - bins.right).abs().sum() / len(cases)
    f1 = metrics.f1_score(truth, guesses, average="macro", zero_division=0)
    return found | {"accuracy": metrics.accuracy_score(truth, guesses), "macro_f1": f1}


@pytest.mark.parametrize("model", ["lstm", "bert"])
@pytest.mark.parametrize("kind", ["single", "multi", "regression"])
def test_scores_are_sklearns(trained, tables, models, kind, model):
    run = trained(kind, **({} if model == "lstm" else {"start_from": models[model]}))
    lines = [json.loads(line) for line in cli(f"predict {run} {tables}/test.csv").splitlines()]
    found = json.loads(cli(f"evaluate {run} {tables}/test.csv --json --out page.html"))
    assert found["n"] == 150 and Path("page.html").stat().st_size
    for name, value in by_sklearn(kind, pd.read_csv(tables / "test.csv")[kind], lines).items():
        assert found[name] == pytest.approx(value, rel=1e-4, abs=1e-5), name
        assert found["intervals"][name][0] - 1e-4 <= found[name] <= found["intervals"][name][1] + 1e-4
    assert "95% interval" in cli(f"evaluate {run} {tables}/test.csv")


def test_prices_are_learned(trained, tables):
    assert evaluate_bundle(trained("regression"), tables / "test.csv")["r2"] > 0.6


def test_it_leaves_out_trained_documents_and_counts_unseen_labels(trained, tables):
    shutil.copytree(trained() / "bundle", "alone")
    found = evaluate_bundle("alone", tables / "train.csv")
    assert 380 <= found["trained_on"] == 500 - found["scored"] <= 420
    assert sum(one["n"] for one in found["classes"]) == found["scored"]
    test = pd.read_csv(tables / "test.csv")
    test.loc[:9, "single"] = "hail"
    test.loc[10, "body"] = None
    found = evaluate_bundle("alone", test)
    assert (found["unseen_labels"], found["left_out"], found["n"]) == (["hail"], 1, 149)
    assert found["classes"][-1] == {"class": "hail", "precision": 0, "recall": 0, "f1": 0, "n": 10}


def test_a_test_set_without_a_class_keeps_the_models_numbers(trained, tables):
    test = pd.read_csv(tables / "test.csv").query("single != 'fog'")
    corpus = prepare_corpus(test, "c", text_col="body", label_col="single", like=trained(), workers=1)
    assert corpus.classes == Predictor(trained()).classes == ["fog", "sun", "wind"]


def test_the_bundle_keeps_its_calibration(trained):
    assert 0.2 <= load_bundle(trained()).head["temperature"] <= 10
    assert len(load_bundle(trained("multi")).head["thresholds"]) == 3


def test_an_untrained_language_model_is_as_perplexed_as_word_frequencies(corpus):
    texts = list(docstrings().text[:100])
    found = evaluate_bundle(bundle_from(small_lm(corpus)), texts)
    ids, counts = np.concatenate(corpus.tokenizer.encode(texts)), corpus.counts + 1.0
    assert found["perplexity"] == pytest.approx(np.exp(-np.log(counts / counts.sum())[ids].mean()), rel=0.05)


def test_the_page_keeps_text_as_text(trained):
    rows = pd.DataFrame({"body": ["sunny <script>alert(1)</script>", "foggy"], "single": ["<img src=x>$\\a$", "fog"]})
    evaluate_bundle(trained(), rows, "page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;alert" in page and "<script>" not in page and "<img src=x>" not in page


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_target_precision_is_the_lowest_threshold_that_predict_would_meet_it_at(kind):
    rng = np.random.default_rng(0)
    outputs = rng.dirichlet(np.ones(3) / 2, 300).astype(np.float32).round(2)
    truth = np.array([rng.choice(3, p=row / row.sum()) for row in outputs])
    postprocessor = Postprocessor(kind, list("abc"))
    scorer = Scorer(postprocessor, list("abc"), outputs, truth if kind == "single" else np.eye(3, dtype=int)[truth])

    def precision_and_coverage(threshold):
        labels = [list(postprocessor.result(row, threshold)["label"] or "") for row in outputs]
        right = [label == "abc"[n] for given, n in zip(labels, truth) for label in given]
        return np.mean(right), np.mean([*map(bool, labels)])

    found = scorer.threshold_for(0.85)
    assert precision_and_coverage(found["min_probability"]) == pytest.approx((found["precision"], found["coverage"]))
    lower = [value / 100 for value in range(round(100 * found["min_probability"]))]
    assert found["precision"] >= 0.85 > max(precision_and_coverage(value)[0] for value in lower)
    assert found["precision_interval"][0] < 0.85 and found["safe_min_probability"] > found["min_probability"]
    wrong = outputs.argmin(1) if kind == "single" else 0 * scorer.targets
    assert Scorer(postprocessor, list("abc"), outputs, wrong).threshold_for(0.9)["min_probability"] is None
