"""Time to reach stock fastai's validation perplexity on WikiText-2, at size tiny with the whole vocabulary.

Every contender reads the same ids in batches of 64 by 72 with drop_mult 0.3, follows one cycle, and is timed from
the start of its fit to the end of its last validation. Stock's decoder starts as ours does, from
word frequencies.
"""

from pathlib import Path
from typing import Any

from common import DATA, KEEP_MEMORY, clock, isolated, once, serve, silent, stock_lm, stock_lm_dls, work_folder

EPOCHS = 2
RATE = 6e-2  # With its own zero bias, stock did worse at 0.01, 0.03 and 0.12
MODES = "stock", "exact", "fast", "fast, Muon", "fast, zero bias"


def measure(path: str, mode: str, epochs: int, lr: float) -> dict[str, Any]:
    from fastai.text.all import Callback, set_seed

    from ulmfit_dist.all import Corpus, Muon, SampledSoftmax, lm_dls, lm_learner

    set_seed(0)
    if mode == "stock":
        learn = stock_lm(stock_lm_dls(Corpus(path)), "tiny", drop_mult=0.3)
        learn.model[1].decoder.bias.data.copy_(lm_learner(lm_dls(path), "tiny").model[1].decoder.bias)
    else:
        callbacks = [SampledSoftmax()] * ("fast" in mode) + [Muon()] * ("Muon" in mode)
        learn = lm_learner(lm_dls(path), "tiny", drop_mult=0.3, cbs=callbacks)
    if "zero bias" in mode:
        learn.model[1].decoder.bias.data.zero_()
    start, seconds = clock(), []
    silent(learn).fit_one_cycle(epochs, lr, cbs=Callback(after_epoch=lambda cb: seconds.append(clock() - start)))
    return dict(mode=mode, lr=lr, seconds=seconds, perplexity=[row[-1] for row in learn.recorder.values])


def trial(folder: Path, mode: str, epochs: int, lr: float) -> dict[str, Any]:
    arguments = str(folder / "corpus"), mode, epochs, lr
    return once(folder / f"{mode}-{epochs}-{lr}.json", isolated, __file__, *arguments, env=KEEP_MEMORY)


def run() -> dict[str, Any]:
    from ulmfit_dist.corpus.prepare import prepare_corpus

    folder = work_folder("wikitext")
    train, valid = (DATA / "wikitext-2" / f"{split}.txt.gz" for split in ("train", "valid"))
    corpus = prepare_corpus(train, folder / "corpus", valid=valid, min_freq=1)
    return {"vocabulary": len(corpus.vocab), "trials": [trial(folder, mode, EPOCHS, RATE) for mode in MODES]}


if __name__ == "__main__":
    serve(measure)
