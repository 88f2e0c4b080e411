import random
from pathlib import Path

import pandas as pd
import pytest

from ulmfit_dist.all import fit_ulmfit

WORDS = {"sun": "sunny mild clear", "fog": "foggy bleak damp", "wind": "gusty stormy brisk"}
PRICES = {"sun": 900_000, "fog": 200_000, "wind": 500_000}


def table(n, seed):
    "Made-up texts, each with a class that is sometimes wrong, tags and a price."
    rng, rows = random.Random(seed), []
    for i in range(n):
        tags = rng.sample(sorted(WORDS), rng.choice([1, 1, 2]))
        words = [rng.choice(WORDS[tag].split()) for tag in [tags[0], *tags]]
        words += rng.choices("the day was long and Quiet".split(), k=rng.randint(3, 9))
        rng.shuffle(words)
        label = tags[0] if rng.random() > 0.1 else rng.choice(sorted(WORDS))
        rows.append((i, " ".join(words), label, ";".join(tags), PRICES[tags[0]] + rng.randint(0, 9999)))
    return pd.DataFrame(rows, columns=["id", "body", "single", "multi", "regression"])


def fit_options(kind):
    return (
        dict(text_col="body", label_col=kind, teacher="none", lm_epochs=0, valid_pct=0.2, bs=32, workers=1)
        | {
            "single": {},
            "multi": {"label_delim": ";"},
            "regression": {"label_kind": "regression"},
        }[kind]
    )


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    table(500, 0).to_csv(folder / "train.csv", index=False)
    table(150, 1).to_csv(folder / "test.csv", index=False)
    return folder


@pytest.fixture(scope="session")
def trained(tables, tmp_path_factory):
    "Gives the run for a kind of label and other options, training it the first time."
    runs = {}

    def run_for(kind="single", **options) -> Path:
        if (key := repr((kind, options))) not in runs:
            runs[key] = tmp_path_factory.mktemp("trained") / "run"
            shape = {"epochs": 2} if "start_from" in options else {"size": "tiny", "epochs": 6}
            fit_ulmfit(tables / "train.csv", runs[key], **fit_options(kind) | shape | options)
        return runs[key]

    return run_for
