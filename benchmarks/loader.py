"""Tokens a second from the language-model loader, at 64 by 72, the start of the shuffled epoch included.

fastai's LMDataLoader is timed twice: as TextDataLoaders.from_folder builds it over 2,500 IMDb reviews,
and at its best, over ids that are already tensors in memory. Ours also reads a generated corpus of a billion tokens.
"""

import tempfile
import time
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from common import imdb, stock_lm_dls


def speed(dl: Any, batches: int, times: int = 1) -> float:
    "Each contender is given over a second of work, so that no single pause decides its figure."
    assert batches < len(dl), "The last batch of an epoch is short."
    start = time.process_time()
    return sum(dl.bs * dl.seq_len for _ in range(times) for _ in islice(dl, batches)) / (time.process_time() - start)


def huge_loader(folder: Path, tokens: int) -> Any:
    from ulmfit_dist.all import DistributedLMDataLoader
    from ulmfit_dist.data.texts import Texts

    block = np.random.default_rng(0).integers(9, 60000, 10**7, dtype=np.uint16)
    with open(folder / "ids", "wb") as file:
        for _ in range(tokens // len(block)):
            block.tofile(file)
    ids = np.asarray(np.memmap(folder / "ids", np.uint16, "r"))
    documents = SimpleNamespace(offsets=np.arange(0, tokens + 1, 50), take=ids.take)
    return DistributedLMDataLoader([], shuffle=True, texts=Texts(documents))


def run() -> dict[str, Any]:
    import torch
    from fastai.text.all import TextDataLoaders

    from ulmfit_dist.all import lm_dls, prepare_corpus

    torch.set_num_threads(1)
    reviews = [text for text, _ in imdb()["train"]]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = prepare_corpus(reviews, folder / "corpus", valid_pct=0.01)
        (folder / "texts").mkdir()
        for i, text in enumerate(reviews[::10]):
            (folder / "texts" / f"{i}.txt").write_text(text, encoding="utf-8")
        stock = TextDataLoaders.from_folder(folder / "texts", is_lm=True, valid_pct=0.01, device="cpu")
        return {
            "stock, from a folder": speed(stock.train, 60),
            "stock, ids in memory": speed(stock_lm_dls(corpus).train, 300),
            "ours, IMDb": speed(lm_dls(corpus, device="cpu").train, 1500, times=20),
            "ours, a billion tokens": speed(huge_loader(folder, 10**9), 30000),
        }
