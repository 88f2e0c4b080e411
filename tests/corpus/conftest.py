import random

import pytest

from ulmfit_dist.corpus import shards


@pytest.fixture(scope="session")
def texts():
    "Seeded prose with a long tail of words, about 400 kB of it."
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghilmnoprstuåö", k=rng.randint(2, 8))) for _ in range(3000)]
    weights = [1 / (rank + 1) for rank in range(len(words))]
    return [" ".join(rng.choices(words, weights, k=rng.randint(5, 120))).capitalize() + "." for _ in range(1000)]


@pytest.fixture
def small_shards(monkeypatch):
    "Makes `texts` about twenty shards."
    monkeypatch.setattr(shards, "SHARD_BYTES", 21_000)


@pytest.fixture(scope="session")
def stock_tokens():
    "What stock fastai makes of some texts."
    from fastai.text.core import SpacyTokenizer, TokenizeWithRules

    tokenizers = {}

    def tokenize(texts, lang="en"):
        if lang not in tokenizers:
            tokenizers[lang] = TokenizeWithRules(SpacyTokenizer(lang))
        return [list(tokens) for tokens in tokenizers[lang](texts)]

    return tokenize
