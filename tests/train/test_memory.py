import os
import sys

import pytest
import torch
from harness import SMALL, flat, gap, on_ranks, python, rank, small_classifier, steps

from ulmfit_dist.all import (
    Muon,
    UlmfitError,
    bundle_from,
    clas_dls,
    clas_learner,
    docstrings,
    lm_dls,
    lm_learner,
    predict_texts,
)
from ulmfit_dist.base.devices import precision_for
from ulmfit_dist.distributed.context import StepContext
from ulmfit_dist.models import lstm_layers
from ulmfit_dist.models.registry import family_of
from ulmfit_dist.train.memory import estimate_memory


def inject(where, calls):
    "Run out of memory in those calls of the LSTM, or in the backward pass of their results."
    lstm, count, raised = lstm_layers._Layer.__call__, iter(range(10**9)), []

    def fail(*args):
        raised.append(where)
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")

    def fragile(self, x, state):
        out, h, c = lstm(self, x, state)
        if (where == "forward" or out.requires_grad) and next(count) in calls:
            fail() if where == "forward" else out.register_hook(fail)
        return out, h, c

    lstm_layers._Layer.__call__ = fragile
    return raised


@pytest.mark.full
@pytest.mark.parametrize("kind", SMALL)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_on_one_rank_changes_nothing(corpus, kind, where):
    def work(calls):
        raised, learn = inject(where, calls if rank() == 1 else ()), SMALL[kind](corpus, bs=16)
        learn.model.double()
        return steps(learn, 10), flat(learn), len(raised)

    (expected, weights, _), _ = on_ranks(2, work, ())
    first, second = on_ranks(2, work, (6, 31))
    assert second[2] == 2 and gap(first[0], expected) < 1e-9 and gap(second[1], weights) < 1e-8


@pytest.mark.parametrize("kind", SMALL)
def test_when_one_row_does_not_fit_it_says_what_would_help(corpus, kind, monkeypatch):
    monkeypatch.setattr(lstm_layers._Layer, "__call__", lstm_layers._Layer.__call__)
    inject("forward", range(10**9))
    with pytest.raises(UlmfitError, match="single row.*Lower seq_len"):
        steps(SMALL[kind](corpus), 1)
    with pytest.raises(UlmfitError, match="even for one row at a time"):
        steps(SMALL[kind](corpus, max_memory="50MB"), 1)


@pytest.mark.parametrize("where", ["ulmfit_dist.train.optimizer.adamw", "ulmfit_dist.train.optimizer.orthogonalised"])
def test_the_optimizers_step_is_tried_again_and_then_explained(corpus, monkeypatch, where):
    expected, (module, _, name) = steps(SMALL["lm"](corpus, cbs=Muon()), 6), where.rpartition(".")
    stock, count, failing = getattr(sys.modules[module], name), iter(range(10**9)), [4, 9]

    def fragile(*args, **kwargs):
        if next(count) in failing:
            raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")
        return stock(*args, **kwargs)

    monkeypatch.setattr(where, fragile)
    assert steps(SMALL["lm"](corpus, cbs=Muon()), 6) == expected and next(count) > 9
    failing = range(10**9)
    with pytest.raises(UlmfitError, match="optimizer's step.*--size"):
        steps(SMALL["lm"](corpus, cbs=Muon()), 1)


def test_prediction_takes_fewer_documents_when_memory_runs_out(corpus, monkeypatch):
    bundle, texts = bundle_from(small_classifier(corpus)), list(docstrings().text[:40])
    expected = [result["probability"] for result in predict_texts(bundle, texts)]
    monkeypatch.setattr(lstm_layers._Layer, "__call__", lstm_layers._Layer.__call__)
    raised = inject("forward", (1, 5))
    assert gap([result["probability"] for result in predict_texts(bundle, texts)], expected) < 1e-5 and len(raised) == 2
    inject("forward", range(10**9))
    with pytest.raises(UlmfitError, match="one document at a time"):
        list(predict_texts(bundle, texts))


