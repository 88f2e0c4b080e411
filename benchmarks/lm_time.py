"""`lm --time` on WikiText-2's standard tokens: whether it keeps to its budget, and what it reaches.

The longest budget is the time that stock fastai needs for one epoch at size `base`, which is measured on a few steps.
Only that run is scored on the test text.
"""

import shutil
from typing import Any

from common import (
    DATA,
    KEEP_MEMORY,
    clock,
    command,
    isolated,
    once,
    serve,
    silent,
    stock_lm,
    stock_lm_dls,
    wikitext,
    work_folder,
)


def measure() -> float:
    "The seconds that stock's training steps would take for one epoch of `base`."
    from fastai.text.all import Callback, CancelFitException

    times = []

    def note(_: Callback) -> None:
        times.append(clock())
        if len(times) == 4:
            raise CancelFitException

    learn = silent(stock_lm(stock_lm_dls(wikitext()), "base"))
    learn.fit(1, cbs=Callback(after_batch=note))
    return (times[-1] - times[0]) / 3 * len(learn.dls.train)


def timed(seconds: int) -> dict[str, Any]:
    from ulmfit_dist.bundle.store import read_bundle

    run = work_folder("lm_time") / str(seconds)

    def train() -> dict[str, Any]:
        shutil.rmtree(run, ignore_errors=True)  # A resumed run would take less than its budget
        result = command("lm", wikitext().path, run, "--time", f"{seconds}s")
        kept = {name: result[name] for name in ("wall", "processor", "step", "perplexity")}
        return {"budget": seconds, "emb_sz": read_bundle(run).config["emb_sz"]} | kept

    return once(run.with_suffix(".json"), train)


def run() -> dict[str, Any]:
    folder = work_folder("lm_time")
    stock_epoch = round(once(folder / "stock.json", isolated, __file__, env=KEEP_MEMORY))
    runs = [timed(seconds) for seconds in (120, 1200, stock_epoch)]
    scoring = "evaluate", folder / str(stock_epoch), DATA / "wikitext-2" / "test.txt.gz", "--json"
    test = once(folder / "test.json", command, *scoring)
    return {"runs": runs, "test_perplexity": test["perplexity"], "test_tokens": test["tokens"]}


if __name__ == "__main__":
    serve(measure)
