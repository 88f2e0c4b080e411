"""A GPU that is not there: CPU tensors that say they are on cuda:0.

A storage is on the device if it was made or moved there, or computed from one that is. Mixing the two kinds fails
where CUDA would, and whatever would make the host wait for the device is counted. A copy to the host that does not
wait holds NaN until its event has been waited for. A graph records operator calls and replays them on the same storage.
It cannot be undone, so use it in a process of its own. It has no streams or memory limit, and Triton fails on it.
"""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from fastcore.basics import defaults
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
FACTORIES = "arange empty eye full linspace ones rand randint randn tensor as_tensor zeros".split()
FACTORIES += ["full_like", "zeros_like", "ones_like", "empty_like"]
METHODS = "new_empty new_full new_ones new_tensor new_zeros".split()
INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2")
syncs = Counter()
gpu = SimpleNamespace(capability=(8, 6), fraction=1.0, fractions=[], moving=False, capture=None, replays=0)
gpu.events, gpu.in_flight, gpu.ended_pools = 0, [], []


def leaves(value):
    "What nested lists, tuples and dicts hold. It runs for every operator, for which torch's pytree is too slow."
    if type(value) is dict:
        value = list(value.values())
    if not isinstance(value, (list, tuple)):
        return [value]
    return [leaf for item in value for leaf in leaves(item)]


def map_only(kind, change, value):
    "`value` with `change` applied to each leaf of the type `kind`."
    if type(value) in (list, tuple):
        return type(value)([map_only(kind, change, item) for item in value])
    if type(value) is dict:
        return {name: map_only(kind, change, item) for name, item in value.items()}
    return change(value) if isinstance(value, kind) else value


def wait(kind):
    if gpu.capture:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({kind})")
    syncs[kind] += 1


def on_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "emulated", False)


def placed(tensor, there):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().emulated = there
    return tensor


def is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def _is_half(tensor):
    return tensor.dtype in (torch.float16, torch.bfloat16)


def compute(func, args, kwargs):
    "Products in half precision are summed in fp32, as tensor cores do. A CPU's own are far too slow."
    if func.overloadpacket not in (torch.ops.aten.mm, torch.ops.aten.addmm) or not _is_half(args[0]):
        return func(*args, **kwargs)
    factors = {name: value for name, value in kwargs.items() if name != "out"}
    product = func.overloadpacket(*(t.float() for t in args), **factors)
    return kwargs["out"].copy_(product) if "out" in kwargs else product.type(args[0].dtype)


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, tensors = func.__name__.split(".")[0], [t for t in leaves((args, kwargs)) if isinstance(t, Tensor)]
        run = gpu.capture.record if gpu.capture else compute
        there = [t for t in tensors if on_device(t)]
        if not there or gpu.moving or name == "set_":
            return run(func, args, kwargs or {})
        indices = [t for t in args[1] if t is not None] if name in INDEXING and on_device(args[0]) else []
        here = [t for t in tensors if not on_device(t) and t.ndim and t.numel()]
        if name == "copy_":
            if not on_device(args[0]) or here and (gpu.capture or args[2:] != (True,)):
                wait(name)
            return run(func, args, kwargs or {})
        strays = [t for t in here if not any(t is index for index in indices)]
        if strays or func._schema.is_mutable and isinstance(args[0], Tensor) and not on_device(args[0]):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got cuda:0 and cpu.")
        if here or name in WAITS or name == "index" and any(t.dtype == torch.bool for t in indices):
            wait(name)
        out = run(func, args, kwargs or {})
        for tensor in leaves(out):
            if isinstance(tensor, Tensor):
                placed(tensor, True)
        return out


class Address:
    "Where a tensor lay when a graph was captured. It does not keep the memory, as a real graph would not."

    def __init__(self, tensor):
        self.storage = weakref.ref(tensor.untyped_storage())
        self.place = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.like = torch.ops.aten.empty([0], dtype=tensor.dtype)

    def tensor(self):
        if self.storage() is None:
            raise RuntimeError("CUDA error: a graph uses memory that has been freed")
        return self.like.set_(self.storage(), *self.place)

    def forget(self):
        self.like.set_()