def test_auto_plans_for_a_slurm_jobs_memory(corpus, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    with pytest.raises(UlmfitError, match="even for one row at a time"):
        steps(SMALL["lm"](corpus, micro_bs="auto"), 1)


def test_auto_takes_the_most_rows_that_fit(corpus, monkeypatch):
    learn, sizes, lstm = SMALL["lm"](corpus, bs=12, micro_bs="auto"), set(), lstm_layers._Layer.__call__
    monkeypatch.setattr(
        lstm_layers._Layer, "__call__", lambda self, x, state: (sizes.add(len(x)), lstm(self, x, state))[1]
    )
    monkeypatch.setattr(
        "ulmfit_dist.train.workspace.room_on",
        lambda *args: estimate_memory(learn.model, family_of(learn), 20).total(5 * 20 - 1),
    )
    assert gap(steps(learn, 3), [*steps(SMALL["lm"](corpus, bs=12, micro_bs=4), 3)]) == 0 and sizes == {4}


def test_a_budget_on_a_cpu_shrinks_the_cache_of_kernels(corpus):
    def work(max_memory):
        os.environ.pop("ONEDNN_PRIMITIVE_CACHE_CAPACITY", None)
        steps(small_classifier(corpus, micro_bs="auto", max_memory=max_memory), 1)
        return os.environ.get("ONEDNN_PRIMITIVE_CACHE_CAPACITY")

    assert [on_ranks(1, work, budget)[0] for budget in (None, "20GB")] == [None, "16"]


@pytest.mark.full
def test_the_peak_leaves_out_the_parents():
    code = """if True:
        import subprocess, sys
        held = b"x" * 2 * 10**9
        child = "import torch; from ulmfit_dist.devices import peak_memory as p; print(p(torch.device('cpu')))"
        subprocess.run([sys.executable, "-c", child], timeout=200, check=True)"""
    assert 10**7 < int(python("-c", code).stdout) < 2 * 10**9


def test_no_graph_for_frozen_layers_or_outside_the_window(corpus, monkeypatch):
    graphs, lstm = [], lstm_layers._Layer.__call__

    def watched(self, x, state):
        out = lstm(self, x, state)
        graphs.append(out[0].requires_grad)
        return out

    monkeypatch.setattr(lstm_layers._Layer, "__call__", watched)
    learn = small_classifier(corpus, seq_len=10, max_len=20)
    learn.dls.train.arrays = lambda start: [(torch.full((2, 50), 9).numpy(), torch.tensor([0, 1]).numpy())]
    learn.freeze_to(-2)
    steps(learn, 1)
    assert graphs == [False, False] * 3 + [False, True] * 2


@pytest.mark.parametrize(
    "card, cudnn, release, dtype",
    [
        ((8, 6), 90100, "2.10.0", torch.float32),
        ((8, 6), 91300, "2.10.0", torch.bfloat16),
        ((9, 0), 91300, "2.9.0+cu130", torch.float32),
        ((7, 5), 91300, "2.10.0", torch.float32),
    ],
)
def test_bf16_never_takes_the_lstm_off_cudnn(monkeypatch, card, cudnn, release, dtype):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(release))
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: card)
    monkeypatch.setattr("torch.backends.cudnn.version", lambda: cudnn)
    context = StepContext((0,), 1, torch.device("cuda"), half=torch.bfloat16)
    assert lstm_layers.lstm_dtype(context, torch.zeros(1)) == dtype and precision_for(card) == "fp16"


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnCuda:
    @pytest.fixture(autouse=True)
    def _use_the_gpu_without_tf32(self, monkeypatch, _one_cpu_thread_in_a_scratch_folder):
        monkeypatch.setattr("fastcore.basics.defaults.use_cuda", None)
        monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)

    @pytest.mark.parametrize("kind", SMALL)
    @pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous")
    def test_micro_batches_agree_and_cudnn_copies_no_weights(self, corpus, kind):
        whole, cut = (SMALL[kind](corpus, micro_bs=micro_bs) for micro_bs in (None, 3))
        assert gap(steps(whole, 20, 1e-3), steps(cut, 20, 1e-3)) < 1e-4 and next(cut.model.parameters()).is_cuda

    @pytest.mark.parametrize("kind", SMALL)
    def test_graphs_replay_the_eager_steps(self, corpus, kind, monkeypatch, capsys):
        options = {"max_len": None} if kind == "classifier" else {}
        replayed = steps(SMALL[kind](corpus, **options).to_fp16(), 60, 1e-3)
        monkeypatch.setenv("ULMFIT_DIST_GRAPHS", "0")
        assert gap(replayed, steps(SMALL[kind](corpus, **options).to_fp16(), 60, 1e-3)) < 1e-4
        assert "without a CUDA graph" not in capsys.readouterr().err

    def test_without_dropout_it_is_the_cpus_result(self, corpus):
        on_gpu, on_cpu = (SMALL["lm"](corpus, drop_mult=0) for _ in range(2))
        on_cpu.dls.cpu()
        assert gap(steps(on_gpu, 20), steps(on_cpu, 20)) < 1e-4

    @pytest.mark.parametrize("kind", SMALL)
    @pytest.mark.parametrize("precision", ["to_fp16", "to_bf16"])
    def test_mixed_precision_follows_fp32(self, corpus, kind, precision):
        learn = SMALL[kind](corpus, micro_bs=3)
        learn = learn.to_fp16(init_scale=256.0) if precision == "to_fp16" else learn.to_bf16()
        assert 0 < gap(steps(learn, 8, 1e-3), steps(SMALL[kind](corpus), 8, 1e-3)) < 0.05

    @pytest.mark.parametrize("make, loaders", [(lm_learner, lm_dls), (clas_learner, clas_dls)])
    def test_a_budget_holds(self, corpus, make, loaders):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        make(loaders(corpus, bs=128), size="base", max_memory="900MB").fit(1)
        assert torch.cuda.max_memory_allocated() <= 900e6
