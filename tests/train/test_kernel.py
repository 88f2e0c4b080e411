"The loss's Triton kernel, in Triton's interpreter and through its compiler."

import json
from importlib.util import find_spec

import pytest
import torch
from fastai.text.all import CrossEntropyLossFlat
from torch import nn

from ulmfit_dist.distributed.context import StepContext
from ulmfit_dist.train.loss import Decoder, token_shares

pytestmark = [pytest.mark.full, pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")]


class HalfOnTheCpu(StepContext):
    def kernel_dtype(self, weight):
        return self.half


def decode(n_words, smoothing, kernel):
    "The loss and its gradients by a `Decoder` in fp16, and by autograd in fp32."
    torch.manual_seed(0)
    linear, loss_func = nn.Linear(8, n_words), CrossEntropyLossFlat(label_smoothing=smoothing)
    features, y = torch.randn(7, 8, requires_grad=True), torch.tensor([0, n_words - 1, 5, -100, 5, 17, 3])
    loss = loss_func(linear(features), y)
    expected = [loss.detach(), *torch.autograd.grad(loss, [features, *linear.parameters()])]
    linear.weight.grad, linear.bias.grad = torch.zeros_like(linear.weight), torch.zeros_like(linear.bias)
    decoder = Decoder(linear, loss_func, HalfOnTheCpu((0,), 1, training=True, half=torch.float16))
    decoder.kernel = kernel
    targets = decoder.load(y.numpy(), token_shares(loss_func, y.numpy()))
    decoder.begin()
    loss, grad = decoder(features.detach(), targets, 4, torch.tensor(1024.0))
    found = [loss, *(t / 1024 for t in (grad.float(), linear.weight.grad, linear.bias.grad))]
    return max(float((a - b).abs().max() / b.abs().max()) for a, b in zip(found, expected))


def test_the_kernel_and_plain_torch_give_autograds_loss_and_gradients():
    from harness import python

    done = python(__file__, env={"TRITON_INTERPRET": "1"})  # Triton reads that as it is imported
    assert len(gaps := json.loads(done.stdout)) == 8 and max(gaps) < 2e-3


@pytest.mark.parametrize("card, dtype", [(80, "bf16"), (90, "fp16")])
def test_it_compiles(card, dtype, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from ulmfit_dist.train.kernel import _cross_entropy

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = [f"*{dtype}", "*fp32", "*i64", "*fp32", "*fp32", "i32", "constexpr", "constexpr"]
    source = triton.compiler.ASTSource(
        _cross_entropy, dict(zip(_cross_entropy.arg_names, types)), {"SMOOTHING": 0.1, "BLOCK": 8192}
    )
    compiled = triton.compile(source, GPUTarget("cuda", card, 32), {"num_warps": 16})
    assert f"sm_{card}" in compiled.asm["ptx"] and compiled.asm["cubin"]


if __name__ == "__main__":
    from ulmfit_dist.train.kernel import cross_entropy_in_place

    cases = [(n_words, smoothing) for n_words in (50, 9001) for smoothing in (0.0, 0.1)]  # One block, and two
    print([decode(*case, kernel) for case in cases for kernel in (cross_entropy_in_place, None)])
