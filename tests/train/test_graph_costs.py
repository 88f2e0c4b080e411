"What a CUDA graph must prove, and that a step pays for one only where it has one. On the emulated device."

import gc
import io
import os
import weakref
from contextlib import redirect_stderr
from unittest.mock import patch

import pytest
import torch
from fastai.text.all import Callback
from harness import MICRO, gap, on_the_device, small_classifier, small_lm, steps

from ulmfit_dist.all import Resumable, SampledSoftmax
from ulmfit_dist.distributed import reducer
from ulmfit_dist.models import lstm_layers
from ulmfit_dist.train import token_step
from ulmfit_dist.train.graphs import agree
from ulmfit_dist.train.memory import BatchShape, MemoryEstimate, Planner
from ulmfit_dist.train.runner import runner_of

pytestmark = pytest.mark.full


def step_of(cb):
    return runner_of(cb.learn).fit.workspace.steps[True][1]


def test_a_fits_graphs_go_when_it_ends_and_no_collection_meets_a_capture(corpus):
    def work():
        stock, made, collecting = torch.cuda.CUDAGraph, [], []

        def noted():
            made.append(weakref.ref(graph := stock()))
            collecting.append(gc.isenabled())
            return graph

        torch.cuda.CUDAGraph = noted
        gc.set_threshold(10**9)
        steps(small_lm(corpus, 7, 15, cbs=[Resumable("run")]), 6)
        return collecting, [graph() for graph in made], gc.isenabled()

    assert on_the_device(work) == ([False], [None], True)


@pytest.mark.parametrize("lost", [0, -1])
def test_the_proof_notices_a_replay_that_loses_one_gradient(corpus, lost):
    def work():
        learn = small_lm(corpus, 32, 40, drop_mult=0.3)
        replay = torch.cuda.CUDAGraph.replay

        def faulty(graph):
            replay(graph)
            list(learn.model[0].rnns.parameters())[lost].grad.zero_()

        torch.cuda.CUDAGraph.replay = faulty
        plans = []
        learn.add_cb(Callback(after_step=lambda cb: plans.append(step_of(cb).planner.plan.captures)))
        with redirect_stderr(said := io.StringIO()):
            steps(learn, 5, 1e-4)
        return said.getvalue(), plans

    said, plans = on_the_device(work)
    assert "replay differed" in said and plans == [True, True, True, False, False]


def test_the_proof_accepts_a_bf16_lstm_that_sums_in_another_order():
    torch.manual_seed(0)
    weight = torch.empty(4 * 384, 384).uniform_(-0.15, 0.15).bfloat16().float()
    inputs = torch.randn(72, 16, 4 * 384).bfloat16().float()

    def last_state(order):
        h = c = torch.zeros(16, 384)
        for one in inputs:
            i, f, g, o = (one + (h[:, order] @ weight[:, order].T).bfloat16().float()).chunk(4, 1)
            c = (f.sigmoid() * c + i.sigmoid() * g.tanh()).bfloat16().float()
            h = (o.sigmoid() * c.tanh()).bfloat16().float()
        return h

    forward, backward = last_state(torch.arange(384)), last_state(torch.arange(384).flip(0))
    assert gap(forward, backward) > 0 and agree(forward, backward, is_half=True)
    assert not agree(forward * 0.9, backward, is_half=True)


@pytest.mark.parametrize("graphs", ["0", "1"])
def test_only_short_batches_are_padded_for_a_graph_and_none_without_graphs(corpus, graphs):
    def work():
        os.environ["ULMFIT_DIST_GRAPHS"] = graphs
        seen = []

        def look(cb):
            seen.append((cb.x.shape[1], step_of(cb).context.static, step_of(cb).planner.plan.captures))

        steps(small_classifier(corpus, 13, seq_len=72, max_len=None, cbs=[Callback(after_step=look)]), 12)
        return seen

    seen = on_the_device(work)
    assert {width <= 72 for width, _, _ in seen} == {True, False}
    assert all(
        static == (graphs == "1" and width <= 72) and planned == (graphs == "1") for width, static, planned in seen
    )


def test_a_gtx_1080_keeps_three_chunks_of_a_base_classifiers_activations_beside_its_graph():
    planner = Planner(None, lambda needs: int(0.92 * 7.7 * 2**30), True, True)
    needs = MemoryEstimate(177_356_320, 532_068_960, 249_152_256, 281_088)
    planner.prepare(BatchShape(64, 72, True, captures=True), "", lambda: needs)
    assert planner.plan.captures and planner.plan.kept_tokens >= 64 * 216


def test_a_long_shared_step_sends_a_bucket_before_its_backward_pass_ends(corpus):
    def work():
        token_step.LONG_STEP, reducer.BUCKET = 1e5, 1000  # As `base` is to the real numbers
        events = []
        send, pass_on = reducer.GradBucket.send, lstm_layers._Weight.pass_on
        reducer.GradBucket.send = lambda bucket: (events.append("send"), send(bucket))
        lstm_layers._Weight.pass_on = lambda *args: (events.append("gradient"), pass_on(*args))[1]
        clear = Callback(before_batch=lambda cb: events.clear())
        losses = steps(small_lm(corpus, cbs=[SampledSoftmax(100), clear]), 6)
        return "gradient" in events[events.index("send") :], losses

    (overlaps, losses), _ = on_the_device(work, 2)
    assert overlaps and gap(losses, steps(small_lm(corpus, cbs=SampledSoftmax(100)), 6)) < 1e-4


@pytest.mark.parametrize("config", [MICRO, MICRO | {"out_bias": False}])
def test_a_half_precision_decoder_is_filled_up_to_64_words_and_learns_the_same(corpus, config):
    def train():
        widths = set()
        note = Callback(after_step=lambda cb: widths.add(step_of(cb).decoder.n_words))
        return steps(small_lm(corpus, config=config, cbs=note).to_fp16(init_scale=256.0), 5), widths

    def work():
        with patch("ulmfit_dist.train.loss.ALIGNMENT", 1):
            plain = train()
        return plain, train()

    (expected, (n_words,)), (losses, (filled,)) = on_the_device(work)
    assert n_words % 64 and filled == n_words + -n_words % 64 and gap(losses, expected) < 1e-3


def test_an_lstm_of_two_directions_lies_as_cudnn_wants_it(corpus):
    def train():
        return steps(small_classifier(corpus, 4, config=MICRO | {"bidir": True}), 2, 1e-3)

    assert gap(on_the_device(train), train()) < 1e-4
