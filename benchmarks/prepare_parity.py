"""Whether every document of the real corpora gets the ids that stock fastai gives it.

Every word is kept in the vocabulary, so that no difference can hide behind xxunk.
"""

import multiprocessing
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

from common import DATA
from fastai.text.core import SpacyTokenizer, TokenizeWithRules

from ulmfit_dist.corpus.prepare import prepare_corpus
from ulmfit_dist.corpus.store import Corpus
from ulmfit_dist.readers.sources import read_documents

SETS = {
    **dict.fromkeys(["banking77", "trec", "wikitext-2", "enwiki", "enwiki.jsonl.gz"], "en"),
    "swedish": "sv",
    "languages/de.txt": "de",
    "languages/ru.txt": "ru",
    "imdb/aclImdb.tar.gz": "en",
}


@cache
def stock(path: Path, lang: str) -> tuple[Any, Corpus, dict[str, int]]:
    "fastai's tokenizer, the corpus at `path`, and the id of each of its tokens."
    corpus = Corpus(path)
    return TokenizeWithRules(SpacyTokenizer(lang)), corpus, {token: n for n, token in enumerate(corpus.vocab)}


def differing(path: Path, lang: str, batch: tuple[int, list[str]]) -> int:
    "How many documents in `batch`, which holds the first one's index and the texts, have other ids than fastai's."
    (tokenize, corpus, index), (first, texts) = stock(path, lang), batch
    ids = ([index.get(token) for token in tokens] for tokens in tokenize(texts))
    return sum(expected != corpus.train[n].tolist() for n, expected in enumerate(ids, first))


def run(workers: int = 2) -> dict:
    figures = {}
    for name, lang in SETS.items():
        texts = [
            document.text for document in read_documents(DATA / name, encoding="latin-1" if name == "trec" else None)
        ]
        with tempfile.TemporaryDirectory() as folder:
            corpus = prepare_corpus(texts, folder, lang=lang, valid_pct=0, min_freq=1, max_vocab=10**8, workers=workers)
            batches = [(first, texts[first : first + 200]) for first in range(0, len(texts), 200)]
            with multiprocessing.get_context("fork").Pool(workers) as pool:
                wrong = sum(pool.imap_unordered(partial(differing, Path(folder), lang), batches))
            figures[name] = {"documents": len(corpus.train), "tokens": corpus.train.n_tokens, "differing": wrong}
    return figures
