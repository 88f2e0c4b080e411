"Real launchers: ours, torchrun on two nodes, accelerate, and a notebook's."

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from fastai.text.all import Callback
from harness import CPU, ROOT, Job, free_port, gap, python, rank, small_lm, steps, wait_until

from ulmfit_dist.distributed import watchdog
from ulmfit_dist.distributed.group import join_group, on_main

pytestmark = pytest.mark.full

TRAIN = ROOT / "tests" / "scripts" / "train.py"
LAUNCH = ["-m", "fastai.launch", "--procs", 2]


def losses_in(output):
    return json.loads(output.strip().splitlines()[-1])


@pytest.fixture(scope="module")
def alone(corpus):
    "What the script prints on one process."
    learn, seen = small_lm(corpus, 37, 30), []
    learn.fit_one_cycle(1, 1e-2, cbs=Callback(after_batch=lambda cb: seen.append(float(cb.loss))))
    return seen


@contextmanager
def started(*command, prefix=(), cwd="."):
    command = [*prefix, sys.executable, *map(str, command)]
    options = dict(env=os.environ | CPU, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=cwd)
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def no_orphans():
    def gone(pid):
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    pids = [int(file.read_text()) for file in Path().rglob("pid?")]
    wait_until(lambda: all(map(gone, pids)), 20)
    return len(pids) == 2


def test_arguments_pass_through_and_a_failure_gives_its_status():
    Path("job.py").write_text(
        "import os, sys, time\n"
        "if os.environ['RANK'] == '0': time.sleep(200)\n"
        "print(os.environ['WORLD_SIZE'], sys.argv[1:]); sys.exit(7)"
    )
    done = python(*LAUNCH, "job.py", "--procs", "9", "--", "two words", "-h", check=False, timeout=100)
    assert (done.returncode, done.stdout) == (7, "2 ['--procs', '9', '--', 'two words', '-h']\n")
    assert "Traceback" not in done.stderr
    missing = python("-m", "ulmfit_dist.launch", "nothing.py", check=False)
    assert missing.returncode == 2 and "there is no script at nothing.py" in missing.stderr


def test_signals_pass_through_and_the_run_goes_on(corpus, alone):
    with started(*LAUNCH, TRAIN, corpus.path, "run", "slow") as launcher:
        wait_until(lambda: Path("waiting0").exists() and Path("waiting1").exists())
        for number in signal.SIGUSR1, signal.SIGTERM:
            launcher.send_signal(number)
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(1.5)
        Path("go").touch()
        said = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 143 and "Saved to" in said and "Traceback" not in said and no_orphans()
    assert gap(losses_in(python(*LAUNCH, TRAIN, corpus.path, "run").stdout), alone[4:]) < 1e-4


def test_a_killed_launcher_leaves_no_orphan(corpus):
    with started(*LAUNCH, TRAIN, corpus.path, "run", "slow") as launcher:
        wait_until(lambda: Path("waiting0").exists() and Path("waiting1").exists())
        launcher.kill()
        assert no_orphans()


def test_accelerate_launch(corpus, alone):
    launch = [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        2,
        "--main_process_port",
        free_port(),
    ]
    assert gap(losses_in(python(*launch, TRAIN, corpus.path, "run").stdout), alone) < 1e-4


@pytest.fixture
def machines():
    "The first machine's address and a command prefix for each of two: network namespaces if allowed, or loopback."
    names = [f"ud{uuid.uuid4().hex[:8]}{i}" for i in range(2)]
    lines = [f"netns add {name}" for name in names]
    lines.append(f"link add eth0 netns {names[0]} type veth peer name eth0 netns {names[1]}")
    for i, name in enumerate(names, 1):
        lines += [
            f"-n {name} {line}" for line in (f"addr add 10.77.0.{i}/24 dev eth0", "link set eth0 up", "link set lo up")
        ]

    def ip(line):
        return (
            shutil.which("ip")
            and subprocess.run(["ip", *line.split()], capture_output=True, timeout=30).returncode == 0
        )

    try:
        made = all(map(ip, lines))
        print("network namespaces" if made else "loopback")
        yield ("10.77.0.1", [["ip", "netns", "exec", name] for name in names]) if made else ("127.0.0.1", [[], []])
    finally:
        for name in names:
            ip(f"netns del {name}")


def two_nodes(machines, corpus, *fault):
    "Each node's status, output and errors. Each has a folder and a copy of the corpus to itself."
    (address, prefixes), port = machines, free_port()
    for node in range(2):
        shutil.copytree(corpus.path, f"node{node}/corpus")
    torchrun = ["-m", "torch.distributed.run", "--nnodes", 2, "--master-addr", address, "--master-port", port]
    with (
        started(*torchrun, "--node-rank", 0, TRAIN, "corpus", "run", *fault, prefix=prefixes[0], cwd="node0") as first,
        started(*torchrun, "--node-rank", 1, TRAIN, "corpus", "run", *fault, prefix=prefixes[1], cwd="node1") as second,
    ):
        wait_until(lambda: Path("node1/pid1").exists() or second.poll() is not None, 200)
        return [(*node.communicate(timeout=60), node.returncode) for node in (first, second)]


