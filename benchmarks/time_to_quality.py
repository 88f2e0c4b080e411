"""Time to reach stock fastai's validation perplexity on WikiText-2, at size tiny with the whole vocabulary.

Every contender reads the same ids in batches of 64 by 72 with drop_mult 0.3, follows one cycle, and is timed from
the start of its fit to the end of its last validation.
"""

import tempfile
from pathlib import Path
from typing import Any

from common import DATA, clock, isolated, serve, silent, stock_lm, stock_lm_dls

PLANS = {"stock": (2, 5e-2), "exact": (2, 4e-2), "fast": (2, 4e-2)}  # Epochs and peak rate


def measure(path: str, mode: str, epochs: int = 0, lr: float = 0.0) -> dict[str, Any]:
    from fastai.text.all import set_seed

    from ulmfit_dist.all import Corpus, SampledSoftmax, lm_dls, lm_learner

    set_seed(0)
    epochs, lr = epochs or PLANS[mode][0], lr or PLANS[mode][1]
    if mode == "stock":
        learn = stock_lm(stock_lm_dls(Corpus(path)), "tiny", drop_mult=0.3)
    else:
        learn = lm_learner(lm_dls(path), "tiny", drop_mult=0.3, cbs=[SampledSoftmax()] * (mode == "fast"))
    start = clock()
    silent(learn).fit_one_cycle(epochs, lr)
    return dict(epochs=epochs, lr=lr, seconds=clock() - start, perplexity=[row[-1] for row in learn.recorder.values])


def run() -> dict[str, Any]:
    from ulmfit_dist.corpus.prepare import prepare_corpus

    with tempfile.TemporaryDirectory() as folder:
        train, valid = (DATA / "wikitext-2" / f"{split}.txt.gz" for split in ("train", "valid"))
        corpus = prepare_corpus(train, Path(folder) / "corpus", valid=valid, min_freq=1)
        found = {mode: isolated(__file__, str(corpus.path), mode) for mode in PLANS}
        return {"vocabulary": len(corpus.vocab), **found}


if __name__ == "__main__":
    serve(measure)
