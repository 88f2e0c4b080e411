"""Test accuracy of `fit` with no flags but `--unlabelled`, which gets the rest of the training text.

Each seed draws another sample of labels. TF-IDF gets the same labels. CASES="trec-100 imdb-1000" runs only those.
FOLDS=0 saves time by passing --valid-pct 0, which gives the same bundle without the folds that score it,
and SAMPLES=1 by stopping after the first sample.
"""

import os
import shutil
import time
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from accuracy_trec import read
from classifiers import Task, tfidf
from common import DATA, imdb, once, work_folder

from ulmfit_dist.all import fit_ulmfit, predict_texts

SEEDS = {"imdb-100": 1, "imdb-1000": 1, "swedish-500": 1, "trec-all": 1, "banking77-all": 1}
SEEDS |= {"trec-all-transformer": 1, "trec-1000-transformer": 1}
SEEDS |= {f"{name}-{labels}": 3 for name in ("banking77", "trec") for labels in (100, 1000)}
TRANSFORMER = "hf:sentence-transformers/all-MiniLM-L12-v2"


@cache
def tables(name: str) -> list[pd.DataFrame]:
    "The training and the test table."
    splits = "train", "test"
    if name == "banking77":
        return [pd.read_csv(DATA / name / f"{split}.csv", header=0, names=["text", "label"]) for split in splits]
    if name == "swedish":  # Which of six debates a sentence is from
        files = [DATA / name / f"argumentation-sentences_{split}.jsonl" for split in splits]
        frames = [pd.read_json(file, lines=True) for file in files]
        return [pd.DataFrame({"text": frame.sentence, "label": frame.topic}) for frame in frames]
    if name == "imdb":
        reviews = imdb()
        return [pd.DataFrame(reviews[split], columns=["text", "label"]) for split in splits]
    return [read(split) for split in splits]


def measure(name: str, labels: str, seed: int, train: pd.DataFrame, test: pd.DataFrame, **flags: Any) -> dict[str, Any]:
    train = train.sample(frac=1, random_state=seed)
    n = len(train) if labels == "all" else int(labels)
    run = work_folder("few_labels") / "-".join([name, labels, str(seed), *flags])
    if os.environ.get("FOLDS") == "0" and n < 2000:
        flags["valid_pct"] = 0
    earlier = next(run.parent.glob("imdb-*/teacher/outputs"), None) if name == "imdb" else None
    if earlier and not run.exists():  # The frozen teacher reads the same reviews whatever has a label
        shutil.copytree(earlier, run / "teacher" / "outputs")
    fresh, began, cpu = not run.exists(), time.monotonic(), time.process_time()
    result = fit_ulmfit(train[:n], run, unlabelled=list(train.text[n:]) or None, **flags)
    found = dict(flags=flags, bytes=result["bytes"], estimate=result["accuracy"], threads=torch.get_num_threads())
    if fresh:
        found |= dict(seconds=round(time.monotonic() - began), cpu_seconds=round(time.process_time() - cpu))
    bundles = {"fit": result["bundle"]}
    if teacher := result.get("teacher"):
        found |= dict(teacher_bytes=teacher["bytes"], way=teacher["way"])
        bundles |= {"teacher": teacher["bundle"]} if name != "imdb" else {}  # There it would take hours on a CPU
    guesses = {who: [guess["label"] for guess in predict_texts(bundle, test.text)] for who, bundle in bundles.items()}
    guesses["tfidf"] = tfidf(Task(train[:n], tuple(test.text), None, seed, run))
    return found | {who: float(np.mean(test.label.to_numpy() == guessed)) for who, guessed in guesses.items()}


def run() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for case in os.environ.get("CASES", "").split() or SEEDS:
        name, labels, *transformer = case.split("-")
        flags = {"start_from": TRANSFORMER} if transformer else {}
        for seed in range(min(SEEDS[case], int(os.environ.get("SAMPLES", 3)))):
            file = work_folder("few_labels") / f"{case}-{seed}.json"
            figures = once(
                file, lambda *case, **flags: measure(*case, *tables(case[0]), **flags), name, labels, seed, **flags
            )
            found.setdefault(case, []).append(figures)
            print(case, figures, flush=True)
    return found
