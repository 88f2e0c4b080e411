"""Test accuracy of `fit` with no flags but `--unlabelled`, which gets the rest of the training text.

Each seed draws another sample of labels. TF-IDF and a plain head on the teacher's vectors get the same ones.
Where `fit` is given the classes' names, they get each name as one more labelled text.
banking77 has `--classes` where it has under 1,000 labels; `suggested` are three rounds of `suggest -n 100`, and
`uneven` is banking77 with its classes thinned to shares of 20 to 1.
CASES="trec-100 imdb-100" runs only those.
FOLDS=0 saves time by passing --valid-pct 0, which gives the same bundle without the folds that score it,
and SAMPLES=1 by stopping after the first sample.
"""

import os
import shutil
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accuracy_trec import read
from common import DATA, imdb, once, work_folder
from fastcore.xtras import working_directory
from peer_methods import embeddings, tfidf
from run import provenance

from ulmfit_dist.all import fit_ulmfit, predict_texts, suggest_texts

SEEDS = {f"banking77-{labels}": 3 for labels in (0, 100, "suggested", 1000)}
SEEDS |= {"uneven-1000": 3, "trec-100": 3, "trec-1000": 3, "swedish-500": 1, "imdb-100": 1, "imdb-1000": 1}
REPEATS = "a sample of labels for each of seeds 0 to 2; some cases have fewer"


@cache
def tables(name: str) -> list[pd.DataFrame]:
    "The training and the test table."
    splits = "train", "test"
    if name == "banking77":
        return [pd.read_csv(DATA / name / f"{split}.csv", header=0, names=["text", "label"]) for split in splits]
    if name == "uneven":
        train, test = tables("banking77")
        classes = np.random.default_rng(0).permutation(sorted(set(train.label)))
        sizes = dict(zip(classes, np.geomspace(160, 8, len(classes))))
        return [train[train.groupby("label").cumcount() < train.label.map(sizes)], test]
    if name == "swedish":  # Which of six debates a sentence is from
        files = [DATA / name / f"argumentation-sentences_{split}.jsonl" for split in splits]
        frames = [pd.read_json(file, lines=True) for file in files]
        return [pd.DataFrame({"text": frame.sentence, "label": frame.topic}) for frame in frames]
    if name == "imdb":
        reviews = imdb()
        return [pd.DataFrame(reviews[split], columns=["text", "label"]) for split in splits]
    return [read(split) for split in splits]


def run_folder(name: str, labels: str, seed: int) -> Path:
    return work_folder("few_labels") / "-".join([name, labels, str(seed)])


def share_vectors(name: str, run: Path) -> None:
    "The frozen teacher reads the same texts whatever has a label, so only the first run of a data set needs to."
    earlier = min(run.parent.glob(f"{name}-*/teacher/outputs"), key=os.path.getmtime, default=None)
    if earlier and not run.exists():
        shutil.copytree(earlier, run / "teacher" / "outputs")


def suggested_rows(train: pd.DataFrame, run: Path, seed: int) -> list[int]:
    "The rows that `suggest` asks for, if each round's labels are given before the next."
    rows: list[int] = []
    for _ in range(3):
        table = train.assign(id=range(len(train)), label=train.label.where(np.isin(range(len(train)), rows)))
        rows += [one["id"] for one in suggest_texts(table, run, n=100, classes=sorted(set(train.label)), seed=seed)]
    return rows


def split(name: str, labels: str, seed: int) -> tuple[pd.DataFrame, list[str], pd.DataFrame]:
    "The labelled rows, the rest of the training text, and the test table."
    train, test = tables(name)
    train = train.sample(frac=1, random_state=seed)
    if labels == "suggested":
        run = run_folder(name, labels, seed)
        rows = once(run.with_suffix(".rows"), suggested_rows, train, run, seed)
    else:
        rows = range(int(labels))
    is_labelled = np.isin(range(len(train)), rows)
    return train[is_labelled], list(train.text[~is_labelled]), test


def class_names(name: str, labelled: pd.DataFrame, test: pd.DataFrame) -> list[str] | None:
    "The names of the classes, where they are given to every method."
    return sorted(set(test.label)) if name == "banking77" and len(labelled) < 1000 else None


def measure(name: str, labels: str, seed: int) -> dict[str, Any]:
    run = run_folder(name, labels, seed)
    share_vectors(name, run)
    labelled, unlabelled, test = split(name, labels, seed)
    flags: dict[str, Any] = {}
    if os.environ.get("FOLDS") == "0":
        flags["valid_pct"] = 0
    if not len(labelled):  # There is no sample of labels to vary
        flags["seed"] = seed
    classes = class_names(name, labelled, test)
    commit = provenance()["commit"]  # The cases take hours between them, so each names its own
    source, more = (labelled, unlabelled or None) if len(labelled) else (unlabelled, None)
    result = fit_ulmfit(source, run, unlabelled=more, classes=classes, **flags)
    found = dict(commit=commit, flags=flags, threads=torch.get_num_threads())
    found |= dict(bytes=result["bytes"], estimate=result.get("accuracy"))
    bundles = {"fit": result["bundle"]}
    if teacher := result.get("teacher"):
        found |= dict(teacher_bytes=teacher["bytes"], way=teacher["way"])
        bundles |= {"teacher": teacher["bundle"]} if name != "imdb" else {}  # There it would take hours on a CPU
    guesses = {who: [guess["label"] for guess in predict_texts(bundle, test.text)] for who, bundle in bundles.items()}
    return found | {who: float(np.mean(test.label.to_numpy() == guessed)) for who, guessed in guesses.items()}


def baselines(name: str, labels: str, seed: int) -> dict[str, float]:
    "Their accuracies. Both weight scarce classes, as a teacher does."
    labelled, _, test = split(name, labels, seed)
    names = class_names(name, labelled, test)
    if names:
        labelled = pd.concat([labelled, pd.DataFrame({"text": [n.replace("_", " ") for n in names], "label": names})])
    methods = {"tfidf": tfidf} | ({"head": embeddings} if name in ("banking77", "uneven", "trec") else {})
    with working_directory(work_folder("few_labels")):  # Where they save their models
        guesses = {
            who: train(list(labelled.text), list(labelled.label))(list(test.text)) for who, train in methods.items()
        }
    return {who: float(np.mean(test.label.to_numpy() == guessed)) for who, guessed in guesses.items()}


def sample(case: str, seed: int) -> dict[str, Any]:
    name, labels = case.split("-")
    folder = work_folder("few_labels")
    found = once(folder / f"{case}-{seed}.json", measure, name, labels, seed)
    found |= once(folder / f"{name}-{labels}-{seed}.baselines", baselines, name, labels, seed)
    print(case, found, flush=True)
    return found


def run() -> dict[str, Any]:
    most = int(os.environ.get("SAMPLES", 3))
    cases = os.environ.get("CASES", "").split() or SEEDS
    return {case: [sample(case, seed) for seed in range(min(SEEDS[case], most))] for case in cases}
