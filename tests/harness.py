"Real processes for the tests, and the small models that they train."

import gc
import io
import multiprocessing
import os
import random
import runpy
import shlex
import socket
import subprocess
import sys
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import cloudpickle
import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.basics import defaults

from ulmfit_dist.all import clas_dls, clas_learner, lm_dls, lm_learner
from ulmfit_dist.cli import main
from ulmfit_dist.fewshot import teacher_plan

ROOT = Path(__file__).resolve().parents[1]
MICRO = dict(emb_sz=16, n_hid=24, n_layers=2)
CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}

_server = multiprocessing.get_context("forkserver")  # Imports once, and forks from a process that has done nothing else
_server.set_forkserver_preload(
    ["ulmfit_dist.all", "ulmfit_dist.cli", "fastai.text.all", "spacy", "torch._dynamo", "pytest", "hypothesis"]
    + [f"transformers.models.{name}.modeling_{name}" for name in ("auto", "bert", "gpt2", "roberta")]
    + ["transformers.models.auto.tokenization_auto"]
)


def in_full(*cases):
    "The cases of a parametrized test that `make test` leaves to `make test-full`."
    return [pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.full) for case in cases]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _child(payload, env, folder, pipe):
    gc.freeze()  # Or else a collection visits, and so copies, every object that the server imported
    os.environ.update(env)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # As in a script; fastai tokenizes in a pool
    defaults.use_cuda = False
    teacher_plan.SHORT = teacher_plan.LONG = teacher_plan.MULTILINGUAL = "./no/teacher"  # Nothing is downloaded
    torch.set_num_threads(1)
    torch.seed()
    try:
        work, args = cloudpickle.loads(payload)
        outcome = work(*args)
    except BaseException as error:
        outcome = type(error)(*error.args)  # Without what it holds, which may not pickle
        outcome.trace = traceback.format_exc()
    pipe.send_bytes(cloudpickle.dumps(outcome))


class Job:
    "`work(*args)` on `n` processes, with the environment that torchrun would give them."

    def __init__(self, n, work, *args):
        with patch.dict(os.environ, CPU):  # Importing transformers asks CUDA, which must find nothing before a fork
            forkserver.ensure_running()
        for name, module in list(sys.modules.items()):
            if name.startswith("tests."):  # pytest made these names up, so a new process could not import them
                cloudpickle.register_pickle_by_value(module)
        payload, port, self.processes, self.pipes = cloudpickle.dumps((work, args)), free_port(), [], []
        for rank in range(n):
            env = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=n, LOCAL_WORLD_SIZE=n, MASTER_PORT=port)
            env = CPU | {"MASTER_ADDR": "127.0.0.1"} | {name: str(value) for name, value in env.items()}
            ours, theirs = _server.Pipe(duplex=False)
            self.processes.append(_server.Process(target=_child, args=(payload, env, os.getcwd(), theirs)))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join(30)

    def outcomes(self, timeout=180):
        "Each process's result or exception; None for one that died."
        deadline, found = time.monotonic() + timeout, []
        try:
            for pipe in self.pipes:
                assert wait([pipe], max(0, deadline - time.monotonic())), f"A process hangs. Before it: {found}"
                try:
                    found.append(cloudpickle.loads(pipe.recv_bytes()))
                except (EOFError, OSError):
                    found.append(None)
            return found
        finally:
            self.kill()


def on_ranks(n, work, *args):
    "What `work(*args)` returns on each of `n` processes."
    outcomes = (job := Job(n, work, *args)).outcomes()
    traces = [outcome.trace for outcome in outcomes if isinstance(outcome, BaseException)]
    statuses = [process.exitcode for process in job.processes]
    assert not traces and set(statuses) <= {0, -9}, "\n".join([*traces, f"Statuses: {statuses}"])
    return outcomes


