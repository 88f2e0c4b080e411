"""The default language model on a generated corpus of 100 million tokens, on one CPU process and on two.

The processes run in a network namespace of their own, whose loopback counts their bytes. It is throttled until the
default of release 12942c0, which is size `base` with the exact softmax in batches of 64 by 72, gains nothing from the
second process. It needs two idle cores, `unshare`, and iproute2.
"""

import subprocess
import time
from typing import Any

import psutil
from common import KEEP_MEMORY, isolated, once, serve, silent, work_folder, zipf_corpus
from link import NAMESPACE

REPEATS = "one step after a warm-up step"


def measure(path: str, by_recipe: bool, rate: float | None) -> dict[str, float]:
    "The seconds and the loopback's bytes for each token of one step. `rate` is in bytes a second."
    from fastai.text.all import Callback, CancelFitException

    from ulmfit_dist.all import fit_lm, lm_dls, lm_learner
    from ulmfit_dist.distributed.group import join_group, wait_for_all

    group, marks = join_group(), []

    def mark(cb: Callback) -> None:
        if cb.train_iter == 1 and rate and group.rank == 0:
            limit = f"tc qdisc replace dev lo root tbf rate {rate:.0f}bps burst 1mb latency 2s"
            subprocess.run(limit.split(), check=True, timeout=30)
        wait_for_all(group)
        marks.append((time.monotonic(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent, cb.x.numel()))
        if cb.train_iter == 2:
            raise CancelFitException

    learn = silent(lm_learner(lm_dls(path), "base", drop_mult=1.0 if by_recipe else 0.1))
    with learn.distrib_ctx():
        (fit_lm if by_recipe else type(learn).fit)(learn, 1, cbs=Callback(after_batch=mark))
    (began, before, _), (ended, after, n_tokens) = marks
    return {"tokens": n_tokens, "seconds": (ended - began) / n_tokens, "bytes": (after - before) / n_tokens}


def run() -> dict[str, Any]:
    folder = work_folder("lm_link")
    path = once(folder / "corpus.json", lambda: str(zipf_corpus(folder / "corpus", 60000, 10**8 + 288, 288).path))

    def step(by_recipe: bool, procs: int, rate: float | None = None) -> dict[str, float]:
        options = dict(procs=procs, env=KEEP_MEMORY | {"CUDA_VISIBLE_DEVICES": ""}, under=NAMESPACE)
        file = folder / f"{by_recipe}-{procs}-{bool(rate)}.json"
        return once(file, isolated, __file__, path, by_recipe, rate, **options)

    alone, free = step(False, 1), step(False, 2)
    rate = free["bytes"] / alone["seconds"]  # The exchange alone then takes as long as one process's whole step
    return {
        "bytes_a_second": rate,
        "release": {"one": alone, "two": step(False, 2, rate)},
        "now": {"one": step(True, 1), "two": step(True, 2, rate)},
    }


if __name__ == "__main__":
    serve(measure)
