"A language model's scores are those of a plain loop, no tokenizer flatters them, and their flaws are said."

import json
import math
import re
from pathlib import Path

import pytest
import torch
from harness import cli, weather
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_made import make_chat_model

from ulmfit_dist.all import (
    bundle_from,
    docstrings,
    evaluate_bundle,
    lm_dls,
    lm_learner,
    load_bundle,
    predict_texts,
    prepare_corpus,
)
from ulmfit_dist.hf.hub import model_card

TEXTS = list(docstrings().text)


def plain_nats(folder, text, window):
    "The negative log-probability of `text` by transformers alone, in windows that do not overlap."
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    ids = torch.tensor([first, *tokenizer(text, add_special_tokens=False).input_ids])
    parts = [ids[start : start + window + 1] for start in range(0, len(ids) - 1, window)]
    with torch.no_grad():
        losses = [
            torch.nn.functional.cross_entropy(model(part[None, :-1]).logits[0], part[1:], reduction="sum")
            for part in parts
        ]
    return float(sum(losses))


@pytest.mark.parametrize("family, seq_len", [("gpt2", None), ("gpt2", 17), ("llama", None)])
def test_a_transformers_scores_are_those_of_a_plain_loop(tiny_gpt2, family, seq_len):
    name = f"hf:{tiny_gpt2}" if family == "gpt2" else make_chat_model("llama", TEXTS)
    texts = [*TEXTS[:3], " ".join(TEXTS[3:12]), "Är det 雨?"]
    nats = [plain_nats(name[3:], text, seq_len or (128 if family == "gpt2" else 48)) for text in texts]
    found = evaluate_bundle(name, texts, seq_len=seq_len)
    assert list(found)[:2] == ["bits_per_byte", "word_perplexity"] and found["unknown_share"] == 0
    assert found["bits_per_byte"] == pytest.approx(sum(nats) / math.log(2) / len("".join(texts).encode()), rel=1e-5)
    assert found["word_perplexity"] == pytest.approx(math.exp(sum(nats) / len(" ".join(texts).split())), rel=1e-3)
    low, high = found["intervals"]["bits_per_byte"]
    assert low < found["bits_per_byte"] < high
    rows = list(predict_texts(name, [None, *texts], bs=2, seq_len=seq_len))
    assert [row["log_probability"] for row in rows] == [None, *(pytest.approx(-one, rel=1e-4) for one in nats)]


@pytest.mark.parametrize("backwards", [False, True])
def test_an_lstms_scores_are_those_of_fastais_own_model(corpus, backwards):
    bundle = bundle_from(lm_learner(lm_dls(corpus, backwards=backwards), config=dict(emb_sz=8, n_hid=8)))
    texts = ["Return the value.", "the value of the file " * 70, "the"]
    for text, row in zip(texts, predict_texts(bundle, [text.strip() for text in texts])):
        ids = torch.from_numpy(corpus.tokenizer.encode([text.strip()])[0])
        ids = torch.cat([ids[:1], ids[1:].flip(0)]) if backwards else ids
        logits = bundle.model()(ids[None, :-1])[0][0].detach()
        nats = float(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="sum"))
        assert (row["log_probability"], row["tokens"]) == (pytest.approx(-nats, rel=1e-4), len(ids) - 1)


@pytest.mark.full
def test_hiding_text_never_gives_a_better_score_and_is_said(capsys):
    scores = {}
    for size in 30, 300, 60000:
        prepare_corpus(TEXTS[50:], f"c{size}", valid=TEXTS[:50], max_vocab=size, min_freq=1, workers=0)
        assert "tokens are unknown" in capsys.readouterr().err or size == 60000
        result = json.loads(cli(f"lm c{size} r{size} --steps 30"))
        scores[size] = evaluate_bundle(f"r{size}", TEXTS[:50])
        assert result["bits_per_byte"] == pytest.approx(scores[size]["bits_per_byte"], rel=0.05)
    assert scores[30]["perplexity"] < scores[300]["perplexity"] < scores[60000]["perplexity"]
    for name in "bits_per_byte", "word_perplexity":
        assert scores[30][name] > scores[300][name] > scores[60000][name]
    russian = evaluate_bundle("r300", ["река течёт через старый город", "дождь идёт весь день"])
    assert russian["bits_per_byte"] > 7 > scores[300]["bits_per_byte"] and "unknown" in russian["warnings"][0]
    assert re.search(r"bits_per_byte +[\d.]+ +[\d.]+", cli("inspect r30 r300").splitlines()[1])
    card = model_card(load_bundle("r300"), "me/lm")
    assert 'language: ["en"]' in card and '"type": "bits_per_byte"' in card and "| training tokens |" in card
    prepare_corpus(TEXTS[:50], "more", like="r300", workers=0)
    assert "without --like" in capsys.readouterr().err


def test_evaluate_reads_the_context_of_training_and_gives_the_perplexity_of_validation():
    name = make_chat_model("llama", TEXTS)
    prepare_corpus(TEXTS[:20], "c", valid=[" ".join(TEXTS[20:26])], tok=name, workers=0)
    result = json.loads(cli(f"lm c r --from {name} --seq-len 24 --steps 2"))
    found = evaluate_bundle("r", [" ".join(TEXTS[20:26])])
    assert (found["seq_len"], found["perplexity"]) == (24, pytest.approx(result["perplexity"], rel=1e-4))
    Path("t.txt").write_text("A text.")
    assert "48 positions" in cli("evaluate r t.txt --seq-len 49", 2)


def test_validation_leaves_out_what_training_has(capsys):
    texts = list(dict(weather(120)))
    both = prepare_corpus(texts[:80], "both", valid=[text.upper() for text in texts[:10]] + texts[80:], workers=0)
    assert "10 validation document(s) are also in training" in capsys.readouterr().err
    apart = prepare_corpus(texts[:80], "apart", valid=texts[80:], workers=0)
    first, second = (lm_learner(lm_dls(one, 4), size="tiny").validate()[0] for one in (both, apart))
    assert first == second


def test_an_encoder_is_no_baseline(models):
    weather()
    assert "causal model" in cli(f"evaluate {models['bert']} t.csv", 2)
