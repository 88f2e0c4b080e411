"The CUDA paths, on a device that is emulated."

import io
import json
import re
import sys
import warnings
from contextlib import redirect_stderr

import emulated
import pytest
import torch
from fastai.text.all import Callback, GradientClip, top_k_accuracy
from harness import SMALL, cli, flat, gap, on_the_device, recorded, small_lm, steps, weather

from ulmfit_dist.all import EncoderHandoff, Muon, Resumable, SampledSoftmax, generate, lm_dls, lm_learner, predict_texts
from ulmfit_dist.cli import main

pytestmark = pytest.mark.full


def test_it_refuses_what_cuda_would_and_counts_waits():
    def work():
        there, here = torch.ones(3, device="cuda", requires_grad=True), torch.ones(3)
        (there * torch.tensor(2.0)).sum().backward()
        assert there.grad.is_cuda and there[torch.tensor([0])].is_cuda and not there.cpu().is_cuda
        for mistake in (
            lambda: there + here,
            lambda: torch.cat([there, here]),
            lambda: here[there.long()],
            there.grad.numpy,
        ):
            with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
                mistake()
        emulated.syncs.clear()
        float(there.grad[0]), there.grad.tolist(), there[there > 0], there.cpu(), float(here[0])
        return emulated.syncs.total()

    assert on_the_device(work) == 4


@pytest.mark.parametrize("kind", ["lm", "fast", "classifier", "transformer"])
def test_training_and_resuming_give_the_cpus_losses(corpus, bpe_corpus, tiny_gpt2, kind):
    def make(*cbs):
        options = dict(micro_bs=5, max_memory="4GB", cbs=[*cbs, GradientClip()])
        if kind == "transformer":
            config = {"attn_pdrop": 0}  # A GPU's fused attention draws its own masks
            return recorded(lm_learner(lm_dls(bpe_corpus, 7, 32), None, config, f"hf:{tiny_gpt2}", **options))
        if kind == "fast":
            return small_lm(corpus, metrics=top_k_accuracy, **options).add_cbs([SampledSoftmax(50), Muon()])
        return SMALL[kind](corpus, **options)

    def work():
        with pytest.raises(ZeroDivisionError):
            steps(make(Resumable("run", 2), Callback(before_batch=lambda cb: 1 / (cb.train_iter - 3))), 6, 1e-3)
        learn = make(Resumable("run"), EncoderHandoff("run/bundle"))
        losses = steps(learn, 6, 1e-3)
        assert all(p.is_cuda for p in learn.model.parameters()) and len(learn.get_preds()[0])
        assert 0.4 < emulated.gpu.fractions[0] < 0.5 and emulated.gpu.fraction == 1, "The budget ends with the fit."
        learn.predict("Close the")
        used = (
            list(predict_texts("run", ["Close it."]))[0]["label"]
            if kind == "classifier"
            else generate("run", "Close", 5, 0)
        )
        return losses, learn.validate()[0], used

    losses, valid_loss, used = on_the_device(work)
    assert gap([*losses, valid_loss], [*steps(learn := make(), 6, 1e-3)[2:], learn.validate()[0]]) < 1e-4
    assert used == (
        list(predict_texts("run", ["Close it."]))[0]["label"]
        if kind == "classifier"
        else generate("run", "Close", 5, 0)
    )


@pytest.mark.parametrize("precision", ["", "--precision fp16"])
def test_the_commands(precision):
    def work():
        weather(100)
        result = json.loads(
            cli(
                "fit t.csv r --size tiny --lm-epochs 1 --epochs 3 --bidirectional --teacher none --valid-pct 0.1 "
                f"--workers 1 {precision}"
            )
        )
        return result["accuracy"], len(cli("predict r t.csv").splitlines()), cli("inspect r")

    accuracy, n_lines, review = on_the_device(work)
    assert accuracy >= 0.5 and n_lines == 100 and "unigram" in review


def test_a_taught_fit_and_its_evaluation(models):
    def work():
        weather(30)
        cli(f"fit t.csv r --teacher {models['sentence']} --epochs 3 --valid-pct 0 --workers 1")
        weather(40, seed=1, name="new.csv")
        return json.loads(cli("evaluate r new.csv --json"))["accuracy"], emulated.gpu.replays

    accuracy, n_replays = on_the_device(work)
    assert accuracy > 0.8 and n_replays > 0


def test_auto_precision_follows_the_card_and_a_run_keeps_its_own():
    weather(20)
    cli("prepare t.csv c --workers 1 --min-freq 1")

    def precision_on(capability, run, epochs=1):
        emulated.gpu.capability = capability
        with redirect_stderr(said := io.StringIO()):
            assert main(f"classify c {run} --size tiny --epochs {epochs}".split()) == 0, said.getvalue()
        return re.findall(r"at a time, in (\w+)", said.getvalue())[-1]

    def work():
        sys.modules["torch.backends.cudnn"].version = lambda: 91300
        torch.cuda.get_arch_list = lambda: ["sm_61", "sm_86"]
        found = [precision_on(card, f"r{card[0]}") for card in [(6, 1), (8, 6)]]
        return [*found, precision_on((8, 6), "r6", epochs=2)]

    assert on_the_device(work) == ["float32", "float16", "float32"]


def test_bf16_before_ampere_names_fp16(corpus):
    def work():
        emulated.gpu.capability = (7, 5)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            steps(learn := small_lm(corpus).to_bf16(), 2)
        return [str(warning.message) for warning in caught], bool(flat(learn).isfinite().all())

    said, finite = on_the_device(work)
    assert finite and any("only emulates bf16" in line and "--precision fp16" in line for line in said)
