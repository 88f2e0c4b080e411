"""Peak memory of one step of the unfrozen base classifier on IMDb's 64 longest reviews, given a budget of 2 GB.

Adam's state exists already, from a step on short texts. Memory is the whole process's, libraries included.
"""

import tempfile
from pathlib import Path
from typing import Any

from common import clock, imdb, isolated, peak, serve, silent


def measure(path: str) -> dict[str, Any]:
    from ulmfit_dist.all import clas_dls, clas_learner

    learn = silent(clas_learner(clas_dls(f"{path}/short", bs=64), max_memory="2GB"))
    learn.fit(1, 1e-3)
    learn.dls, start = clas_dls(f"{path}/long", bs=64), clock()
    learn.fit(1, 1e-3)
    lengths = learn.dls.train.texts.lengths
    facts = dict(
        documents=len(lengths),
        tokens=int(lengths.sum()),
        longest=int(lengths.max()),
        vocabulary=len(learn.dls.vocab[0]),
    )
    return facts | dict(budget=2 * 10**9, peak=peak(), seconds=clock() - start)


def run() -> dict[str, Any]:
    from ulmfit_dist.corpus.prepare import prepare_corpus

    reviews = [pair for split in ("train", "test") for pair in imdb()[split]]
    with tempfile.TemporaryDirectory() as folder:
        everything = prepare_corpus(reviews, Path(folder) / "all", valid_pct=0)
        longest = [reviews[i] for i in everything.train.lengths.argsort()[-64:]]
        short = [(text[:40], label) for text, label in longest]
        for name, texts in ("long", longest), ("short", short):
            prepare_corpus(texts, Path(folder) / name, valid=short, like=everything)
        return isolated(__file__, folder)


if __name__ == "__main__":
    serve(measure)
