"Accuracy on IMDb's 25,000 test reviews, from a seeded sample of the labelled ones and the 50,000 unlabelled."

import random
from typing import Any

import pandas as pd
from classifiers import before_self_training, compare, scratch, tfidf, ulmfit
from common import imdb


def run(labels: int = 1000) -> dict[str, Any]:
    reviews = imdb()
    random.Random(0).shuffle(reviews["train"])
    train, test = (
        pd.DataFrame(rows, columns=["text", "label"]) for rows in (reviews["train"][:labels], reviews["test"])
    )
    unlabelled = [text for text, _ in reviews["unsup"]]
    return {
        f"IMDb, {labels:,} labels": compare(
            f"imdb{labels}", [ulmfit, before_self_training, scratch, tfidf], train, test, unlabelled=unlabelled
        )
    }
