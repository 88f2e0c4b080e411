"""The default language model beside the quickest of release 12942c0, `lm --size tiny --fast`, on four corpora.

Both are whole commands, with their imports and validations, timed by the processor. The new one is given a fifth of
the time that the release took. The last row is one epoch of a short text at size `base`.
"""

import random
import shutil
from typing import Any

from common import DATA, command, imdb, once, work_folder

RELEASE = "12942c0"


def corpora() -> dict[str, Any]:
    "The release has no `--tok whitespace`, so WikiText-2 goes through spaCy here."
    from ulmfit_dist.all import prepare_corpus

    folder = work_folder("corpora")
    reviews = [text for text, _ in imdb()["unsup"]]
    random.Random(0).shuffle(reviews)
    train, valid = (DATA / "wikitext-2" / f"{split}.txt.gz" for split in ("train", "valid"))
    return {
        "Swedish, words": prepare_corpus(DATA / "swedish" / "sv_all.txt.gz", folder / "swedish", lang="sv"),
        "IMDb, words": prepare_corpus(reviews[:9900], folder / "imdb", valid=reviews[10_000:10_400]),
        "Korean, subwords": prepare_corpus(DATA / "kowiki", folder / "korean", tok="sentencepiece"),
        "WikiText-2, words": prepare_corpus(train, folder / "wikitext-spacy", valid=valid),
        "base": prepare_corpus(reviews[:700], folder / "short", valid=reviews[10_000:10_050]),
    }


def trained(name: str, corpus: Any, *flags: object, release: str | None = None) -> dict[str, float]:
    run = work_folder("lm_release") / f"{corpus.path.name}-{name}"

    def train() -> dict[str, float]:
        shutil.rmtree(run, ignore_errors=True)
        result = command("lm", corpus.path, run, *flags, release=release)
        return {key: result[key] for key in ("processor", "step", "perplexity")}

    return once(run.with_suffix(".json"), train)


def of_the_release(name: str, corpus: Any) -> dict[str, float]:
    flags = ["--size", "base", "--epochs", 1] if name == "base" else ["--size", "tiny"]
    return trained("release", corpus, "--fast", *flags, release=RELEASE)


def run() -> dict[str, Any]:
    found = {}
    for name, corpus in corpora().items():
        old = of_the_release(name, corpus)
        flags = "--size", "base" if name == "base" else "tiny", "--time", f"{old['processor'] / 5:.0f}s"
        found[name] = {"tokens": corpus.train.n_tokens, "release": old, "now": trained("now", corpus, *flags)}
    return found
