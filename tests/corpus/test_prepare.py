import json
import pickle
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from fastai.text.core import BaseTokenizer, SentencePieceTokenizer, SpacyTokenizer, TokenizeWithRules, defaults
from fastai.text.data import Numericalize, make_vocab

from ulmfit_dist.base.errors import DamagedError, UlmfitError
from ulmfit_dist.corpus import stats
from ulmfit_dist.corpus.prepare import prepare_corpus
from ulmfit_dist.corpus.store import Corpus
from ulmfit_dist.corpus.tokenizers import vocab
from ulmfit_dist.corpus.tokenizers.kinds import from_fastai, load_tokenizer
from ulmfit_dist.corpus.tokenizers.vocab import sample_passages
from ulmfit_dist.hf.tokenizers import to_transformers
from ulmfit_dist.report.corpus_stats import corpus_stats


def lists(documents):
    return [document.tolist() for document in documents]


def stock_ids(tok, vocab, texts, rules=None):
    numericalize = Numericalize(vocab)
    return [numericalize(tokens).tolist() for tokens in TokenizeWithRules(tok, rules)(texts)]


def test_vocabulary_ids_and_counts_are_fastais(texts, tmp_path, small_shards, stock_tokens):
    corpus = prepare_corpus(texts[:900], tmp_path, valid=texts[900:], max_vocab=1000, workers=1)
    counts = Counter(sorted(token for tokens in stock_tokens(texts[:900]) for token in tokens))
    assert corpus.vocab == make_vocab(counts, max_vocab=1000)
    assert lists([*corpus.train, *corpus.valid]) == stock_ids(SpacyTokenizer(), corpus.vocab, texts)
    assert corpus.counts[1:].tolist() == [counts[token] for token in corpus.vocab[1:]]
    positions = np.random.default_rng(0).integers(corpus.train.n_tokens, size=(7, 9))
    assert (corpus.train.take(positions) == np.concatenate(corpus.train[:])[positions]).all()


@pytest.mark.full
def test_counts_are_exact_when_they_spill_twice_over(tmp_path):
    parts = [Counter(f"w{n}" for n in np.random.default_rng(seed).zipf(1.1, 2000)) for seed in range(10)]
    tables = (vocab.count_table(list(p), vocab.hash_tokens(list(p)), list(p.values())) for p in parts)
    totals = list(vocab.totals(tables, tmp_path, max_rows=150))
    assert len(totals) > 64 and max(map(len, totals)) <= 150
    assert sorted((r["token"], r["count"]) for t in totals for r in t.to_pylist()) == sorted(
        sum(parts, Counter()).items()
    )


def test_a_vocabulary_beyond_16_bits(tmp_path):
    texts = [" ".join(f"{n:x}g{row:x}" for n in range(250)) for row in range(270)]
    corpus = prepare_corpus(texts, tmp_path, tok=BaseTokenizer(), rules=[], min_freq=1, max_vocab=10**6, valid_pct=0)
    assert corpus.train.ids.max() > 1 << 16
    assert [" ".join(corpus.vocab[n] for n in ids) for ids in corpus.train] == texts


def test_a_document_keeps_its_side(texts, tmp_path):
    whole = prepare_corpus(texts + texts[:300], tmp_path / "whole", valid_pct=0.2)
    part = prepare_corpus([f" {text}\n" for text in texts[::-3]], tmp_path / "part", valid_pct=0.2)
    other = prepare_corpus(texts, tmp_path / "other", valid_pct=0.2, seed=1)
    assert not set(whole.train.hashes) & set(whole.valid.hashes)
    assert set(part.valid.hashes) < set(whole.valid.hashes) and set(part.train.hashes) < set(whole.train.hashes)
    assert 160 < len(other.valid) < 240 and len(set(other.valid.hashes) & set(whole.valid.hashes)) < 70


def test_few_documents_still_split(tmp_path, capsys):
    for share in 0.001, 0.999:
        corpus = prepare_corpus(["One book", "Another book"], tmp_path, valid_pct=share)
        assert (len(corpus.train), len(corpus.valid)) == (1, 1)
    corpus = prepare_corpus(["One book"], tmp_path)
    assert (len(corpus.train), len(corpus.valid)) == (
        1,
        0,
    ) and "nothing is left for validation" in capsys.readouterr().err


