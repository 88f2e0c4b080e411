"The fast path against stock fastai."

import random
import string
from itertools import islice, product

import numpy as np
import pytest
from fastai.text.core import SpacyTokenizer, defaults, maps

from ulmfit_dist.corpus.prepare import prepare_corpus
from ulmfit_dist.corpus.tokenizers import words
from ulmfit_dist.corpus.tokenizers.kinds import from_fastai
from ulmfit_dist.corpus.tokenizers.rules import LONGEST_WORD, apply_rules
from ulmfit_dist.readers.sources import read_documents

SPACES = [
    *" " * 14,
    *[""] * 6,
    "  ",
    "\n",
    "\n\n",
    " \n",
    "\n ",
    " \n ",
    "\t",
    "\r\n",
    *"\xa0\x85\x1c\u2003\u2028\u3000",
]
HTML = [
    "<br />",
    "&amp;",
    "amp;",
    "#39;",
    "&lt;",
    "&#10;",
    "nbsp;",
    "&nbsp;",
    "\\n",
    '\\"',
    "<unk>",
    " @-@ ",
    " @.@ ",
    "...",
]
WORDS = """the The THE I A no No NO film Film FILM McDonald iPhone USA's well-made 10 3 111 5km 2a.m. $5 km US$
1,000.50 50% café ÉCOLE Ärger ΟΔΟΣ İstanbul \u212amh straße привет МИР 中文 한국어 😀 qzq Qzq aQZQ %s
xxbos xxpad xxmaj xxup xxfake _ ▁ \x00
www.example.com http://example.org/a?b=c me@example.org aaa !!! ??! -- --- … ’ “ ” ° ²""".split()


def odd_texts(lang, count, seed):
    "Texts made of what trips a tokenizer that works a word at a time, spaCy's special cases among it."
    rng = random.Random(seed)
    special = sorted(SpacyTokenizer(lang).pipe.__self__.tokenizer.rules)
    tricky = [case for case in special if not case.replace("'", "").replace("’", "").isalpha()]
    pools = [WORDS, WORDS, HTML, string.punctuation, ":;()-.'8=", special, tricky]

    def atom():
        text = rng.choice(rng.choice(pools))
        roll = rng.random()
        if roll < 0.08:
            return "".join(text + rng.choice(SPACES) for _ in range(rng.randint(2, 5)))
        if roll < 0.16:
            return text[: (cut := rng.randint(0, len(text)))] + " " + text[cut:]
        return text * rng.choice([2, 3, 4, 111]) if roll < 0.19 and len(text) == 1 else text

    return [
        rng.choice(SPACES) + "".join(atom() + rng.choice(SPACES) for _ in range(rng.randint(0, 14)))
        for _ in range(count)
    ]


def our_tokens(texts, lang="en"):
    ids, lengths, types = from_fastai([], lang).cut(texts)
    return [[types[n] for n in document] for document in np.split(ids, np.cumsum(lengths)[:-1])]


def assert_same(texts, lang, stock_tokens):
    for text, ours, stock in zip(texts, our_tokens(texts, lang), stock_tokens(texts, lang), strict=True):
        assert ours == stock, repr(text)


@pytest.mark.full
@pytest.mark.parametrize("lang, count", [("en", 8000), ("sv", 1500), ("de", 1500), ("ru", 1500), ("es", 1000)])
def test_odd_text_gives_fastais_tokens(lang, count, stock_tokens):
    assert_same(odd_texts(lang, count, seed=0), lang, stock_tokens)


@pytest.mark.slow
@pytest.mark.parametrize("lang", ["en", "sv", "de", "ru", "fr", "it", "nl", "pt", "fi", "tr", "xx"])
def test_much_odd_text_gives_fastais_tokens(lang, stock_tokens):
    assert_same(odd_texts(lang, 100_000 if lang == "en" else 10_000, seed=1), lang, stock_tokens)


def test_the_rules_give_fastais_string():
    texts = odd_texts("en", 5000, seed=2)
    assert apply_rules(texts) == list(maps(*defaults.text_proc_rules, texts))


def test_english_treats_all_letters_alike(stock_tokens):
    "The premise of shapes, which a new spaCy could break."
    frames = ["{0}{1}", "{1}{0}", "{0}{1}{0}", "2{0}{1}", "{0}{1}2", "{0}{1}s", "{0}.{1}"]
    runs = [run for letter in string.ascii_lowercase for run in (f"{letter}oj", f"jo{letter}")]
    texts = [frame.format(run, mark) for frame, run, mark in product(frames, runs, string.punctuation + "’…°")]
    assert_same([" ".join(texts[start : start + 35]) for start in range(0, len(texts), 35)], "en", stock_tokens)


def test_the_memory_of_words_is_bounded(monkeypatch, texts, stock_tokens):
    monkeypatch.setattr(words, "CACHE_BYTES", 100_000)
    for batch in range(4):
        assert_same([f"{text} w{batch}" for text in texts[batch * 30 :][:30]], "en", stock_tokens)
    known = from_fastai([]).engine().memory.known
    assert "w3 " in known and "w2 " not in known


@pytest.mark.full
@pytest.mark.parametrize("unit", ["!?", ":;", "AB", "(\"'", "今天天气很好。", "a b "])
def test_long_runs_lose_nothing(unit):
    text = unit * (60_000 // len(unit)) + "z"
    (tokens,) = our_tokens([text])
    assert max(map(len, tokens)) <= LONGEST_WORD
    assert "".join(token for token in tokens if not token.startswith("xx")) == text.lower().replace(" ", "")


def test_runs_up_to_the_limit_are_exact(stock_tokens):
    assert_same(["!?" * 150, "(" + "ab" * (LONGEST_WORD // 2 - 1) + ")", "x" + ".," * 100 + "5km"], "en", stock_tokens)


def test_a_document_may_pass_spacys_own_limit(tmp_path):
    for rules in None, [str.lower]:
        corpus = prepare_corpus(
            ["incomprehensibly " * 2 + "unintelligible gobbledygook " * 40_000], tmp_path, rules=rules, valid_pct=0
        )
        assert corpus.train.n_tokens == 80_002 + (rules is None)


@pytest.mark.parametrize(
    "lang, text, tokens",
    [
        ("zh", "今天，OK", "今 天 ， ok"),
        ("ja", "猫がいる。", "猫 が い る 。"),
        ("ko", "오늘 날씨가 좋다.", "오늘 날씨가 좋다 ."),
    ],
)
def test_languages_that_stock_fastai_cannot_cut(lang, text, tokens):
    assert our_tokens([text], lang) == [["xxbos", *tokens.split()]]


@pytest.mark.full
@pytest.mark.realdata
@pytest.mark.parametrize(
    "name, lang",
    [
        ("languages/de.txt", "de"),
        ("languages/ru.txt", "ru"),
        ("swedish/argumentation-sentences_dev.jsonl", "sv"),
        ("banking77/test.csv", "en"),
        ("wikitext-2/valid.txt.gz", "en"),
        ("enwiki.jsonl.gz", "en"),
    ],
)
def test_real_text_gives_fastais_ids(data, name, lang, tmp_path, stock_tokens):
    "benchmarks/prepare_parity.py does this for every set in full."
    texts = [document.text for document in islice(read_documents(data / name), 10 if "wiki" in name else 1000)]
    corpus = prepare_corpus(texts, tmp_path, lang=lang, valid_pct=0, min_freq=1)
    assert [[corpus.vocab[n] for n in ids] for ids in corpus.train] == stock_tokens(texts, lang)
