"""A step of the base language model (60,000 words, 64 by 72) on two processes, over a slow link.

They run in a network namespace of their own, whose loopback is throttled until a plain all-reduce of the gradient
takes half a step. Free and throttled steps take turns. It needs two idle cores, `unshare`, and iproute2.
"""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil
from common import KEEP_MEMORY, isolated, serve, silent, stock_lm, stock_lm_dls, zipf_corpus

TURNS = int(os.environ.get("TURNS", 3))
NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
REPEATS = "seed 0; the median of three turns"


class Link:
    "The loopback, whose rate rank 0 sets. Every call ends with both processes in step."

    def __init__(self) -> None:
        import torch.distributed as dist

        self.dist = dist

    def throttle(self, rate: float | None) -> float:
        "Bytes a second, or None for no limit. Gives the time."
        self.dist.barrier()
        if self.dist.get_rank() == 0:
            limit = f"tbf rate {rate:.0f}bps burst 1mb latency 2s" if rate else "pfifo limit 10000"
            subprocess.run(f"tc qdisc replace dev lo root {limit}".split(), check=True, timeout=30)
        self.dist.barrier()
        return time.monotonic()

    def all_reduce(self, n_numbers: int, rate: float | None) -> tuple[float, int]:
        "The seconds and the bytes that it takes."
        import torch

        gradient, began, before = torch.zeros(n_numbers), self.throttle(rate), self.carried()
        self.dist.all_reduce(gradient)
        self.dist.barrier()
        return time.monotonic() - began, self.carried() - before

    def carried(self) -> int:
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    def turns(self, steps: Any, rate: Any) -> dict[str, Any]:
        "Time `steps(before_each)`, which calls that before every step and after the last. The first is a warm-up."
        seconds, marks, began = [], [], [0.0]

        def before_each() -> None:
            self.dist.barrier()
            seconds.append(time.monotonic() - began[0])
            marks.append(self.carried())
            began[0] = self.throttle(rate(seconds[2]) if len(seconds) > 2 and len(seconds) % 2 else None)

        steps(before_each)
        self.throttle(None)
        return dict(free=seconds[2::2], throttled=seconds[3::2], bytes=marks[2] - marks[1])


def ours(path: str, **options: Any) -> Any:
    from fastai.text.all import Callback

    from ulmfit_dist.all import lm_dls, lm_learner

    def steps(before_each: Any) -> None:
        learn = silent(lm_learner(lm_dls(path), **options))
        watch = Callback(before_batch=lambda cb: cb.training and before_each(), after_train=lambda cb: before_each())
        with learn.distrib_ctx():
            learn.fit(1, 1e-3, cbs=watch)

    return steps


def plain_ddp(path: str) -> Any:
    "fastai's model in DistributedDataParallel, with fused Adam and 32 rows on each process."
    import torch

    from ulmfit_dist.all import Corpus

    def steps(before_each: Any) -> None:
        dls = stock_lm_dls(Corpus(path), bs=32)
        model = torch.nn.parallel.DistributedDataParallel(stock_lm(dls, "base").model.train())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        for _, (x, y) in zip(range(1 + 2 * TURNS), dls.train):
            before_each()
            logits = model(x.as_subclass(torch.Tensor))[0]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), y.as_subclass(torch.Tensor).flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
        before_each()

    return steps


def measure(path: str) -> dict[str, Any]:
    from ulmfit_dist.all import SampledSoftmax, lm_dls, lm_learner
    from ulmfit_dist.distributed.group import join_group

    join_group()
    link, n_numbers = Link(), sum(p.numel() for p in lm_learner(lm_dls(path)).model.parameters())
    _, plain_bytes = link.all_reduce(n_numbers, None)
    found = {"exact": link.turns(ours(path), lambda step: 2 * plain_bytes / step)}
    rate = 2 * plain_bytes / found["exact"]["free"][0]
    others = {"bf16": ours(path, reduce_precision="bf16"), "fast": ours(path, cbs=SampledSoftmax())}
    for name, steps in (others | {"DistributedDataParallel": plain_ddp(path)}).items():
        found[name] = link.turns(steps, lambda step: rate)
    for one in found.values():
        one["ratio"] = median(slow / free for slow, free in zip(one["throttled"], one["free"]))
    return dict(steps=found, plain_bytes=plain_bytes, plain_seconds=link.all_reduce(n_numbers, rate)[0])


def run() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(zipf_corpus(Path(folder) / "corpus", 60000, (1 + 2 * TURNS) * 4608, 288).path)
        return isolated(__file__, path, procs=2, env=KEEP_MEMORY | {"CUDA_VISIBLE_DEVICES": ""}, under=NAMESPACE)


if __name__ == "__main__":
    serve(measure)
