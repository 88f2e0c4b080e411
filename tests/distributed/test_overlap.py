"Gradients leave during the backward pass, in the same order on every rank, and add up to the same."

import pytest
import torch
import torch.distributed as dist
from harness import MICRO, flat, gap, on_ranks, rank, recorded, small_lm, steps

from ulmfit_dist.all import SampledSoftmax, clas_dls, clas_learner, docstrings, lm_dls, lm_learner, prepare_corpus
from ulmfit_dist.distributed import reducer as exchange
from ulmfit_dist.models import lstm_layers

pytestmark = pytest.mark.full


def spied():
    "Each all-reduce's size and type, and whether a backward pass was going on. Buckets are small from now on."
    calls, stock = [], dist.all_reduce
    exchange.BUCKET = 500

    def all_reduce(tensor, **how):
        calls.append((tensor.numel(), tensor.dtype, torch._C._current_graph_task_id() >= 0))
        return stock(tensor, **how)

    dist.all_reduce = all_reduce
    return calls


def in_float64(learn):
    learn.model.double()
    steps(learn, 4)
    return flat(learn)


def test_each_kind_of_model_adds_up_as_on_one_process(corpus, bpe_corpus, models):
    encoded = prepare_corpus(docstrings(per_library=20), "c", tok=models["sentence"], workers=0)

    def gpt2(**options):
        config = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        return recorded(lm_learner(lm_dls(bpe_corpus, 5, 16), config=config, start_from=models["gpt2"], **options))

    makers = {
        "tied": lambda: small_lm(corpus, micro_bs=3),
        "untied": lambda: small_lm(corpus, config=MICRO | {"tie_weights": False}),
        "fast": lambda: small_lm(corpus, micro_bs=3, cbs=SampledSoftmax(50)),
        "fast, untied": lambda: small_lm(corpus, config=MICRO | {"tie_weights": False}, cbs=SampledSoftmax(50)),
        "frozen": lambda: small_lm(corpus, freeze=True),
        "no rows": lambda: small_lm(corpus, bs=2),
        "gpt2": gpt2,
        "gpt2, fast": lambda: gpt2(cbs=SampledSoftmax(50)),
        "an unused pooler": lambda: recorded(clas_learner(clas_dls(encoded, 7), models["sentence"], 2, freeze=False)),
    }

    def work():
        calls, found = spied(), {}
        for name, make in makers.items():
            calls.clear()
            found[name] = in_float64(make()), list(calls)
        return found

    ranks = on_ranks(3, work)
    for name, make in makers.items():
        weights, calls = ranks[-1][name]
        assert gap(weights, in_float64(make())) < 1e-9, name
        for other in ranks:
            assert torch.equal(other[name][0], weights) and [c[:2] for c in other[name][1]] == [c[:2] for c in calls]
        assert any(early for *_, early in calls) or name in ("frozen", "an unused pooler"), name


@pytest.mark.parametrize("fast", [False, True])
def test_running_out_of_memory_after_the_first_buckets_have_gone(corpus, fast):
    def work(fails):
        calls, stock, sent = spied(), lstm_layers._Weight.pass_on, []

        def fragile(weight, value):
            reducer = weight.reducer
            if fails and rank() == 1 and not sent and reducer.in_last_pass and len(reducer.sent) >= 3 - fast:
                sent.append(len(calls))
                raise MemoryError
            stock(weight, value)

        lstm_layers._Weight.pass_on = fragile
        return in_float64(small_lm(corpus, cbs=[SampledSoftmax(50)] * fast)), [call[:2] for call in calls], sent

    (expected, order, _), _ = on_ranks(2, work, False)
    first, second = on_ranks(2, work, True)
    assert second[2] and first[1] == second[1] == order
    assert torch.equal(first[0], second[0]) and gap(first[0], expected) < 1e-9


def test_what_is_sent(corpus):
    def work():
        calls, found = spied(), {}
        for name, options in dict(
            exact={}, bf16=dict(reduce_precision="bf16"), fast=dict(cbs=SampledSoftmax(20))
        ).items():
            calls.clear()
            learn = small_lm(corpus, bs=4, seq_len=8, **options)
            found[name] = steps(learn, 5), sum(size * dtype.itemsize for size, dtype, _ in calls) / 5, flat(learn)
        return found, learn.model[0].encoder.weight.nbytes

    (found, embedding), (other, _) = on_ranks(2, work)
    assert found["bf16"][1] < 0.52 * found["exact"][1] and found["fast"][1] < found["exact"][1] - 0.85 * embedding
    assert found["bf16"][0][0] == found["exact"][0][0] and 0 < gap(found["bf16"][0], found["exact"][0]) < 1e-2
    assert torch.equal(found["bf16"][2], other["bf16"][2])
