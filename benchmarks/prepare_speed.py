"""Preparing IMDb beside stock fastai, with the same number of workers.

The libraries are imported before any clock starts, for both sides, and the time that takes is reported apart. Each
side runs in a process of its own, so neither starts with anything cached.
"""

import multiprocessing
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import DATA

from ulmfit_dist.corpus.prepare import prepare_corpus
from ulmfit_dist.corpus.tokenizers.stock import fastai_text


def seconds(work: Callable[[], object]) -> float:
    "How long `work` takes in a fresh fork."
    process, start = multiprocessing.get_context("fork").Process(target=work), time.perf_counter()
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"The timed process ended with status {process.exitcode}.")
    return time.perf_counter() - start


def compare(source: Path, stock: Callable[[], object], ours: Callable[[], object]) -> dict:
    "Both times for the reviews in `source`, which are read once first so that both find them in the page cache."
    times = {}
    for name, work in ("ours", ours), ("fastai", stock):
        size = sum(len(path.read_bytes()) for path in source.rglob("*.txt"))
        times[f"{name}_seconds"] = round(seconds(work), 2)
    return {
        "megabytes": round(size / 1e6, 1),
        **times,
        "speedup": round(times["fastai_seconds"] / times["ours_seconds"], 1),
    }


def run(workers: int = 2) -> dict:
    start = time.perf_counter()
    core = fastai_text()
    core.SpacyTokenizer()
    figures: dict = {"workers": workers, "import_seconds": round(time.perf_counter() - start, 2)}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with tarfile.open(DATA / "imdb/aclImdb.tar.gz") as archive:
            archive.extractall(scratch, filter="data")
        imdb = scratch / "aclImdb"
        figures["spacy"] = compare(
            imdb,
            lambda: core.tokenize_folder(imdb, output_dir=scratch / "stock", n_workers=workers),
            lambda: prepare_corpus(imdb, scratch / "words", workers=workers),
        )
        figures["unchanged_seconds"] = round(seconds(lambda: prepare_corpus(imdb, scratch / "words")), 2)
    return figures
