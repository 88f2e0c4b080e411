"""Scoring and writing with a language model: beside plain transformers on distilgpt2, and stock fastai on an LSTM.

The LSTM is of size `small` on WikiText-2's words, and untrained, since its weights do not change its speed.
Our times include loading the model and tokenizing. The peers' models are already loaded, and fastai has its ids.
The plain loop reads the same windows as `evaluate`, so their bits per byte should agree.
"""

import gzip
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import DATA, clock, isolated, serve, silent, work_folder

MODEL = "distilbert/distilgpt2"
PROMPT = "The history of the town begins"
LENGTHS = {"short": 20, "long": 300}


def articles() -> list[str]:
    "WikiText-2's validation text."
    text = gzip.decompress((DATA / "wikitext-2" / "valid.txt.gz").read_bytes()).decode()
    return [article.strip() for article in re.split(r"\n(?= = [^=].* = \n)", text) if article.strip()]


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    began = clock()
    result = job()
    return clock() - began, result


def inputs() -> dict[str, list[str]]:
    texts = articles()
    sentences = [sentence for text in texts for sentence in text.split(" . ") if 40 < len(sentence) < 200]
    return {"short": [sentence.strip() for sentence in sentences[:200]], "long": texts[:3]}


@torch.inference_mode()
def plain_bits_per_byte(model: Any, tokenizer: Any, texts: list[str]) -> float:
    "Each text follows the end token, in windows that do not overlap, with windows of similar length in a batch."
    size = model.config.n_positions
    sequences = [[tokenizer.eos_token_id, *ids] for ids in tokenizer(texts, verbose=False).input_ids]
    windows = sorted((ids[at : at + size + 1] for ids in sequences for at in range(0, len(ids) - 1, size)), key=len)
    n_rows, nats = max(1, 1024 // len(windows[-1])), 0.0
    for start in range(0, len(windows), n_rows):
        rows = [torch.tensor(window) for window in windows[start : start + n_rows]]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
        logits = model(ids[:, :-1].clamp(min=0), use_cache=False).logits
        nats += float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum"))
    return nats / math.log(2) / sum(len(text.encode()) for text in texts)


def transformer() -> dict[str, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from ulmfit_dist.all import evaluate_bundle, generate

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL).eval()
    generate(f"hf:{MODEL}", PROMPT, 1), evaluate_bundle(f"hf:{MODEL}", [PROMPT])  # Imports are not timed
    found = {}
    for name, texts in inputs().items():
        peer, theirs = timed(partial(plain_bits_per_byte, model, tokenizer, texts))
        ours, scores = timed(partial(evaluate_bundle, f"hf:{MODEL}", texts))
        found[f"evaluate {name}"] = dict(peer=peer, ours=ours, bits_per_byte=[theirs, scores["bits_per_byte"]])
    ids = tokenizer(PROMPT, return_tensors="pt")
    for name, n in LENGTHS.items():
        settings = dict(max_new_tokens=n, min_new_tokens=n, do_sample=True, top_k=0, pad_token_id=0)
        peer, _ = timed(partial(model.generate, **ids, **settings))
        ours, _ = timed(partial(generate, f"hf:{MODEL}", PROMPT, n, no_stop=True))
        found[f"generate {name}"] = dict(peer=peer, ours=ours)
    return found


def stock_lstm(config: dict[str, int]) -> dict[str, float]:
    from fastai.text.all import AWD_LSTM, Perplexity, TextDataLoaders, awd_lstm_lm_config, language_model_learner, pd

    found, everything = {}, articles()
    for name, texts in inputs().items():
        table = pd.DataFrame({"text": everything + texts, "valid": [False] * len(everything) + [True] * len(texts)})
        dls = TextDataLoaders.from_df(table, text_col="text", valid_col="valid", is_lm=True, num_workers=0)
        settings = dict(config=awd_lstm_lm_config | config, pretrained=False, metrics=Perplexity())
        learn = silent(language_model_learner(dls, AWD_LSTM, **settings))
        found[f"evaluate {name}"] = timed(learn.validate)[0]
    for name, n in LENGTHS.items():
        found[f"generate {name}"] = timed(partial(learn.predict, PROMPT, n, no_bar=True))[0]
    return found


def lstm() -> dict[str, Any]:
    from ulmfit_dist.all import bundle_from, evaluate_bundle, generate, lm_dls, lm_learner, prepare_corpus
    from ulmfit_dist.models.lstm_defaults import SIZES

    folder = work_folder("lm_use")
    corpus = prepare_corpus(articles(), folder / "corpus", workers=1)
    bundle = folder / "bundle"
    bundle_from(lm_learner(lm_dls(corpus), size="small")).save(bundle)
    generate(bundle, PROMPT, 1), evaluate_bundle(bundle, [PROMPT])
    jobs = {f"evaluate {name}": partial(evaluate_bundle, bundle, texts) for name, texts in inputs().items()}
    jobs |= {f"generate {name}": partial(generate, bundle, PROMPT, n, no_stop=True) for name, n in LENGTHS.items()}
    peer = isolated(__file__, SIZES["small"])  # In a process that has not imported our patches to fastai
    return {name: dict(peer=peer[name], ours=timed(job)[0]) for name, job in jobs.items()}


def run() -> dict[str, Any]:
    return {"distilgpt2": transformer(), "LSTM": lstm()}


if __name__ == "__main__":
    serve(stock_lstm)
