"Accuracy on IMDb's 25,000 test reviews, from a seeded sample of 5,000 training reviews and the 50,000 unlabelled."

import random
from typing import Any

import pandas as pd
from classifiers import compare
from common import imdb


def run() -> dict[int, Any]:
    reviews = imdb()
    random.Random(0).shuffle(reviews["train"])
    train, test = (pd.DataFrame(rows, columns=["text", "label"]) for rows in (reviews["train"][:5000], reviews["test"]))
    unlabelled = [text for text, _ in reviews["unsup"]]
    return {labels: compare("imdb", train, test, labels, unlabelled=unlabelled) for labels in (100, 1000, 5000)}