class CUDAGraph:
    "What the host gave an operator, be it a number or a tensor of its own, is baked in."

    def __init__(self):
        self.calls = []
        self.own = {}  # The storages that were made during the capture
        self.undo = {}  # What the others held before it, since a capture computes nothing

    def record(self, func, args, kwargs):
        if kwargs.get("generator") is not None:
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
        with torch._C.DisableTorchFunction():
            given = dict(zip((argument.name for argument in func._schema.arguments), args)) | kwargs
            written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
            if "batch_norm" in func.__name__:  # Its schema does not admit that it updates the running statistics
                written += [given.get("running_mean"), given.get("running_var")]
            for storage in (t.untyped_storage() for t in leaves(written) if isinstance(t, Tensor)):
                if id(storage) not in self.own and id(storage) not in self.undo:
                    self.undo[id(storage)] = storage, storage.clone()
            inputs = map_only(Tensor, lambda t: Address(t) if on_device(t) else t.clone(), (args, kwargs))
            out = compute(func, args, kwargs)
            used = {id(t.untyped_storage()) for t in leaves((args, kwargs)) if isinstance(t, Tensor)}
            made = [t if isinstance(t, Tensor) and id(t.untyped_storage()) not in used else None for t in leaves(out)]
            self.own |= {id(t.untyped_storage()): t.untyped_storage() for t in made if t is not None}
            if any(t is not None for t in made) or written and torch.Tag.inplace_view not in func.tags:
                outputs = [None if t is None else Address(t) for t in made]
                addresses = [leaf for leaf in leaves((inputs, outputs)) if isinstance(leaf, Address)]
                self.calls.append((func, inputs, outputs, addresses, torch.is_grad_enabled()))
        return out

    def replay(self):
        gpu.replays += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for func, inputs, outputs, addresses, with_grad in self.calls:
                with torch.set_grad_enabled(with_grad):  # It decides what an LSTM keeps
                    found = compute(func, *map_only(Address, Address.tensor, inputs))
                for output, value in zip(outputs, leaves(found)):
                    if output is not None:
                        output.tensor().copy_(value)
                for address in addresses:
                    address.forget()


@contextmanager
def graph(captured, pool=None, stream=None, capture_error_mode="global"):
    wait("synchronize")
    random_state = torch.get_rng_state()
    gpu.capture = captured
    try:
        yield
    finally:
        gpu.capture = None
        with _disable_current_modes():
            for storage, before in captured.undo.values():
                storage.copy_(before)
        captured.undo.clear()
        torch.set_rng_state(random_state)


class Event:
    def record(self, stream=None):
        gpu.events += 1
        self.number, self.copies, gpu.in_flight = gpu.events, gpu.in_flight, []

    def synchronize(self):
        if self.number == gpu.events:  # With nothing behind it, the device would stand idle
            wait("event")
        while self.copies:
            Tensor.copy_(*self.copies.pop())


class DefaultGenerator:
    def manual_seed(self, seed):
        if gpu.capture:
            raise RuntimeError("Cannot call CUDAGeneratorImpl::set_current_seed during CUDA graph capture.")
        torch.default_generator.manual_seed(seed)

    clone_state = staticmethod(torch.get_rng_state)
    graphsafe_set_state = staticmethod(torch.set_rng_state)


@contextmanager
def moving():
    gpu.moving = True
    try:
        yield
    finally:
        gpu.moving = False


class Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, there, waits):
        context.there, context.waits = there, waits
        if waits:
            wait("to the device" if there else "to the host")
        with moving():
            return placed(tensor.clone(), there)

    @staticmethod
    def backward(context, grad):
        return Move.apply(grad, not context.there, context.waits), None, None


