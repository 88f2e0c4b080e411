"Test accuracy on banking77."

from typing import Any

import pandas as pd
from classifiers import compare
from common import DATA


def run() -> dict[int, Any]:
    train, test = (
        pd.read_csv(DATA / "banking77" / f"{split}.csv", header=0, names=["text", "label"])
        for split in ("train", "test")
    )
    train = train.sample(frac=1, random_state=0)
    return {labels: compare("banking77", train, test, labels) for labels in (100, 1000, 5000, len(train))}
