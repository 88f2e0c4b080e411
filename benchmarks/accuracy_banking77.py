"Test accuracy on banking77."

from typing import Any

import pandas as pd
from classifiers import compare, tfidf, ulmfit
from common import DATA


def run() -> dict[str, Any]:
    train, test = (
        pd.read_csv(DATA / "banking77" / f"{split}.csv", header=0, names=["text", "label"])
        for split in ("train", "test")
    )
    return {"banking77": compare("banking77", [ulmfit, tfidf], train, test)}
