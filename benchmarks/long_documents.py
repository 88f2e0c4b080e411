"""Peak memory of an unfrozen classifier within a budget, on IMDb's 64 longest reviews and on many steps.

Adam's state exists already, from a step on short texts. Memory is the whole process's, libraries included.
"""

import tempfile
from pathlib import Path
from typing import Any

from common import imdb, isolated, peak, serve, silent


def measure(folder: str, name: str, size: str, epochs: int, budget: int) -> dict[str, Any]:
    from ulmfit_dist.all import clas_dls, clas_learner

    learn = silent(clas_learner(clas_dls(f"{folder}/short", bs=64), size=size, max_memory=budget))
    learn.fit(1, 1e-3)
    learn.dls = clas_dls(f"{folder}/{name}", bs=64)
    learn.fit(epochs, 1e-3)
    lengths = learn.dls.train.texts.lengths
    facts = dict(documents=len(lengths), tokens=int(lengths.sum()), longest=int(lengths.max()))
    return facts | dict(vocabulary=len(learn.dls.vocab[0]), budget=budget, peak=peak())


def prepare(folder: str) -> None:
    from ulmfit_dist.corpus.prepare import prepare_corpus

    found = imdb()
    reviews = found["train"] + found["test"]
    everything = prepare_corpus(reviews, Path(folder) / "all", valid_pct=0)
    longest = [reviews[i] for i in everything.train.lengths.argsort()[-64:]]
    short = [(text[:40], label) for text, label in longest]
    for name, texts in ("longest", longest), ("short", short), ("many", reviews[::50]):
        prepare_corpus(texts, Path(folder) / name, valid=short, like=everything)


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        prepare(folder)
        cases = [("longest", "base", 1, 2 * 10**9), ("many", "tiny", 10, 11 * 10**8)]
        return {case[1]: isolated(__file__, folder, *case) for case in cases}


if __name__ == "__main__":
    serve(measure)
