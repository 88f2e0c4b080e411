"""`fit --teacher none` from 1,000 labels, beside release 12942c0: how good an encoder the language model is.

The rest of each training set is unlabelled text. IMDb has 5,000 such reviews, and is scored on 2,500 of its test set.
"""

import random
import shutil
from typing import Any

import numpy as np
import pandas as pd
from accuracy_trec import read
from common import DATA, command, imdb, once, work_folder
from lm_release import RELEASE

from ulmfit_dist.all import predict_texts

SEEDS = {"trec": 2, "banking77": 1, "imdb": 1}
REPEATS = "seeds 0 and 1 for TREC, and otherwise seed 0"


def tables(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    "The training rows, in a seeded order, and the test rows."
    if name == "trec":
        return read("train").sample(frac=1, random_state=0), read("test")
    if name == "banking77":
        files = (DATA / "banking77" / f"{split}.csv" for split in ("train", "test"))
        train, test = (pd.read_csv(file, header=0, names=["text", "label"]) for file in files)
        return train.sample(frac=1, random_state=0), test
    reviews, rng = imdb(), random.Random(0)
    train, test = rng.sample(reviews["train"], 6000), rng.sample(reviews["test"], 2500)
    return pd.DataFrame(train, columns=["text", "label"]), pd.DataFrame(test, columns=["text", "label"])


def fitted(name: str, seed: int, release: str | None) -> dict[str, float]:
    run = work_folder("lm_encoder") / f"{name}-{seed}-{release or 'now'}"

    def fit() -> dict[str, float]:
        train, test = tables(name)
        file = run.with_suffix(".csv")
        train.assign(label=train.label.where(np.arange(len(train)) < 1000)).to_csv(file, index=False)
        shutil.rmtree(run, ignore_errors=True)
        flags = "--teacher", "none", "--valid-pct", 0.1, "--seed", seed, "--workers", 1
        seconds = command("fit", file, run, *flags, release=release)["processor"]
        guesses = [result["label"] for result in predict_texts(run, test.text)]
        return {"accuracy": float(np.mean(test.label.to_numpy() == guesses)), "processor": seconds}

    return once(run.with_suffix(".json"), fit)


def run() -> dict[str, Any]:
    sides = {"release": RELEASE, "now": None}
    return {
        name: {side: [fitted(name, seed, release) for seed in range(n_seeds)] for side, release in sides.items()}
        for name, n_seeds in SEEDS.items()
    }
