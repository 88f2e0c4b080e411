import pytest
import torch
from fastai.text.all import Callback, GradientClip
from harness import flat, gap, on_ranks, small_lm, steps

from ulmfit_dist.all import Muon, Resumable
from ulmfit_dist.train.optimizer import orthogonalised


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch's own Muon")
@pytest.mark.parametrize("shape", [(48, 12), (12, 48)])
def test_the_direction_is_torchs(shape):
    weight = torch.nn.Parameter(torch.zeros(shape))
    weight.grad = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.optim.Muon([weight]).step()
    assert torch.cosine_similarity(-weight.flatten(), orthogonalised(weight.grad).flatten(), dim=0) > 0.999


@pytest.mark.full
def test_layouts_agree(corpus):
    def train(micro_bs):
        return steps(small_lm(corpus, micro_bs=micro_bs, cbs=[Muon(), GradientClip(0.3)]), 20, 3e-2)

    expected, (first, second) = train(None), on_ranks(2, train, 3)
    print(gap(first, expected))
    assert first == second and gap(first, expected) < 1e-4
    assert gap(expected, steps(small_lm(corpus, cbs=GradientClip(0.3)), 20, 3e-2)) > 1e-3


def test_a_resumed_run_has_its_momentum(corpus):
    def crash(cb):
        if cb.train_iter == 7:
            raise ConnectionAbortedError("crash")

    def train(*cbs):
        learn = small_lm(corpus, bs=32, cbs=[Muon(), *cbs])
        learn.fit_one_cycle(1, 1e-2)
        return flat(learn)

    with pytest.raises(ConnectionAbortedError):
        train(Resumable("run", 5), Callback(before_batch=crash))
    assert torch.equal(train(Resumable("run")), train())


@pytest.mark.parametrize("why", ["frozen", "overflow"])
def test_it_moves_nothing_that_adam_would_not(corpus, why):
    learn = small_lm(corpus, cbs=Muon())
    learn.freeze() if why == "frozen" else learn.to_fp16(init_scale=2.0**60)
    before = [p.clone() for p in learn.model[0].rnns.parameters()]
    steps(learn, 3)
    assert all(map(torch.equal, before, learn.model[0].rnns.parameters()))