def test_missing_text_is_skipped_and_labels_stay_aligned(tmp_path, capsys):
    frame = pd.DataFrame({"text": ["a", None, "NA", " ", "half \ud83d"], "label": [2, 9, 10, 9, None]}, dtype=object)
    corpus = prepare_corpus(frame, tmp_path, valid_pct=0, min_freq=1)
    assert [corpus.tokenizer.decode(ids) for ids in corpus.train] == ["a", "NA", "half \ufffd"]
    assert (corpus.train.labels, corpus.classes) == (["2", "10", None], ["10", "2"])
    assert "Skipped 2 of 5" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options, kind, classes, labels, targets",
    [
        ({"label_col": "stars"}, "single", ["1", "5"], ["5", "1"], [1, 0]),
        ({"label_col": "stars", "label_kind": "regression"}, "regression", ["stars"], [5.0, 1.0], [[5], [1]]),
        ({"label_col": "score"}, "regression", ["score"], [0.5, 2.0], [[0.5], [2]]),
        ({"label_col": ["stars", "score"]}, "regression", ["stars", "score"], [[5, 0.5], [1, 2]], [[5, 0.5], [1, 2]]),
        (
            {"label_col": "tags", "label_delim": ";", "no_class": ""},
            "multi",
            ["a", "b"],
            [["a", "b"], []],
            [[1, 1], [0, 0]],
        ),
        ({"label_col": ["rude", "long"]}, "multi", ["long", "rude"], [["rude"], []], [[0, 1], [0, 0]]),
    ],
)
def test_kinds_of_label(options, kind, classes, labels, targets, tmp_path):
    table = {
        "text": ["x", "y"],
        "stars": [5, 1],
        "score": [0.5, 2],
        "tags": ["a; b", ""],
        "rude": [True, False],
        "long": [0, 0],
    }
    corpus = prepare_corpus(table, tmp_path, valid_pct=0, **options)
    assert (corpus.label_kind, corpus.classes, corpus.train.labels) == (kind, classes, labels)
    assert corpus.train.targets.tolist() == targets
    assert prepare_corpus(table, tmp_path, valid_pct=0, label_col=False).train.labels is None


