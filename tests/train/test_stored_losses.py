"""Short runs give the losses that release 5fc5510 gave. `stored_losses.json` is never regenerated.

They run in float64, where taking sums in another order is far below the tolerance and any other change far above it.
"""

import json
import random
from pathlib import Path

import pytest
import torch
from fastai.text.all import FocalLossFlat, GradientClip, LabelSmoothingCrossEntropyFlat, nn
from harness import MICRO, flat, gap, recorded, small_classifier, small_lm

from ulmfit_dist.all import ChunkedLoss, Muon, SampledSoftmax, lm_dls, lm_learner, prepare_corpus
from ulmfit_dist.data.layout import seed_of


def made_up_corpus(folder):
    rng = random.Random(0)
    words = [a + b + c for a in "bdfgk" for b in "aeiou" for c in "lmnrst"]
    chances = [1 / rank for rank in range(1, len(words) + 1)]
    rows = [(" ".join(rng.choices(words, chances, k=rng.randint(1, 70))), rng.choice("xyz")) for _ in range(80)]
    return prepare_corpus(rows[:68], folder, valid=rows[68:], min_freq=1, workers=1)


def own_head(corpus):
    learn = small_classifier(corpus, micro_bs=4)
    learn.model[1].register_forward_hook(lambda *args: None)  # It is then given every state, as a user's head is
    return learn


def gpt2(corpus):
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = dict(n_embd=16, n_layer=2, n_head=2, n_positions=32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=len(corpus.vocab), bos_token_id=2, eos_token_id=3, **shape))
    for i, parameter in enumerate(model.parameters()):  # Versions of transformers initialise differently
        nn.init.normal_(parameter, std=0.2, generator=torch.Generator().manual_seed(i))
    return recorded(lm_learner(lm_dls(corpus, 13, 32), start_from=model, micro_bs=5))


CASES = {
    "language model": small_lm,
    "micro-batches and chunks": lambda corpus: small_lm(corpus, micro_bs=4, cbs=ChunkedLoss(30)),
    "untied, smoothed": lambda corpus: small_lm(
        corpus, config=MICRO | {"tie_weights": False}, loss_func=LabelSmoothingCrossEntropyFlat()
    ),
    "sampled, Muon": lambda corpus: small_lm(corpus, micro_bs=7, cbs=[SampledSoftmax(20), Muon(), GradientClip(0.3)]),
    "focal loss": lambda corpus: small_lm(corpus, loss_func=FocalLossFlat()),
    "classifier": small_classifier,
    "classifier, recomputed": lambda corpus: small_classifier(corpus, micro_bs=3),
    "classifier, whole documents": lambda corpus: small_classifier(corpus, max_len=None),
    "classifier, both ways": lambda corpus: small_classifier(corpus, config=MICRO | {"bidir": True}),
    "classifier, own head": own_head,
    "GPT-2": gpt2,
}


def numbers_of(learn):
    "Each step's loss and each validation's, frozen and then unfrozen, and the size of the weights at the end."
    learn.model.double()
    found = []
    with learn.no_bar(), learn.no_logging():
        for frozen in (-2, 0):
            learn.freeze_to(frozen)
            learn.fit_one_cycle(1, 1e-2)
            found.append(float(learn.final_record[1]))
    return [*learn.step_losses.seen, *found, float(flat(learn).square().mean())]


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    return made_up_corpus(tmp_path_factory.mktemp("stored") / "corpus")


@pytest.mark.parametrize("name", CASES)
def test_the_losses_are_those_of_the_release(made_up, name):
    expected = json.loads(Path(__file__).with_name("stored_losses.json").read_text())[name]
    assert gap(numbers_of(CASES[name](made_up)), expected) < 5e-7  # fastai rounds a classifier's loss to float32


def test_one_other_seed_string_fails_that_comparison(made_up, monkeypatch):
    monkeypatch.setattr("ulmfit_dist.train.document_step.seed_of", lambda *key: seed_of(*key, "s"))
    with pytest.raises(AssertionError):
        test_the_losses_are_those_of_the_release(made_up, "classifier")
