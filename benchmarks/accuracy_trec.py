"Test accuracy on TREC-6; with all its labels, over five seeds."

from typing import Any

import pandas as pd
from classifiers import METHODS, compare, stock_ulmfit
from common import DATA

REPEATS = "seeds 0 to 4 with all labels, and otherwise seed 0"


def read(split: str) -> pd.DataFrame:
    lines = (DATA / "trec" / f"TREC.{split}").read_text(encoding="latin-1").splitlines()
    return pd.DataFrame([(line.partition(" ")[2], line.partition(":")[0]) for line in lines], columns=["text", "label"])


def run() -> dict[int, Any]:
    train, test = read("train").sample(frac=1, random_state=0), read("test")
    everything = compare("trec", train, test, len(train), [*METHODS, stock_ulmfit], seeds=5)
    return {labels: compare("trec", train, test, labels) for labels in (100, 1000)} | {len(train): everything}
