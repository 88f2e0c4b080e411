"""A GPU that is not there: CPU tensors that say they are on cuda:0.

A storage is on the device if it was made or moved there, or computed from one that is. Mixing the two kinds fails
where CUDA would, and whatever would make the host wait for the device is counted. It cannot be undone, so use it in a
process of its own. It has no cuDNN, streams or memory limit.
"""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from fastcore.basics import defaults
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
FACTORIES = "arange empty eye full linspace ones rand randint randn tensor as_tensor zeros".split()
FACTORIES += ["full_like", "zeros_like", "ones_like", "empty_like"]
METHODS = "new_empty new_full new_ones new_tensor new_zeros".split()
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2")
syncs = Counter()
gpu = SimpleNamespace(capability=(8, 6), fraction=1.0, fractions=[], moving=False)


def on_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "emulated", False)


def placed(tensor, there):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().emulated = there
    return tensor


def is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, tensors = func.__name__.split(".")[0], [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        there = [t for t in tensors if on_device(t)]
        if not there or gpu.moving or name == "set_":
            return func(*args, **kwargs or {})
        indices = [t for t in args[1] if t is not None] if name in INDEXING and on_device(args[0]) else []
        here = [t for t in tensors if not on_device(t) and t.ndim and t.numel() and not any(t is i for i in indices)]
        if name == "copy_":
            syncs[name] += not on_device(args[0])
            return func(*args, **kwargs or {})
        if here or func._schema.is_mutable and isinstance(args[0], Tensor) and not on_device(args[0]):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got cuda:0 and cpu.")
        if name in WAITS or name == "index" and any(t.dtype == torch.bool for t in indices):
            syncs[name] += 1
        out = func(*args, **kwargs or {})
        for tensor in tree_leaves(out):
            if isinstance(tensor, Tensor):
                placed(tensor, True)
        return out


@contextmanager
def moving():
    gpu.moving = True
    try:
        yield
    finally:
        gpu.moving = False


class Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, there):
        context.there = there
        syncs["to the host"] += not there
        with moving():
            return placed(tensor.clone(), there)

    @staticmethod
    def backward(context, grad):
        return Move.apply(grad, not context.there), None


def _patch_tensors():
    stock = SimpleNamespace(to=Tensor.to, numpy=Tensor.numpy, tolist=Tensor.tolist, device=Tensor.device)

    def to(self, *args, copy=False, **kwargs):
        args = (args[0].device, args[0].dtype) if args and isinstance(args[0], Tensor) else args
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return stock.to(self, device)
        out = stock.to(self, dtype or self.dtype, copy=copy)
        return out if device is None or is_cuda(device) == on_device(out) else Move.apply(out, is_cuda(device))

    def numpy(self, **kwargs):
        if on_device(self):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        with torch.utils._python_dispatch._disable_current_modes():
            return stock.numpy(self, **kwargs)

    def tolist(self):
        syncs["tolist"] += on_device(self)
        with torch.utils._python_dispatch._disable_current_modes():
            return stock.tolist(self)

    Tensor.to, Tensor.numpy, Tensor.tolist = to, numpy, tolist
    Tensor.cpu, Tensor.cuda = lambda self: to(self, CPU), lambda self, *args, **kwargs: to(self, CUDA)
    Tensor.pin_memory = lambda self: self
    Tensor.device = property(lambda self: CUDA if on_device(self) else stock.device.__get__(self))
    Tensor.is_cuda = property(on_device)


def _factory(stock, is_method=False):
    def make(*args, device=None, **kwargs):
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "emulated", False) != is_cuda(device):
            raise RuntimeError("Expected a generator of the tensor's device type.")
        if device is None or torch.device(device).type == "meta":
            out = stock(*args, **kwargs, **({"device": device} if device else {}))
            return placed(out, on_device(args[0])) if is_method else out
        out = stock(*args, **kwargs)
        return out.to(device) if out is args[0] else placed(out, is_cuda(device))

    return lambda *args, **kwargs: make(*args or (kwargs.pop("size"),), **kwargs)


class Generator(torch.Generator):
    def __new__(cls, device=CPU):
        generator = super().__new__(cls)
        generator.emulated = is_cuda(device)
        return generator

    def __init__(self, device=CPU):
        pass


def _patch_cuda():
    def cap(fraction, device=None):
        gpu.fraction = fraction
        gpu.fractions.append(fraction)

    def card(device=None):
        return SimpleNamespace(name="Emulated", major=gpu.capability[0], minor=gpu.capability[1], total_memory=8 << 30)

    answers = dict(
        is_available=True, device_count=1, current_device=0, get_arch_list=["sm_75", "sm_80"], is_bf16_supported=True
    )
    answers |= dict(mem_get_info=(8 << 30, 8 << 30), memory_allocated=0, memory_reserved=0, max_memory_allocated=0)
    answers |= dict.fromkeys(
        ["set_device", "empty_cache", "synchronize", "manual_seed_all", "is_current_stream_capturing"]
    )
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.get_device_properties, torch.cuda.get_device_capability = card, lambda device=None: gpu.capability
    torch.cuda.set_per_process_memory_fraction = cap
    torch.cuda.get_per_process_memory_fraction = lambda device=None: gpu.fraction
    torch.cuda.default_generators = (torch.default_generator,)
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.backends.cudnn.is_acceptable = lambda tensor: False
    torch._C._set_mkldnn_enabled(False)


def _attention(stock):
    "Its C++ makes tensors of its own, where their inputs really are."

    def attend(*args, **kwargs):
        (there,) = {on_device(t) for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)}
        args, kwargs = tree_map_only(Tensor, lambda t: Move.apply(t, False), (args, kwargs))
        return Move.apply(stock(*args, **kwargs), there)

    return attend


def emulate():
    "From now on, this process has one GPU."
    defaults.use_cuda = None
    _patch_tensors()
    _patch_cuda()
    for name in FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name)))
    for name in METHODS:
        setattr(Tensor, name, _factory(getattr(Tensor, name), is_method=True))
    torch.Generator = Generator
    torch.nn.functional.scaled_dot_product_attention = _attention(torch.nn.functional.scaled_dot_product_attention)
    Rules().__enter__()
