"Hugging Face causal models in the learner."

import pytest
import torch
from fastai.text.all import Callback
from harness import flat, gap, on_ranks, python, recorded, steps

from ulmfit_dist.all import (
    EncoderHandoff,
    Resumable,
    SampledSoftmax,
    UlmfitError,
    bundle_from,
    generate,
    lm_dls,
    lm_learner,
    load_bundle,
)

pytestmark = pytest.mark.full

NO_DROPOUT = dict(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)


def learner(corpus, model, seq_len=32, **kwargs):
    return recorded(lm_learner(lm_dls(corpus, 7, seq_len), start_from=f"hf:{model}", **kwargs))


def test_layouts_and_recomputing_agree_with_dropout(bpe_corpus, tiny_gpt2):
    def work(micro_bs, checkpointing, config=None):
        options = dict(micro_bs=micro_bs, gradient_checkpointing=checkpointing, config=config)
        return steps(learner(bpe_corpus, tiny_gpt2, **options), 8)

    expected = work(None, False)
    assert gap(work(None, False, NO_DROPOUT), expected) > 1e-4
    assert gap(work(3, False), expected) < 1e-5 and gap(on_ranks(2, work, 2, True)[0], expected) < 1e-5


def test_gradients_are_those_of_transformers(bpe_corpus, tiny_gpt2):
    class Compare(Callback):
        def before_batch(self):
            self.ids = torch.cat([self.xb[0][:, :1], self.yb[0]], 1)

        def before_step(self):
            parameters = list(self.model.parameters())
            expected = torch.autograd.grad(self.model.hf(self.ids.clamp(min=0), labels=self.ids).loss, parameters)
            self.worst = max(gap(p.grad, grad) for p, grad in zip(parameters, expected))

    learn = learner(bpe_corpus, tiny_gpt2, config=NO_DROPOUT, micro_bs=3, cbs=Compare())
    steps(learn, 3)
    assert learn.compare.worst < 1e-6


def test_unfreezing_sampling_resuming_and_generating(bpe_corpus, tiny_gpt2):
    def train(*cbs):
        learn = learner(bpe_corpus, tiny_gpt2, 128, freeze=True, micro_bs="auto", cbs=[SampledSoftmax(50), *cbs])
        first = learn.model.hf.transformer.h[0].mlp.c_fc.weight
        before = first.clone()
        learn.freeze_to(-2)
        learn.fit(1, 1e-2)
        assert torch.equal(first, before)
        return flat(learn)

    with pytest.raises(ZeroDivisionError):
        train(Resumable("run", every_steps=2), Callback(before_batch=lambda cb: 1 / (cb.train_iter - 5)))
    assert torch.equal(train(Resumable("run"), EncoderHandoff("run/bundle")), train())
    assert generate("run", "Return the", n_tokens=150, seed=0).startswith("Return the")
    again = lm_learner(lm_dls(bpe_corpus, 7, 32), start_from="run")
    assert again.validate()[0] < learner(bpe_corpus, tiny_gpt2).validate()[0]


def test_get_preds_has_a_row_for_each_block(bpe_corpus, tiny_gpt2):
    learn = learner(bpe_corpus, tiny_gpt2)
    probabilities, targets = learn.get_preds()
    assert len(targets) % 7 and len(targets) == -(-(bpe_corpus.valid.n_tokens - 1) // 32)
    loss = torch.nn.functional.nll_loss(probabilities.flatten(0, 1).log(), targets.flatten())
    assert float(loss) == pytest.approx(learn.validate()[0], abs=1e-4)


def test_what_does_not_fit_is_refused_or_resized(corpus, bpe_corpus, tiny_gpt2):
    from transformers import GPT2Config

    with pytest.raises(UlmfitError, match="the model has 128 positions"):
        learner(bpe_corpus, tiny_gpt2, seq_len=129)
    with pytest.raises(UlmfitError, match="another tokenizer than"):
        learner(corpus, tiny_gpt2)
    config = GPT2Config(vocab_size=300, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    learn = recorded(lm_learner(lm_dls(bpe_corpus, 7, 32), start_from=config))
    assert learn.model.decoder.out_features == len(bpe_corpus.vocab) and steps(learn, 2)[0] < 7


def test_without_transformers_the_install_line_is_given(corpus):
    script = "import sys; sys.modules['transformers'] = None; from ulmfit_dist.cli import main; sys.exit(main())"
    done = python("-c", script, "lm", corpus.path, "run", "--from", "hf:gpt2", check=False)
    assert done.returncode == 2 and "pip install transformers" in done.stderr and "Traceback" not in done.stderr


def test_training_from_a_bundle_in_memory_leaves_that_bundle_as_it_was(bpe_corpus, tiny_gpt2):
    bundle = bundle_from(learner(bpe_corpus, tiny_gpt2))
    before = [weight.clone() for weight in bundle.model().parameters()]
    steps(recorded(lm_learner(lm_dls(bpe_corpus, 7, 32), start_from=bundle)), 2)
    assert all(map(torch.equal, before, bundle.model().parameters()))


def test_config_applies_to_a_bundle_in_memory_as_to_a_saved_one(bpe_corpus, tiny_gpt2):
    bundle, dls = bundle_from(learner(bpe_corpus, tiny_gpt2)), lm_dls(bpe_corpus, 7, 32)
    config = dict(n_layer=1, resid_pdrop=0.3)
    in_memory, saved = (lm_learner(dls, start_from=start, config=config) for start in (bundle, bundle.save("bundle")))
    assert [block.mlp.dropout.p for block in in_memory.model.hf.transformer.h] == [0.3]
    assert torch.equal(flat(in_memory), flat(saved)) and bundle.transformer.config.resid_pdrop != 0.3
    with pytest.raises(UlmfitError, match="has no key 'n_layres'"):
        lm_learner(dls, start_from=bundle, config=dict(n_layres=1))
    for start in bundle.transformer, bundle.transformer.config:
        with pytest.raises(UlmfitError, match="Set those values on the object"):
            lm_learner(dls, start_from=start, config=config)


def test_a_lora_bundle_in_memory_trains_on_and_is_saved_merged(bpe_corpus, tiny_gpt2):
    pytest.importorskip("peft")
    bundle = bundle_from(learner(bpe_corpus, tiny_gpt2, lora=2))
    learn = recorded(lm_learner(lm_dls(bpe_corpus, 7, 32), start_from=bundle))
    steps(learn, 2)
    ids = torch.arange(9)[None]
    saved = load_bundle(bundle_from(learn).save("bundle")).model()
    assert torch.allclose(saved(ids), learn.model.eval()(ids), atol=1e-4)
