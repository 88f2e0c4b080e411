"Shared-out and 8-bit optimizer state, and LoRA."

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from fastai.text.all import SGD, Callback
from harness import Job, cli, flat, gap, in_full, on_ranks, python, recorded, small_lm, steps, weather
from safetensors.torch import load_file

from ulmfit_dist.all import (
    Resumable,
    UlmfitError,
    bundle_from,
    clas_dls,
    clas_learner,
    docstrings,
    lm_dls,
    lm_learner,
    predict_texts,
    prepare_corpus,
)
from ulmfit_dist.train.runner import runner_of


def state_bytes(learn):
    shares = runner_of(learn).fit.workspace.sharded
    states = [*learn.opt.state.values(), *(shares.states.values() if shares else ())]
    return sum(value.nbytes for state in states for value in state.values() if isinstance(value, torch.Tensor))


@pytest.mark.full
@pytest.mark.parametrize("bits", [32, 8])
def test_shared_out_state_is_smaller_and_gives_the_same_bits(corpus, bits):
    def work():
        found = []
        for options in dict(), dict(max_memory="20GB"):
            held = []
            watch = Callback(after_step=lambda cb, held=held: held.append(state_bytes(cb.learn)))
            learn = small_lm(
                corpus, config=dict(emb_sz=40, n_hid=50, n_layers=2), optimizer_bits=bits, cbs=watch, **options
            )
            steps(learn, 3), steps(learn, 3)  # The second fit goes on with the first one's state
            state = [
                t.flatten().double()
                for one in learn.opt.state_dict()["state"]
                for _, t in sorted(one.items())
                if torch.is_tensor(t)
            ]
            found.append((held[-1], flat(learn), torch.cat(state)))
        return *found, sum(p.numel() for p in learn.model.parameters())

    for whole, shared, n_weights in on_ranks(3, work):
        assert shared[0] < 0.42 * whole[0] and torch.equal(shared[1], whole[1]) and torch.equal(shared[2], whole[2])
        assert whole[0] == pytest.approx(n_weights * (8 if bits == 32 else 2.2), rel=0.1)


@pytest.mark.full
def test_eight_bits_train_like_thirty_two():
    corpus = prepare_corpus(docstrings().text, "text", valid_pct=0.15, workers=1)
    start = flat(small_lm(corpus))
    wide, narrow = (small_lm(corpus, optimizer_bits=bits, wd=0.1) for bits in (32, 8))
    assert 0 < gap(steps(wide, 30, 3e-2), steps(narrow, 30, 3e-2)) < 1e-3
    assert (flat(narrow) - flat(wide)).norm() < 0.1 * (flat(wide) - start).norm()
    with pytest.raises(UlmfitError, match="for fastai's Adam"):
        steps(small_lm(corpus, optimizer_bits=8, opt_func=SGD), 1)


@pytest.mark.parametrize("name", ["shared out", *in_full("8 bits", "bf16", "lora")])
def test_a_killed_run_resumes_to_the_same_weights_and_on_other_processes(corpus, bpe_corpus, tiny_gpt2, name):
    options = {"8 bits": dict(optimizer_bits=8), "bf16": dict(reduce_precision="bf16")}.get(name, {})

    def work(*runs, dies=False):
        def die(cb):
            if dies and cb.train_iter == 5:
                cb.resumable.saver.wait()
                os._exit(9)

        found = []
        for run in runs:
            cbs = [Resumable(run, 3), Callback(before_batch=die)]
            if name == "lora":
                config = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
                learn = recorded(
                    lm_learner(lm_dls(bpe_corpus, 7, 16), None, config, f"hf:{tiny_gpt2}", lora=2, cbs=cbs)
                )
            else:
                learn = small_lm(corpus, shard_optimizer=True, cbs=cbs, **options)
            found.append((len(steps(learn, 7, 1e-3)), flat(learn)))
        return found

    assert Job(2, lambda: work("killed", dies=True)).outcomes() == [None, None]
    for copy in "one", "three":
        shutil.copytree("killed", copy)
    (n_steps, resumed), (_, expected) = on_ranks(2, work, "killed", "whole")[1]
    assert n_steps == 4 and torch.equal(resumed, expected)
    for n_steps, weights in work("one")[0], on_ranks(3, work, "three")[2][0]:
        assert n_steps == 4 and gap(weights, expected) < (1e-4 if name in ("shared out", "lora") else 1e-3)


@pytest.mark.parametrize("recomputes", [False, True])
def test_lora_trains_and_saves_only_adapters(bpe_corpus, tiny_gpt2, recomputes, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setattr("ulmfit_dist.hf.lora.FILE_BYTES", 9000 if recomputes else 10**9)
    options = dict(start_from=f"hf:{tiny_gpt2}", lora=2, gradient_checkpointing=recomputes, cbs=Resumable("run"))
    learn = recorded(lm_learner(lm_dls(bpe_corpus, 7, 16), **options))
    before = {name: p.detach().clone() for name, p in learn.model.named_parameters()}
    learn.freeze(), learn.unfreeze(), steps(learn, 5)
    moved = {name for name, p in learn.model.named_parameters() if not torch.equal(p, before[name])}
    assert moved == {name for name in before if "lora_" in name} and len(moved) == 16
    saved = load_file(max(Path("run/checkpoints").iterdir()) / "model.safetensors")
    assert {name.removeprefix("/weights/") for name in saved if name.startswith("/weights/")} == moved
    ids = torch.tensor([[5, 9, 200]])
    plain = AutoModelForCausalLM.from_pretrained(bundle_from(learn).save("b"))
    assert gap(plain(ids).logits.detach(), learn.model.eval()(ids).detach()) < 1e-5
    assert Path("b/model.safetensors").exists() != recomputes


@pytest.mark.full
@pytest.mark.parametrize("name", ["bert", "sentence", "gpt2"])
def test_a_lora_classifier_keeps_its_head(models, name):
    corpus = prepare_corpus(docstrings(per_library=20), "c", tok=models[name], workers=0)
    learn = recorded(clas_learner(clas_dls(corpus, 8), models[name], lora=2, freeze=False))
    steps(learn, 6, 3e-2)
    texts = ["Close it.", "Write the record to the stream."]
    found = [one["probability"] for one in predict_texts(bundle_from(learn).save("b"), texts)]
    assert gap(found, learn.get_preds(dl=learn.dls.test_dl(texts))[0].amax(1)) < 1e-5


@pytest.mark.full
def test_the_commands(models):
    weather()
    line = (
        f"fit t.csv r --from {models['roberta']} --lora 4 --seq-len 16 --lm-epochs 1 --valid-pct 0.2 --lr 1e-2 "
        "--workers 0"
    )
    assert json.loads(cli(line))["accuracy"] > 0.8
    assert "--lora" in cli("fit t.csv lstm --lora 4", 2) and not Path("lstm").exists()


@pytest.mark.full
def test_bitsandbytes_fetches_no_code():
    Path("kernels.py").write_text("open('asked', 'w')")
    script = "import os, ulmfit_dist.tensors as t; t.bitsandbytes(); assert not os.path.exists('asked'); import kernels"
    python("-c", script)
    assert Path("asked").exists()
