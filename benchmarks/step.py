"""Peak memory and time of a step of the base language model: 60,000 words, 64 by 72 tokens, fp32.

Each contender takes three steps and one validation batch, with accuracy and perplexity, in a process of its own.
The first step is not timed. Memory is the process's peak less what it held before the model existed, with glibc's
defaults. Time is from further runs, in turns, in which glibc keeps freed memory.
"""

import tempfile
from pathlib import Path
from typing import Any

from common import KEEP_MEMORY, clock, isolated, peak, serve, silent, stock_lm, stock_lm_dls, zipf_corpus

CONTENDERS = {"stock": None, "exact": None, "micro_bs=8": 8, "fast": None}
REPEATS = "seed 0; the quicker of two turns, each of two timed steps"


def measure(path: str, name: str, size: str = "base") -> dict[str, Any]:
    from fastai.text.all import Callback

    from ulmfit_dist.all import Corpus, SampledSoftmax, lm_dls, lm_learner

    dls, before, ticks, peaks = stock_lm_dls(Corpus(path)) if name == "stock" else lm_dls(path), peak(), [], []
    if name == "stock":
        learn = stock_lm(dls, size)
    else:
        learn = lm_learner(dls, size, micro_bs=CONTENDERS.get(name), cbs=[SampledSoftmax()] * (name == "fast"))
    watch = Callback(after_batch=lambda cb: (ticks.append(clock()), peaks.append(peak() - before)))
    watch.order = 99
    silent(learn).fit(1, 1e-3, cbs=watch)
    assert len(ticks) == 4
    found = dict(step_seconds=(ticks[2] - ticks[0]) / 2, baseline=before)
    found["peak"] = peaks[3]
    return found


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(zipf_corpus(Path(folder) / "corpus", 60000, 3 * 4608).path)
        found = {name: isolated(__file__, path, name) for name in CONTENDERS}
        turns = [{name: isolated(__file__, path, name, env=KEEP_MEMORY) for name in CONTENDERS} for _ in range(2)]
        for name, figures in found.items():
            figures["turns"] = [turn[name]["step_seconds"] for turn in turns]
            figures["step_seconds"] = min(figures["turns"])
        return found


if __name__ == "__main__":
    serve(measure)