def _patch_tensors():
    stock = SimpleNamespace(to=Tensor.to, numpy=Tensor.numpy, tolist=Tensor.tolist, device=Tensor.device)

    def to(self, *args, copy=False, **kwargs):
        args = (args[0].device, args[0].dtype) if args and isinstance(args[0], Tensor) else args
        device, dtype, non_blocking, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return stock.to(self, device)
        out = stock.to(self, dtype or self.dtype, copy=copy)
        if device is None or is_cuda(device) == on_device(out):
            return out
        out = Move.apply(out, is_cuda(device), not non_blocking or bool(gpu.capture))
        if non_blocking and not is_cuda(device):
            gpu.in_flight.append((out, out.clone()))
            out.fill_(torch.nan)
        return out

    def numpy(self, **kwargs):
        self = self.cpu() if kwargs.get("force") else self
        if on_device(self):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        with _disable_current_modes():
            return stock.numpy(self, **kwargs)

    def tolist(self):
        if on_device(self):
            wait("tolist")
        with _disable_current_modes():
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
        is_from_meta = isinstance(args[0], Tensor) and args[0].is_meta  # As a transformer is while it loads
        out = stock(*args, **kwargs, **({"device": CPU} if is_from_meta else {}))
        return out.to(device) if out is args[0] or "tensor" in stock.__name__ else placed(out, is_cuda(device))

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
    answers |= dict.fromkeys(["set_device", "empty_cache", "manual_seed_all", "is_current_stream_capturing"])
    answers |= dict(
        Stream=None, current_stream=None, stream=nullcontext(), device=nullcontext(), graph_pool_handle=(0, 1)
    )
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.get_device_properties, torch.cuda.get_device_capability = card, lambda device=None: gpu.capability
    torch.cuda.set_per_process_memory_fraction = cap
    torch.cuda.get_per_process_memory_fraction = lambda device=None: gpu.fraction
    torch._C._cuda_endAllocateToPool = lambda device, pool: gpu.ended_pools.append(pool)
    torch.cuda.default_generators = (DefaultGenerator(),)
    torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.Event = CUDAGraph, graph, Event
    torch.cuda.synchronize = lambda device=None: wait("synchronize")
    torch.cuda.get_rng_state = lambda device=None: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    torch.backends.cudnn.is_acceptable = lambda tensor: False


def _lstm(stock):
    "One call for a whole sequence, as cuDNN's is, and on weights that lie as cuDNN wants them."

    def lstm(x, state, weights, *rest):
        if type(weights[0]) is Tensor and on_device(x):  # A module of torch's would have laid out its own
            laid_out = sorted(weights, key=lambda weight: -weight.ndim)  # All the matrices, and then the biases
            assert all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in zip(laid_out, laid_out[1:]))
        if not _is_half(x):
            return stock(x, state, weights, *rest)
        found = stock(x.float(), [t.float() for t in state], [t.float() for t in weights], *rest)
        return tuple(t.to(x.dtype) for t in found)

    return lstm


def _grouping(stock):
    "Its C++ sees where tensors really are."

    def group(lists, *args):
        device = lists[0][0].device
        return {(device, dtype): found for (_, dtype), found in stock(lists, *args).items()}

    return group


def _attention(stock):
    "Its C++ makes tensors of its own, where their inputs really are."

    def attend(*args, **kwargs):
        (there,) = {on_device(t) for t in leaves((args, kwargs)) if isinstance(t, Tensor)}
        args, kwargs = map_only(Tensor, lambda t: Move.apply(t, False, False), (args, kwargs))
        return Move.apply(stock(*args, **kwargs), there, False)

    return attend


def emulate():
    "From now on, this process has one GPU."
    defaults.use_cuda = None
    with torch.device("meta"):  # Which remembers torch's own factories, and would not know the ones below
        torch.empty(0)
    _patch_tensors()
    _patch_cuda()
    for name in FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name)))
    for name in METHODS:
        setattr(Tensor, name, _factory(getattr(Tensor, name), is_method=True))
    torch.Generator = Generator
    torch.lstm = _lstm(torch.lstm)
    torch._C._group_tensors_by_device_and_dtype = _grouping(torch._C._group_tensors_by_device_and_dtype)
    torch.nn.functional.scaled_dot_product_attention = _attention(torch.nn.functional.scaled_dot_product_attention)
    Rules().__enter__()
