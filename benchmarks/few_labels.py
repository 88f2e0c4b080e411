"""Test accuracy from a few labels with `--teacher auto`, the rest of the training text being unlabelled.

Each seed draws another sample of labels. TF-IDF gets the same labels.
"""

import os
import time
from typing import Any

import numpy as np
import pandas as pd
from accuracy_trec import read
from classifiers import Task, tfidf
from common import DATA, once, work_folder

from ulmfit_dist.all import fit_ulmfit, predict_texts

SEEDS = int(os.environ.get("SEEDS", 3))


def tables(name: str) -> list[pd.DataFrame]:
    "The training and the test table."
    if name == "banking77":
        return [
            pd.read_csv(DATA / name / f"{split}.csv", header=0, names=["text", "label"]) for split in ("train", "test")
        ]
    return [read("train"), read("test")]


def measure(name: str, labels: int, seed: int, train: pd.DataFrame, test: pd.DataFrame) -> dict[str, Any]:
    train, began = train.sample(frac=1, random_state=seed), time.monotonic()
    run = work_folder("few_labels") / f"{name}-{labels}-{seed}"
    result = fit_ulmfit(train[:labels], run, unlabelled=list(train.text[labels:]), teacher="auto")
    found = dict(
        seconds=round(time.monotonic() - began),
        bytes=result["bytes"],
        teacher_bytes=result["teacher"]["bytes"],
        way=result["teacher"]["way"],
    )
    guesses = {"tfidf": tfidf(Task(train[:labels], tuple(test.text), None, seed, run))}
    for who, bundle in ("student", result["bundle"]), ("teacher", result["teacher"]["bundle"]):
        guesses[who] = [guess["label"] for guess in predict_texts(bundle, test.text)]
    return found | {who: float(np.mean(test.label.to_numpy() == guessed)) for who, guessed in guesses.items()}


def run() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for seed in range(SEEDS):
        for name in "banking77", "trec":
            for labels in 100, 1000:
                file = work_folder("few_labels") / f"{name}-{labels}-{seed}.json"
                found.setdefault(f"{name}, {labels:,}", []).append(
                    once(file, measure, name, labels, seed, *tables(name))
                )
    return found
