"""Wall time of a step of the small language model (30,000 words, 64 by 72) on one and on two single-thread processes.

The two take turns three times, six steps each time. It needs two idle cores.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

from common import KEEP_MEMORY, isolated, serve, silent, zipf_corpus

REPEATS = "seed 0; three turns"


def measure(path: str) -> float:
    from fastai.text.all import Callback

    from ulmfit_dist.all import lm_dls, lm_learner

    ticks = []
    learn = silent(
        lm_learner(lm_dls(path), "small", cbs=Callback(after_step=lambda cb: ticks.append(time.monotonic())))
    )
    with learn.distrib_ctx():
        learn.fit(1, 1e-3)
    return (ticks[-1] - ticks[0]) / (len(ticks) - 1)


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(zipf_corpus(Path(folder) / "corpus", 30000, 7 * 4608).path)
        ones, twos = zip(
            *([isolated(__file__, path, procs=procs, env=KEEP_MEMORY) for procs in (1, 2)] for _ in range(3))
        )
        return {"one process": ones, "two processes": twos}


if __name__ == "__main__":
    serve(measure)
