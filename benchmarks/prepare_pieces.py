"""SentencePiece beside stock fastai, on IMDb's 25,000 test reviews, with one model that is trained beforehand.

Times are CPU seconds of a process and its workers, which other jobs inflate less than the clock. Imports are left out.
"""

import multiprocessing
import os
import shutil
import statistics
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path

from common import DATA

from ulmfit_dist.corpus.prepare import prepare_corpus
from ulmfit_dist.corpus.store import Corpus
from ulmfit_dist.corpus.tokenizers.stock import fastai_text


def cpu_seconds(work: Callable[..., object], *arguments: object) -> float:
    "What `work` costs in a fresh fork, with the processes that it starts."

    def work_and_wait() -> None:
        work(*arguments)
        for child in multiprocessing.active_children():  # One that nobody waits for is not counted
            child.join(60)

    before = os.times()
    process = multiprocessing.get_context("fork").Process(target=work_and_wait)
    process.start()
    process.join(3600)
    if process.exitcode != 0:
        raise RuntimeError(f"The timed process ended with status {process.exitcode}.")
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def run(workers: int = 1, rounds: int = 3) -> dict:
    core = fastai_text()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        with tarfile.open(DATA / "imdb/aclImdb.tar.gz") as archive:
            wanted = ("aclImdb/test/neg/", "aclImdb/test/pos/", "aclImdb/train/pos/")
            archive.extractall(scratch, (one for one in archive if one.name.startswith(wanted)), filter="data")
        train, test = scratch / "aclImdb/train/pos", scratch / "aclImdb/test"
        cpu_seconds(lambda: prepare_corpus(train, scratch / "model", tok="sentencepiece", workers=workers))
        pieces = Corpus(scratch / "model").tokenizer

        def ours(turn: int) -> None:
            prepare_corpus(test, scratch / f"ours{turn}", like=pieces, valid_pct=0, workers=workers)

        def stock() -> None:
            core.tokenize_folder(test, tok=pieces.to_fastai(), n_workers=workers)

        times = []
        stock_tokens = test.with_name("test_tok")  # Where fastai writes them, and whence it would reuse them
        for turn in range(rounds):
            shutil.rmtree(stock_tokens, ignore_errors=True)
            times.append((cpu_seconds(ours, turn), cpu_seconds(stock)))
        files = sorted(file.relative_to(test).as_posix() for file in test.rglob("*.txt"))
        theirs = ((stock_tokens / name).read_text(encoding="utf-8").split(" ") for name in files)
        documents = zip(Corpus(scratch / "ours0").train, theirs, strict=True)
        ours_seconds, fastai_seconds = map(statistics.median, zip(*times))
        return {
            "workers": workers,
            "megabytes": round(sum((test / name).stat().st_size for name in files) / 1e6, 1),
            "ours_cpu_seconds": round(ours_seconds, 2),
            "fastai_cpu_seconds": round(fastai_seconds, 2),
            "speedup": round(fastai_seconds / ours_seconds, 1),
            "speedup_by_round": [round(stock_time / our_time, 1) for our_time, stock_time in times],
            "differing_documents": sum(ids.tolist() != pieces.ids_of(tokens).tolist() for ids, tokens in documents),
        }
