"""Peak memory for one large file whose vocabulary keeps growing, and for a tenth of it.

The text is generated, so its times say nothing about speed on real text. Memory is the sum of each process's anonymous
resident pages (Linux), which counts pages shared after a fork once for every process. Stock fastai, whose memory
grows with its input, gets a hundredth of the file.
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from ulmfit_dist.corpus.store import Corpus

OURS = "from ulmfit_dist.corpus.prepare import *; prepare_corpus({source!r}, {target!r}, workers={workers})"
STOCK = "from fastai.text.core import *; tokenize_texts(open({source!r}).readlines(), n_workers={workers})"


def generate(path: Path, size: float) -> int:
    "Write about `size` bytes of lines of words, one word in twenty never seen before, and return how many are new."
    rng, letters = np.random.default_rng(0), np.frombuffer(b"abcdefghijklmnopqrstuvwxyz", np.uint8)
    common, fresh, words = rng.choice(letters, (50_000, 8)), 0, 400_000
    common[:, 7] = ord(" ")
    with open(path, "wb") as file:
        while file.tell() < size:
            block = common[(len(common) ** rng.random(words)).astype(int)]
            rows = rng.choice(words, words // 20, replace=False)
            numbers = (fresh + np.arange(len(rows))) * 2_654_435_761 % 26**7  # A permutation, so all differ
            block[rows, :7] = letters[numbers[:, None] // 26 ** np.arange(7) % 26]
            block[199::200, 7] = ord("\n")
            file.write(block.tobytes())
            fresh += len(rows)
    return fresh


def measure(code: str) -> dict:
    "The peak anonymous memory of a Python process that runs `code`, together with its workers."
    process, peak, start = subprocess.Popen([sys.executable, "-c", code]), 0, time.perf_counter()
    while process.poll() is None:
        with suppress(psutil.Error, OSError):
            pids = [process.pid, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))]
            statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
            peak = max(peak, sum(map(int, re.findall(r"RssAnon:\s+(\d+)", statuses))))
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"The measured process ended with status {process.returncode}.")
    return {"peak_megabytes": round(peak * 1024 / 1e6), "seconds": round(time.perf_counter() - start, 1)}


def first_step(corpus: Path) -> float:
    "Seconds from opening `corpus` to the end of a tiny language model's first training step, imports left out."
    from fastai.text.all import ShortEpochCallback

    from ulmfit_dist.all import lm_dls, lm_learner

    start = time.perf_counter()
    learn = lm_learner(lm_dls(corpus, bs=8), size="tiny")
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=ShortEpochCallback(-1))
    return round(time.perf_counter() - start, 2)


def run(gigabytes: float = 3, workers: int = 2) -> dict:
    figures: dict = {"workers": workers}
    for name, share, code in ("fastai_hundredth", 0.01, STOCK), ("tenth", 0.1, OURS), ("whole", 1, OURS):
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder) / "text.txt", Path(folder) / "corpus"
            fresh = generate(source, gigabytes * 1e9 * share)
            figures[name] = {"megabytes": round(source.stat().st_size / 1e6), "words_seen_once": fresh}
            figures[name] |= measure(code.format(source=str(source), target=str(target), workers=workers))
            if code is OURS:
                figures[name] |= {"tokens": Corpus(target).train.n_tokens, "first_step_seconds": first_step(target)}
    figures["growth"] = round(figures["whole"]["peak_megabytes"] / figures["tenth"]["peak_megabytes"], 2)
    return figures