@pytest.mark.parametrize(
    "options, message",
    [
        ({"valid_pct": 10}, "such as 0.1"),
        ({"valid_pct": 0.1, "valid": ["a"]}, "Pass one of them"),
        ({"valid": [""]}, "The validation source is empty"),
        ({"valid": "missing.csv"}, "no file or folder missing.csv"),
        ({"max_vocab": 5}, "special tokens"),
        ({"min_freq": 0}, "at least 1"),
        ({"workers": -1}, "at least 1"),
        ({"lang": "klingon"}, "--tok sentencepiece"),
        ({"tok": 3}, "tok cannot be 3"),
        ({"like": "missing"}, "does not exist"),
        ({"like": from_fastai(["xxunk"]), "tok": "bpe"}, "Drop --tok"),
        ({"rules": str.lower}, "a list of functions"),
        ({"label_kind": "regression"}, "has the label 'pos'"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(UlmfitError, match=message):
        prepare_corpus([("Good", "pos"), ("Bad", "neg")], tmp_path, **options)


def test_damage_is_noticed_and_repaired(texts, tmp_path):
    fingerprint = prepare_corpus(texts, tmp_path).fingerprint
    for path in tmp_path / "train.ids.npy", *tmp_path.glob(".prepare/shards/*"):
        path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(DamagedError, match="train.ids.npy"):
        Corpus(tmp_path)
    with pytest.raises(DamagedError, match="Run the same command again"):
        prepare_corpus(texts, tmp_path)
    assert prepare_corpus(texts, tmp_path).fingerprint == fingerprint


def test_reuse_needs_no_heavy_library(texts, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(texts), "utf-8")
    corpus = prepare_corpus(tmp_path / "a.txt", tmp_path / "corpus")
    script = (
        "import sys; from ulmfit_dist.corpus.prepare import prepare_corpus;"
        "print(prepare_corpus(*sys.argv[1:]).fingerprint, *{'torch', 'spacy', 'fastai'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tmp_path / "a.txt", tmp_path / "corpus"]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout.split() == [corpus.fingerprint]


def drop_vowels(text):
    return text.replace("a", "").replace("e", "")


@pytest.mark.full
def test_custom_rules_and_tokenizers_go_through_fastai(texts, tmp_path, small_shards, monkeypatch):
    texts, special = texts[:200], SpacyTokenizer(special_toks=["a.b"])
    cases = [(SpacyTokenizer(), [drop_vowels]), (BaseTokenizer("a"), None), (BaseTokenizer("e"), None), (special, None)]
    cases += [(SpacyTokenizer(), [lambda text, n=n: text[n:], *defaults.text_proc_rules]) for n in (1, 2)]
    for tok, rules in cases:
        corpus = prepare_corpus([*texts, "A.b."], tmp_path, tok=tok, rules=rules, valid_pct=0, min_freq=1, workers=2)
        assert lists(corpus.train) == stock_ids(tok, corpus.vocab, [*texts, "A.b."], rules)
    plain = prepare_corpus(texts, tmp_path, tok=SpacyTokenizer("sv"), rules=defaults.text_proc_rules)
    assert plain.tokenizer.spec == {"kind": "spacy", "lang": "sv"}

    pickled = pickle.dumps(prepare_corpus(texts, tmp_path, rules=[drop_vowels]).tokenizer)
    monkeypatch.setattr("ulmfit_dist.corpus.tokenizers.rules._SEEN", {})
    with pytest.raises(UlmfitError, match="your own drop_vowels"):
        assert load_tokenizer(tmp_path).rules
    assert pickle.loads(pickled).rules == [drop_vowels]


@pytest.mark.full
@pytest.mark.parametrize("tok", ["spacy", "sentencepiece", "bpe"])
def test_a_tokenizer_outlives_its_corpus(tok, texts, tmp_path, small_shards):
    folder = tmp_path / "a folder with spaces"
    corpus = prepare_corpus(iter(texts[:300]), folder, tok=tok, valid_pct=0, min_freq=1, workers=2)
    ids, pickled = lists(corpus.train), pickle.dumps(corpus.tokenizer)
    corpus.tokenizer.save(tmp_path / "run/bundle")
    shutil.rmtree(folder)
    for tokenizer in pickle.loads(pickled), load_tokenizer(tmp_path / "run"):
        assert lists(tokenizer.encode(texts[:300])) == ids and tokenizer.decode(ids[0]) == texts[0]
    other = prepare_corpus(texts[250:], tmp_path / "other", like=tmp_path / "run", valid_pct=0, workers=1)
    assert (other.vocab, other.tokenizer.spec, lists(other.train[:50])) == (
        corpus.vocab,
        corpus.tokenizer.spec,
        ids[250:],
    )
    cut_alike = prepare_corpus(texts[250:], tmp_path / "other", tok=corpus.tokenizer, workers=1)
    assert (cut_alike.vocab == corpus.vocab) == (tok != "spacy")


@pytest.mark.full
def test_sentencepiece_agrees_with_stock_fastai_both_ways(texts, tmp_path):
    texts = [*texts[:300], "WOW!!!! No no no <unk>"]
    ours = prepare_corpus(texts, tmp_path / "ours", tok="sentencepiece").tokenizer
    assert ours.vocab[:9] == defaults.text_spec_tok and len(ours.vocab) % 8 == 0
    assert lists(ours.encode([*texts, "中"])) == stock_ids(ours.to_fastai(), ours.fastai_vocab, [*texts, "中"])

    stock = SentencePieceTokenizer(cache_dir=tmp_path / "spm")
    model = stock.setup([text.replace("å", "a").replace("ö", "o") for text in texts], defaults.text_proc_rules)[
        "sp_model"
    ]
    stock_vocab = make_vocab(Counter(token for tokens in TokenizeWithRules(stock)(texts) for token in tokens))
    assert "å" in stock_vocab
    assert lists(from_fastai(stock_vocab, sp_model=model).encode(texts)) == stock_ids(stock, stock_vocab, texts)
    corpus = prepare_corpus(texts, tmp_path / "theirs", tok=stock, valid_pct=0)
    assert lists(corpus.train) == stock_ids(stock, corpus.vocab, texts)


@pytest.mark.parametrize("max_vocab", [60000, 3000])
def test_sentencepiece_learns_from_one_long_unspaced_document(max_vocab, tmp_path):
    text = "".join(chr(0x4E00 + n % 3000) for n in np.random.default_rng(0).zipf(1.3, 40_000))
    corpus = prepare_corpus([text], tmp_path, tok="sentencepiece", lang="zh", max_vocab=max_vocab, valid_pct=0)
    assert len(corpus.vocab) <= max_vocab and corpus.counts[0] < 0.02 * corpus.train.n_tokens


def test_the_sample_covers_the_whole_corpus():
    sample = sample_passages(["".join(f"{n:06} " for n in range(100_000))], seed=0, characters=100_000)
    tenths = Counter(int(passage.split()[0]) // 10_000 for passage in sample)
    assert 99_000 <= sum(map(len, sample)) <= 100_000 and len(tenths) == 10


def check_hugging_face(theirs, tok, texts, folder):
    corpus = prepare_corpus(texts, folder, tok=tok, valid_pct=0, workers=2)
    expected = [[*ids, theirs.eos_token_id] for ids in theirs(texts, add_special_tokens=False)["input_ids"]]
    assert lists(corpus.train) == expected and len(corpus.vocab) == len(theirs)
    assert to_transformers(corpus.tokenizer)(texts[0])["input_ids"] == expected[0][:-1]


def test_hugging_face_tokenizers_keep_their_ids(texts, tmp_path, small_shards):
    transformers = pytest.importorskip("transformers")
    texts = [" WOW!!!!  <br /> 안녕\n", *texts[:200]]
    to_transformers(prepare_corpus(texts, tmp_path / "bpe", tok="bpe", max_vocab=500).tokenizer).save_pretrained(
        tmp_path / "hf"
    )
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    theirs(texts[:2], truncation=True, max_length=4)  # Leaves truncation switched on inside the object
    for tok in theirs, f"hf:{tmp_path / 'hf'}":
        check_hugging_face(theirs, tok, texts, tmp_path / "corpus")
    with pytest.raises(UlmfitError, match="Could not load config.json of .*missing.*Check --tok"):
        prepare_corpus(texts, tmp_path / "corpus", tok=f"hf:{tmp_path / 'bpe/missing'}")


def test_hugging_face_is_optional(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UlmfitError, match="pip install transformers"):
        prepare_corpus(["a"], tmp_path, tok="hf:gpt2")


@pytest.mark.full
@pytest.mark.hub
def test_a_tokenizer_from_the_hub(texts, tmp_path):
    try:
        theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    check_hugging_face(theirs, "hf:distilbert/distilgpt2", texts[:50], tmp_path)


def test_statistics_match_plain_python(texts, tmp_path, monkeypatch):
    monkeypatch.setattr(stats, "_PIECE", 100)
    monkeypatch.setattr("ulmfit_dist.report.corpus_stats.PART", 100)
    corpus = prepare_corpus(texts[:500] + texts[:40], tmp_path, valid=texts[480:560], max_vocab=300)
    found = json.loads(json.dumps(corpus_stats(corpus)))
    train, valid = corpus.train.ids.tolist(), corpus.valid.ids.tolist()
    counts, seen = Counter(train), set(zip(*(train[n:] for n in range(13))))
    odds = [(counts[n] + 1) / (len(train) + len(corpus.vocab)) for n in valid]
    assert found["unigram_perplexity"] == pytest.approx(np.exp(-np.log(odds).mean()))
    assert found["overlap"] == pytest.approx(np.mean([run in seen for run in zip(*(valid[n:] for n in range(13)))]))
    assert (found["unk_share"], found["duplicates"], found["valid_in_train"]) == (valid.count(0) / len(valid), 40, 20)
    assert sum(found["train"]["histogram"].values()) == 540 and len(found["warnings"]) == 4
    assert corpus_stats(prepare_corpus(texts, tmp_path, min_freq=1))["warnings"] == []
