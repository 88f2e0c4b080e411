"""Test accuracy of `fit` with no flags but `--unlabelled`, which gets the rest of the training text.

Each seed draws another sample of labels. TF-IDF gets the same labels. CASES="trec-100 imdb-1000" runs only those.
FOLDS=0 saves time by passing --valid-pct 0, which gives the same bundle without the folds that score it,
and SAMPLES=1 by stopping after the first sample.
"""

import os
import shutil
import time
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accuracy_trec import read
from classifiers import Task, tfidf
from common import DATA, imdb, once, work_folder
from run import provenance

from ulmfit_dist.all import fit_ulmfit, predict_texts

SEEDS = {"imdb-100": 1, "imdb-1000": 1, "swedish-500": 1, "trec-all": 1, "banking77-all": 1}
SEEDS |= {"trec-1000-minilm": 1, "trec-all-minilm": 1, "trec-all-roberta": 1}
SEEDS |= {f"{name}-{labels}": 3 for name in ("banking77", "trec") for labels in (100, 1000)}
TRANSFORMERS = {"minilm": "hf:sentence-transformers/all-MiniLM-L12-v2", "roberta": "hf:FacebookAI/roberta-base"}
REPEATS = "a sample of labels for each of seeds 0 to 2; some cases have fewer"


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


def run_folder(name: str, labels: str, seed: int, *transformer: str) -> Path:
    return work_folder("few_labels") / "-".join([name, labels, str(seed), *transformer])


def split(name: str, labels: str, seed: int) -> tuple[pd.DataFrame, list[str], pd.DataFrame]:
    "The labelled rows, the rest of the training text, and the test table."
    train, test = tables(name)
    train = train.sample(frac=1, random_state=seed)
    n = len(train) if labels == "all" else int(labels)
    return train[:n], list(train.text[n:]), test


def measure(name: str, labels: str, seed: int, *transformer: str) -> dict[str, Any]:
    labelled, unlabelled, test = split(name, labels, seed)
    run = run_folder(name, labels, seed, *transformer)
    flags: dict[str, Any] = {"start_from": TRANSFORMERS[transformer[0]]} if transformer else {}
    if os.environ.get("FOLDS") == "0" and len(labelled) < 2000:
        flags["valid_pct"] = 0
    earlier = next(run.parent.glob("imdb-*/teacher/outputs"), None) if name == "imdb" else None
    if earlier and not run.exists():  # The frozen teacher reads the same reviews whatever has a label
        shutil.copytree(earlier, run / "teacher" / "outputs")
    commit = provenance()["commit"]  # The cases take hours between them, so each names its own
    fresh, began, cpu = not run.exists(), time.monotonic(), time.process_time()
    result = fit_ulmfit(labelled, run, unlabelled=unlabelled or None, **flags)
    found = dict(commit=commit, flags=flags, threads=torch.get_num_threads())
    found |= dict(bytes=result["bytes"], estimate=result["accuracy"])
    if fresh:
        found |= dict(seconds=round(time.monotonic() - began), cpu_seconds=round(time.process_time() - cpu))
    bundles = {"fit": result["bundle"]}
    if teacher := result.get("teacher"):
        found |= dict(teacher_bytes=teacher["bytes"], way=teacher["way"])
        bundles |= {"teacher": teacher["bundle"]} if name != "imdb" else {}  # There it would take hours on a CPU
    guesses = {who: [guess["label"] for guess in predict_texts(bundle, test.text)] for who, bundle in bundles.items()}
    return found | {who: float(np.mean(test.label.to_numpy() == guessed)) for who, guessed in guesses.items()}


def baseline(name: str, labels: str, seed: int) -> float:
    "TF-IDF's accuracy. It weights scarce classes, as a teacher does."
    labelled, _, test = split(name, labels, seed)
    task = Task(labelled, tuple(test.text), None, seed, run_folder(name, labels, seed))
    return float(np.mean(test.label.to_numpy() == tfidf(task, class_weight="balanced")))


def sample(case: str, seed: int) -> dict[str, Any]:
    name, labels, *transformer = case.split("-")
    found = once(work_folder("few_labels") / f"{case}-{seed}.json", measure, name, labels, seed, *transformer)
    print(case, found := found | {"tfidf": baseline(name, labels, seed)})
    return found


def run() -> dict[str, Any]:
    most = int(os.environ.get("SAMPLES", 3))
    cases = os.environ.get("CASES", "").split() or SEEDS
    return {case: [sample(case, seed) for seed in range(min(SEEDS[case], most))] for case in cases}
