"""Test accuracy of the default `fit` against the number of labels. The rest of each training set is unlabelled.

TF-IDF and a logistic head on each default teacher get the same labels. The fit from 500 labels starts with nothing
cached, and is timed beside one pass of its chosen teacher over its texts. The others reuse that fit's vectors.
The fit from 100 labels skips the folds that would score it, which gives the same weights.
"""

import json
import shutil
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import DATA, once, work_folder
from lm_encoder import tables as shuffled_tables
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV

from ulmfit_dist.all import evaluate_bundle, fit_ulmfit
from ulmfit_dist.data.layout import Layout
from ulmfit_dist.data.loaders import blank_dls
from ulmfit_dist.data.texts import Labels
from ulmfit_dist.fewshot.outputs import encoder_outputs
from ulmfit_dist.fewshot.teacher_plan import LONG, SHORT, start_for
from ulmfit_dist.recipe.plan import TeacherModel
from ulmfit_dist.report.ngrams import tfidf_guesses

SETS = "custrev", "subj", "banking77", "trec"
TIMED = 500


@cache
def tables(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    "The training rows, in a seeded order, and the test rows."
    if name not in ("custrev", "subj"):
        return shuffled_tables(name)
    train, test = (pd.read_csv(DATA / name / f"{split}.csv", dtype=str) for split in ("train", "test"))
    return train.sample(frac=1, random_state=0), test


@cache
def vectors(name: str, teacher: str) -> tuple[np.ndarray, np.ndarray, float]:
    "A whole teacher's vectors of the training and the test texts, and the processor seconds that the former took."
    start = start_for(TeacherModel(f"hf:{teacher}"))
    dls = blank_dls(start.tokenizer, Labels("single", ["0", "1"]), 0)
    folder = work_folder("label_curves") / f"{name}-vectors"
    outputs = encoder_outputs(start.model, None, dls, folder, Layout())
    train, test = tables(name)

    def timed_pass() -> float:
        began = time.process_time()
        outputs.of_texts(list(train.text))
        return time.process_time() - began

    seconds = once(folder.with_name(f"{name}-{Path(teacher).name}.seconds"), timed_pass)
    return outputs.of_texts(list(train.text)), outputs.of_texts(list(test.text)), seconds


def baselines(name: str, n_labels: int) -> dict[str, float]:
    "The accuracy of TF-IDF, and of the better of the two teachers' heads, whose penalty is cross-validated."
    train, test = tables(name)
    classes, targets = np.unique(train.label[:n_labels], return_inverse=True)
    found = {
        "tfidf": np.mean(classes[tfidf_guesses(list(train.text[:n_labels]), targets, list(test.text))] == test.label)
    }
    for teacher in SHORT, LONG:
        x, others, _ = vectors(name, teacher)
        centre, spread = x.mean(0), np.linalg.norm(x - x.mean(0), axis=1).mean()
        is_rare = np.bincount(targets).min() < 6  # Cross-validation needs every class in every fold
        head = LogisticRegression(C=30, max_iter=300, class_weight="balanced")
        if not is_rare:
            head = LogisticRegressionCV(Cs=[1, 10, 100], cv=3, max_iter=300)
        guesses = classes[head.fit((x[:n_labels] - centre) / spread, targets).predict((others - centre) / spread)]
        found["head"] = max(found.get("head", 0), np.mean(guesses == test.label))
    return {method: float(accuracy) for method, accuracy in found.items()}


def fitted(name: str, n_labels: int) -> dict[str, Any]:
    train, test = tables(name)
    run = work_folder("label_curves") / f"{name}-{n_labels}"
    shutil.rmtree(run, ignore_errors=True)
    if n_labels != TIMED:
        shutil.copytree(run.with_name(f"{name}-{TIMED}") / "teacher/outputs", run / "teacher/outputs")
    flags = {"valid_pct": 0} if n_labels < TIMED else {}
    began = time.process_time()
    result = fit_ulmfit(train[:n_labels], run, unlabelled=list(train.text[n_labels:]) or None, workers=1, **flags)
    found = {"processor": time.process_time() - began, "way": result.get("teacher", {}).get("way")}
    if found["way"]:
        config = json.loads((run / "teacher/bundle/config.json").read_text())
        is_e5 = "query" in (run / "teacher/bundle/bundle.json").read_text()
        found["teacher"] = f"{Path(LONG if is_e5 else SHORT).name}, {config['num_hidden_layers']} layers"
        share = config["num_hidden_layers"] / (12 if is_e5 else 6)
        found["embedding"] = share * vectors(name, LONG if is_e5 else SHORT)[2]
    scores = evaluate_bundle(run, test)
    return found | {key: scores[key] for key in ("accuracy", "calibration_error")}


def teachers_accuracy(run: Path, name: str) -> dict[str, float]:
    "The accuracy of the teacher that the fit has kept as a bundle of its own."
    return {"teacher_accuracy": evaluate_bundle(run / "teacher", tables(name)[1])["accuracy"]}


def run() -> dict[str, Any]:
    folder = work_folder("label_curves")
    curves: dict[str, dict[int, Any]] = {name: {} for name in SETS}
    for size in TIMED, 10**6, 100, 2000, 5000:
        for name in SETS:
            n_labels = min(size, len(tables(name)[0]))
            case = folder / f"{name}-{n_labels}"
            curves[name][n_labels] = once(case.with_suffix(".json"), fitted, name, n_labels)
            curves[name][n_labels] |= once(case.with_suffix(".baselines"), baselines, name, n_labels)
            if curves[name][n_labels]["way"]:
                curves[name][n_labels] |= once(case.with_suffix(".teacher"), teachers_accuracy, case, name)
            print(name, n_labels, curves[name][n_labels], flush=True)
    return {name: dict(sorted(curve.items())) for name, curve in curves.items()}
