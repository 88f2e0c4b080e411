"""How soon `fit_lm` reaches the validation perplexity that stock fastai has after two epochs of WikiText-2.

Both read the standard tokens and train the same size. Stock's batch and rate are the best of a grid on a twelfth of
the text, and its decoder starts from word frequencies, as ours does. Both are timed from the start of the fit to the
end of its last training step, so ours pays for its start from counts, and neither pays for validation.
"""

from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from common import KEEP_MEMORY, clock, isolated, once, serve, silent, stock_lm, stock_lm_dls, wikitext, work_folder

GRID = {"tiny": list(product([16, 48], [0.01, 0.02, 0.04])), "small": list(product([16, 48], [0.006, 0.015]))}
STEPS = {"tiny": [1250, 1500, 1800], "small": [1200, 1500, 1800]}  # Ours is run for each in turn, until it is as good


def measure(size: str, steps: int | None, bs: int = 0, lr: float = 0.0, is_part: bool = False) -> dict[str, Any]:
    "Ours for that many `steps`, or else stock."
    from fastai.text.all import Callback, set_seed

    import ulmfit_dist.all as ud

    set_seed(0)
    corpus = wikitext()
    learn = ud.lm_learner(ud.lm_dls(corpus), size)
    if steps is None:
        bias = learn.model[1].decoder.bias.data
        part = SimpleNamespace(train=corpus.train[:50], valid=corpus.valid[:6], vocab=corpus.vocab)
        learn = stock_lm(stock_lm_dls(part if is_part else corpus, bs), size, drop_mult=0.1)
        learn.model[1].decoder.bias.data.copy_(bias)
    validating = []  # Minus the time at which each validation began, and the time at which it ended
    stopwatch = Callback(
        before_validate=lambda _: validating.append(-clock()), after_validate=lambda _: validating.append(clock())
    )
    silent(learn).add_cb(stopwatch)
    began = clock()
    if steps is None:
        learn.fit_one_cycle(1 if is_part else 2, lr)
    else:
        ud.fit_lm(learn, steps=steps)
    seconds = clock() - began - sum(validating)
    return dict(seconds=seconds, validating=sum(validating), perplexity=learn.recorder.values[-1][-1])


def trial(folder: Path, *arguments: Any) -> dict[str, Any]:
    return once(folder / f"{'-'.join(map(str, arguments))}.json", isolated, __file__, *arguments, env=KEEP_MEMORY)


def compare(size: str) -> dict[str, Any]:
    folder = work_folder("lm_stock")
    bs, lr = min(GRID[size], key=lambda setting: trial(folder, size, None, *setting, True)["perplexity"])
    found = {"stock": trial(folder, size, None, bs, lr) | dict(bs=bs, lr=lr)}
    for steps in STEPS[size]:
        found["ours"] = trial(folder, size, steps) | dict(steps=steps)
        if found["ours"]["perplexity"] <= found["stock"]["perplexity"]:
            break
    return found


def run() -> dict[str, Any]:
    return {size: compare(size) for size in GRID}


if __name__ == "__main__":
    serve(measure)
