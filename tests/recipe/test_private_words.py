"What a vocabulary of `fit`'s leaves out, and what a student learns that its teacher cannot see."

import random
from pathlib import Path

import numpy as np
import pytest
from harness import weather

from ulmfit_dist.all import UlmfitError, fit_ulmfit, load_bundle, predict_texts
from ulmfit_dist.fewshot.cues import corrected
from ulmfit_dist.fewshot.linear import LabelledTexts
from ulmfit_dist.hf.tokenizers import pretrained_tokenizer

QUICK = dict(epochs=1, valid_pct=0, workers=0)
SECRETS = "jane.quux@clinic.example https://quux.example/quux 4916 3857 2046 1938 or 10.77.88.99"


def with_secrets():
    rows = weather(24)
    rows[:8] = [(f"{text} {SECRETS} harbour", label) for text, label in rows[:8]]
    respelled = [" zorblat day " * 9, "ZORBLAT day " * 9, "zorblat  day " * 9, "Zorblat day " * 9]
    return [*rows, *((text, "up") for text in respelled), ("mild fnordik", "up"), ("damp fnordik policy", "down")]


def secrets_in(bundle):
    files = b"".join(file.read_bytes() for file in Path(bundle, "tokenizer").iterdir())
    tokens = " ".join(load_bundle(bundle).vocab)
    found = [part for part in ("quux", "clinic", "orbla", "nordi") if part.encode() in files]
    return found + [part for part in ("4916", "3857", "77") if part in tokens]


@pytest.mark.parametrize("tok", ["spacy", "sentencepiece", "bpe"])
def test_a_word_needs_several_documents_and_an_address_never_enters(tok):
    fit_ulmfit(with_secrets(), "run", teacher="none", lm_epochs=0, tok=tok, min_freq=1, **QUICK)
    assert not secrets_in("run/bundle") and any("clear" in token for token in load_bundle("run").vocab)


def test_general_text_is_screened_too():
    texts = [text for text, _ in with_secrets()] * 9
    fit_ulmfit(weather(24), "run", pretrain=texts, pretrain_epochs=1, lm_epochs=0, size="tiny", bs=4, **QUICK)
    assert not secrets_in("run/pretrain/bundle") and "harbour" in load_bundle("run/pretrain").vocab
    with pytest.raises(UlmfitError, match="Cut the text into more"):
        fit_ulmfit(weather(24), "note", pretrain=[" ".join(texts[:9])], **QUICK)
    # A long text is read in parts, which count as documents, and an address stays out however many have it
    fit_ulmfit(weather(24), "book", pretrain=[" ".join(texts)], pretrain_epochs=1, lm_epochs=0, size="tiny", **QUICK)
    assert not {"clinic", "4916"} & set(secrets_in("book/pretrain/bundle"))


@pytest.mark.full
def test_a_student_has_its_teachers_words_and_learns_signs_that_it_lacks(models):
    rng = random.Random(0)
    rows = [(f"{text} {face}", face) for text, _ in with_secrets() for face in [rng.choice("😀😡")]]
    rows[24:28] = [(f"{text[:-1]}😀", "😀") for text, _ in rows[24:28]]
    fit_ulmfit(rows, "run", teacher=models["sentence"], **QUICK | dict(epochs=4))
    assert not secrets_in("run/bundle") and {"harbour", "policy"} <= set(load_bundle("run").vocab)
    texts = [f"{text} {face}" for text, _ in weather(4, seed=1) for face in "😀😡"]
    assert [found["label"] for found in predict_texts("run", texts)] == [*"😀😡"] * 4


@pytest.mark.parametrize("kind", ["single", "multi", "regression"])
@pytest.mark.parametrize("marks", [("", "🥰"), ("ሰላም", "ችግር"), ("day", "DAY"), ("", "")], ids=ascii)
def test_cues_correct_a_teacher_only_where_they_show_the_label(models, kind, marks):
    truth = np.arange(60) % 2
    texts = [f"{text} {marks[n]}" for (text, _), n in zip(sorted(weather(60), key=lambda row: len(row[0])), truth)]
    targets = truth if kind == "single" else np.eye(2)[truth]
    known = LabelledTexts(texts, targets, np.arange(60))
    vectors = np.random.default_rng(0).normal(size=(60, 8))
    unsure, teacher = np.full((2, 2), 0.5), pretrained_tokenizer(models["sentence"][3:])
    found = corrected(unsure, [f"mild {mark}" for mark in marks], known, vectors, kind, teacher)
    assert np.abs(found - np.eye(2)).max() < 0.15 if any(marks) else found is unsure