def test_two_nodes_without_a_shared_disk(machines, corpus, alone):
    (out, said, status), (_, _, other_status) = two_nodes(machines, corpus)
    assert (status, other_status) == (0, 0), said
    print(gap(losses_in(out), alone))
    assert gap(losses_in(out), alone) < 1e-4
    assert len({Path(f"node{node}/run/bundle/model.safetensors").read_bytes() for node in range(2)}) == 1


@pytest.mark.parametrize("fault", ["raise", "early", pytest.param("SIGKILL", marks=pytest.mark.slow)])
def test_a_failing_node_ends_the_other(machines, corpus, fault):
    (_, heard, status), (_, said, other_status) = two_nodes(machines, corpus, fault)
    assert status and other_status and no_orphans()
    assert ("The second rank's own error" if fault != "SIGKILL" else "SIGKILL") in said
    assert fault != "early" or "rank 1 failed with RuntimeError: The second rank's own error" in heard


def test_a_frozen_rank_is_noticed(corpus):
    def work():
        watchdog.SILENCE = 3.0
        freeze = Callback(after_batch=lambda cb: rank() and os.kill(os.getpid(), signal.SIGSTOP))
        steps(small_lm(corpus, cbs=freeze), 5)

    job = Job(2, work)
    job.processes[0].join(150)
    status = job.processes[0].exitcode
    job.kill()
    assert status == 1


def test_a_rank_that_is_stuck_but_beats_is_noticed(corpus):
    def work():
        os.environ["ULMFIT_DIST_TIMEOUT"] = "3"
        sys.stderr = open(f"said{rank()}", "w")
        steps(small_lm(corpus, cbs=Callback(after_batch=lambda cb: rank() and wait_until(lambda: False))), 5)

    job = Job(2, work)
    job.processes[0].join(100)
    status = job.processes[0].exitcode
    job.kill()
    assert status == 1 and "raise ULMFIT_DIST_TIMEOUT" in Path("said0").read_text()


def test_a_failing_rank_never_waits_to_destroy_the_group(corpus):
    hanging = (
        "import runpy, time, torch\ntorch.distributed.destroy_process_group = lambda: "
        f"time.sleep(999)\nrunpy.run_path('{TRAIN}')"
    )
    Path("job.py").write_text(hanging)
    done = python(*LAUNCH, "job.py", corpus.path, "run", "raise", check=False, timeout=120)
    assert done.returncode == 1 and "The second rank's own error" in done.stderr


def test_any_exception_on_rank_0_reaches_every_rank():
    class Odd(Exception):
        pass

    def work():
        def fail(error):
            raise error

        seen = []
        for error in KeyError("lost"), Odd("cannot be pickled"):
            try:
                on_main(join_group(), lambda error=error: fail(error))
            except Exception as caught:
                seen.append(f"{type(caught).__name__}: {caught}")
        return seen

    first, second = Job(2, work).outcomes(60)
    assert first[0] == second[0] == "KeyError: 'lost'" and first[1] in second[1]


def test_the_tasks_of_a_plain_srun_share_one_job(corpus, alone, monkeypatch):
    step = dict(NODEID=0, JOB_ID=1, STEP_ID=0, STEP_NUM_TASKS=2, STEP_NODELIST="here", STEP_TASKS_PER_NODE=2)
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    tasks = [
        ["env", *(f"SLURM_{name}={value}" for name, value in (step | dict(PROCID=i, LOCALID=i)).items())]
        for i in range(2)
    ]
    with (
        started(TRAIN, corpus.path, "run", prefix=tasks[0]) as first,
        started(TRAIN, corpus.path, "run", prefix=tasks[1]) as second,
    ):
        (out, said), _ = (task.communicate(timeout=200) for task in (first, second))
    assert (
        (first.returncode, second.returncode) == (0, 0)
        and "2 process(es)" in said
        and gap(losses_in(out), alone) < 1e-4
    )


def test_notebook_launcher_in_a_real_kernel(alone, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    cells = [
        "from fastai.text.all import *\nfrom ulmfit_dist.all import *\nfrom accelerate import notebook_launcher",
        "corpus = prepare_corpus(docstrings(), 'corpus', valid_pct=0.15)\ndls = lm_dls(corpus, bs=37, seq_len=30)",
        "def train():\n"
        "    seen, config = [], dict(emb_sz=16, n_hid=24, n_layers=2)\n"
        "    learn = lm_learner(dls, config=config, cbs=Callback(after_batch=lambda cb: seen.append(float(cb.loss))))\n"
        "    with learn.distrib_ctx(in_notebook=True, sync_bn=False):\n"
        "        learn.fit_one_cycle(1, 1e-2)\n"
        "    Path(f'losses{rank_distrib()}of{num_distrib()}').write_text(json.dumps(seen))",
        f"notebook_launcher(train, num_processes=2, use_port='{free_port()}')",
    ]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=200, kernel_name="python3").execute()
    assert all(gap(json.loads(Path(f"losses{rank}of2").read_text()), alone) < 1e-4 for rank in range(2))


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_over_nccl(corpus):
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"), "NVIDIA_TF32_OVERRIDE": "0"}
    one, two = (python(*LAUNCH[:3], n, TRAIN, corpus.path, f"run{n}", env=env).stdout for n in (1, 2))
    assert gap(losses_in(two), losses_in(one)) < 1e-4
