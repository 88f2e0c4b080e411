"`TextEncoder`, and training a model of one's own on it."

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from harness import MICRO, Job, cli, flat, gap, on_ranks, recorded, small_classifier, small_lm, steps

from ulmfit_dist.all import (
    AccumulateGradients,
    Resumable,
    TextEncoder,
    UlmfitError,
    bundle_from,
    docstrings,
    pair_dls,
    prepare_corpus,
)

TEXTS = ["Close the LOOP!!!! Then return  the qwzx.", "the day", "Return the header. " * 30]


@pytest.fixture(params=["lm", "backwards", "both", "bidir", "pieces", "sentence", "roberta", "gpt2"])
def encoder(request, corpus, models):
    if request.param in models:
        return TextEncoder(models[request.param])
    if request.param == "bidir":
        return TextEncoder(bundle_from(small_classifier(corpus, config=MICRO | {"bidir": True})))
    if request.param == "pieces":
        corpus = prepare_corpus(docstrings(per_library=40), "c", tok="sentencepiece", max_vocab=300, workers=0)
    bundle = bundle_from(small_lm(corpus, backwards=request.param == "backwards"))
    if request.param == "both":
        bundle.backward_model = bundle_from(small_lm(corpus, backwards=True))
    return TextEncoder(bundle)


def test_a_text_gives_the_same_whatever_came_before_or_beside_it(encoder):
    together, vectors = encoder.token_states(TEXTS), encoder.embed(TEXTS)
    for row, text in reversed(list(enumerate(TEXTS))):
        alone = encoder.token_states(text)
        assert gap(alone.states[alone.mask], together.states[row, together.mask[row]]) < 1e-5
        assert gap(encoder.embed([text])[0], vectors[row]) < 1e-5
        covered = "".join(text[start:end] for start, end in alone.spans[alone.mask])
        assert "".join(covered.split()) == "".join(text.split())
    assert not together.states[~together.mask].any()

    module = encoder.module
    assert gap(module(torch.from_numpy(together.ids)).detach(), together.states) < 1e-5
    assert sorted(id(p) for group in module.groups() for p in group) == sorted(map(id, module.parameters()))
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
    assert gap(encoder.token_states(TEXTS).states, together.states) == 0


def test_states_are_those_of_fastais_own_encoder(corpus):
    learn = small_lm(corpus)
    found = TextEncoder(bundle_from(learn)).token_states(TEXTS[0])
    learn.model.eval().reset()
    assert gap(learn.model[0](torch.from_numpy(found.ids)).detach(), found.states) < 1e-6


def test_embed_takes_a_language_model_and_a_transformer(corpus, models):
    bundle_from(small_lm(corpus)).save("lm")
    Path("t.txt").write_text("\n".join(TEXTS))
    for name, model in dict(a="lm", b=models["sentence"]).items():
        cli(f"embed {model} t.txt {name}.npy")
        assert gap(np.load(f"{name}.npy"), TextEncoder(model).embed([text.strip() for text in TEXTS])) < 1e-5


class Writer(torch.nn.Module):
    def __init__(self, encoder, n_words):
        super().__init__()
        self.encoder = encoder
        self.embedding = torch.nn.Embedding(n_words, encoder.width)
        self.words = torch.nn.Linear(encoder.width, n_words)

    def forward(self, ids, previous):
        text = self.encoder(ids).sum(1, keepdim=True) / self.encoder.mask(ids).sum(1)[:, None, None]
        return self.words(torch.nn.functional.dropout(text + self.embedding(previous), 0.2, self.training))


def writer(*cbs):
    torch.manual_seed(0)
    encoder = TextEncoder("lm")
    frame = docstrings(per_library=30)
    titles = [" ".join(text.split()[: 1 + n % 4]) for n, text in enumerate(frame.text)]
    dls = pair_dls(frame.assign(title=titles), encoder.tokenizer, "title", bs=11, seq_len=20)
    return recorded(Learner(dls, Writer(encoder.module, len(encoder.tokenizer.vocab)), cbs=cbs))


def test_a_sequence_targets_loss_is_plain_torchs(corpus):
    bundle_from(small_lm(corpus)).save("lm")
    learn = writer(AccumulateGradients(2))
    learn.model.eval()
    pairs = [
        (learn.model(ids, previous).flatten(0, 1), targets.flatten()) for ids, previous, targets in learn.dls.valid
    ]
    logits, targets = (torch.cat([part.as_subclass(torch.Tensor) for part in parts]) for parts in zip(*pairs))
    assert learn.validate()[0] == pytest.approx(torch.nn.functional.cross_entropy(logits, targets).item(), rel=1e-5)
    with pytest.raises(UlmfitError, match="register_family"):
        bundle_from(learn).save("bundle")


@pytest.mark.full
def test_a_sequence_target_agrees_on_any_layout_and_after_a_kill(corpus):
    def train(run, dies=False):
        learn = writer(
            Resumable(run, every_steps=2), Callback(after_batch=lambda cb: dies and cb.train_iter == 11 and os._exit(9))
        )
        learn.fit_one_cycle(2, 1e-2)
        return flat(learn)

    bundle_from(small_lm(corpus)).save("lm")
    whole = steps(writer(), 10)
    assert gap(steps(writer(AccumulateGradients(3)), 10), whole) < 1e-4
    assert gap(on_ranks(2, lambda: steps(writer(AccumulateGradients(4)), 10))[1], whole) < 1e-4
    assert Job(1, train, "killed", True).outcomes() == [None]
    assert gap(on_ranks(1, train, "killed")[0], on_ranks(1, train, "whole")[0]) == 0


def test_a_learner_that_cannot_be_described_names_register_family():
    dls = DataLoaders.from_dsets(*[[(torch.zeros(3, dtype=torch.long), 0)] * 4] * 2, bs=2)
    with pytest.raises(UlmfitError, match="register_family"):
        bundle_from(Learner(dls, torch.nn.EmbeddingBag(5, 2), loss_func=torch.nn.CrossEntropyLoss()))
