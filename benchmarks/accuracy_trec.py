"Test accuracy on TREC-6, over three seeds."

from typing import Any

import pandas as pd
from classifiers import compare, scratch, stock, tfidf, ulmfit
from common import DATA


def read(split: str) -> pd.DataFrame:
    lines = (DATA / "trec" / f"TREC.{split}").read_text(encoding="latin-1").splitlines()
    return pd.DataFrame([(line.partition(" ")[2], line.partition(":")[0]) for line in lines], columns=["text", "label"])


def run() -> dict[str, Any]:
    return {"TREC-6": compare("trec", [ulmfit, scratch, stock, tfidf], read("train"), read("test"), seeds=3)}