def on_the_device(work, n=1):
    "What `work()` returns in a process with an emulated GPU; or in each of `n`, which talk through gloo."

    def emulating():
        import emulated

        if n > 1:
            torch.distributed.init_process_group("gloo")
            os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        emulated.emulate()
        return work()

    found = on_ranks(n, emulating)
    return found if n > 1 else found[0]


def rank():
    return int(os.environ.get("RANK", 0))


def python(*arguments, check=True, timeout=300, env=None):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | CPU | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def run_script(file):
    "Run `file` as `python` would, and give what it said on stderr. For a `Job`, whose processes cost no import."
    sys.argv = [file]
    sys.path.insert(0, os.getcwd())
    with redirect_stderr(said := io.StringIO()):
        runpy.run_path(file, run_name="__main__")
    return said.getvalue()


def cli(line, status=0):
    "Run `ulmfit-dist` in this process, and give its output; or its errors, if it should fail."
    with redirect_stdout(out := io.StringIO()), redirect_stderr(said := io.StringIO()):
        found = main(shlex.split(line) if isinstance(line, str) else line)
    assert found == status, said.getvalue()
    return said.getvalue() if status else out.getvalue()


def cli_until(file, line, step=None):
    "Run a command in a process that dies once `file` exists: at the next batch, or the next of that number."

    def work():
        def one_batch(learn, i, batch):
            if step in (None, i) and Path(file).exists():
                os._exit(9)
            stock(learn, i, batch)

        stock, Learner.one_batch = Learner.one_batch, one_batch
        cli(line)

    assert Job(1, work).outcomes() == [None], "The command ended before it could be killed."


def weather(n=200, seed=0, name="t.csv", flip=False):
    "Write a table of made-up labelled texts."
    rng, words = random.Random(seed), {"up": "sunny mild clear", "down": "foggy bleak damp"}
    rows = [
        (" ".join(rng.choices(f"{words[k]} the day was".split(), k=rng.randint(5, 12))), k) for k in [*words] * (n // 2)
    ]
    rows = [(text, "up" if (label == "up") != flip else "down") for text, label in rows]
    Path(name).write_text("".join(f"{text},{label}\n" for text, label in [("text", "label"), *rows]))
    return rows


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)


class StepLosses(Callback):
    "Each training step's own loss."

    order = 55

    def __init__(self):
        self.seen = []

    def after_batch(self):
        if self.training:
            self.seen.append(float(self.loss.detach()))


def recorded(learn):
    "`learn` as users have it, progress bar and all, with each step's loss kept."
    return learn.add_cb(StepLosses())


def small_lm(corpus, bs=13, seq_len=20, backwards=False, **kwargs):
    return recorded(lm_learner(lm_dls(corpus, bs, seq_len, backwards=backwards), **{"config": MICRO} | kwargs))


def small_classifier(corpus, bs=13, backwards=False, **kwargs):
    options = {"config": MICRO, "seq_len": 16, "max_len": 40} | kwargs
    return recorded(clas_learner(clas_dls(corpus, bs, backwards=backwards), **options))


SMALL = {"lm": small_lm, "classifier": small_classifier}


def steps(learn, n, lr=1e-2):
    "The losses of `n` more training steps, under `distrib_ctx`."
    from fastai.callback.core import CancelFitException

    def stop(cb):
        if cb.train_iter >= n:
            raise CancelFitException

    halt = Callback(after_batch=stop)
    halt.order = 56
    with learn.distrib_ctx():
        learn.fit_one_cycle(n // len(learn.dls.train) + 1, lr, cbs=halt)
    return learn.step_losses.seen[-n:]


def flat(learn):
    "All the model's weights and buffers."
    return torch.cat([t.detach().flatten().double().cpu() for t in learn.model.state_dict().values()])


def gap(a, b):
    a, b = torch.as_tensor(a, dtype=torch.float64), torch.as_tensor(b, dtype=torch.float64)
    assert a.shape == b.shape and a.numel()
    return float((a - b).abs().max())
