"""How near the exact step of the base language model is to its matrix products alone, and to stock fastai's step.

All three are timed with glibc told to keep freed memory, so that page faults count for none.
"""

import tempfile
from pathlib import Path
from typing import Any

import step
from common import KEEP_MEMORY, clock, isolated, serve, zipf_corpus

ROWS, LENGTH, WORDS = 64, 72, 60000
LAYERS = [(400, 1152), (1152, 1152), (1152, 400)]


def measure() -> float:
    "The seconds that a step's products take, forward and backward, each as one call where the recurrence allows."
    import torch

    from ulmfit_dist.devices import local_device

    def seconds(m: int, k: int, n: int, times: int = 1) -> float:
        a, b, out = (torch.ones(shape, device=local_device()) for shape in [(m, k), (k, n), (m, n)])
        began = clock()
        for _ in range(times):
            torch.mm(a, b, out=out)
        return clock() - began

    def linear(tokens: int, n_in: int, n_out: int, times: int = 1) -> float:
        return seconds(tokens, n_in, n_out, times) + seconds(tokens, n_out, n_in, times)

    tokens = ROWS * LENGTH
    total = linear(tokens, 400, WORDS) + seconds(WORDS, tokens, 400)
    for n_in, hidden in LAYERS:
        total += linear(tokens, n_in, 4 * hidden) + linear(ROWS, hidden, 4 * hidden, LENGTH)
        total += seconds(4 * hidden, tokens, n_in + hidden)
    return total


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(zipf_corpus(Path(folder) / "corpus", WORDS, 3 * ROWS * LENGTH, 288).path)
        found = {
            name: isolated(step.__file__, path, name, env=KEEP_MEMORY)["step_seconds"] for name in ("stock", "exact")
        }
        return found | {"products": isolated(__file__, env=KEEP_MEMORY)}


if __name__ == "__main__":
    serve(measure)
