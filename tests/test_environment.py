"Schedulers, cards and other systems, as far as variables and stand-ins can show them."

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from harness import Job, cli, python, weather

from ulmfit_dist import launch
from ulmfit_dist.all import UlmfitError, lm_dls, lm_learner
from ulmfit_dist.base import devices, environment


@pytest.fixture
def variables(monkeypatch):
    "An environment that the test may change."
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "CUDA" not in name})
    return os.environ


@pytest.fixture
def cards(monkeypatch):
    def have(n):
        monkeypatch.setattr("fastcore.basics.defaults.use_cuda", None)
        monkeypatch.setattr("torch.cuda.device_count", lambda: n)

    return have


STEP = dict(
    PROCID=5,
    LOCALID=1,
    NODEID=1,
    JOB_ID=7,
    STEP_ID=0,
    STEP_NUM_TASKS=6,
    STEP_NODELIST="n[08-09]",
    STEP_TASKS_PER_NODE="4,2",
)


def test_a_task_of_srun_is_a_rank_with_its_own_gpu(variables, cards):
    variables.update({f"SLURM_{name}": str(value) for name, value in STEP.items()})
    environment.adopt_slurm()
    assert (environment.global_rank(), environment.world_size(), environment.local_world_size()) == (5, 6, 2)
    assert environment.master_address()[0] == "n08"
    for visible, index in (1, 0), (2, 1):
        cards(visible)
        assert devices.local_device() == torch.device("cuda", index)


def test_a_batch_script_is_one_process_and_half_a_description_is_refused(variables):
    variables.update(SLURM_NTASKS="4", SLURM_PROCID="0")
    environment.adopt_slurm()
    assert not environment.is_launched()
    variables["SLURM_PROCID"] = "2"
    assert "several SLURM tasks" in cli("lm corpus run", 2)


@pytest.mark.parametrize(
    "visible, asked, chosen", [(None, "2,0", "2,0"), ("2,3,5", "3,5", "3,5"), ("4,5,6", "0,2", "4,6")]
)
def test_gpus_are_numbered_as_by_nvidia_smi(variables, visible, asked, chosen):
    variables.update({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    assert environment.choose_gpus(asked, 3) == 2
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["CUDA_DEVICE_ORDER"]) == (chosen, "PCI_BUS_ID")
    with pytest.raises(UlmfitError, match="--gpus 9"):
        environment.choose_gpus("9", 2)


@pytest.mark.full
def test_a_card_that_is_counted_but_unusable_says_what_to_install(corpus, cards, monkeypatch, variables):
    def too_old(device):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    cards(1)
    monkeypatch.setattr("torch.cuda.get_device_properties", too_old)
    assert "update the NVIDIA driver" in cli(f"lm {corpus.path} run --size tiny", 2)
    (gpu,) = json.loads(cli("doctor --json"))["gpus"]
    assert not gpu["supported"] and "too old" in gpu["remedy"]


def test_loaders_built_before_the_launch_follow_the_rank(corpus, cards, monkeypatch, variables):
    cards(2)
    dls, moves = lm_dls(corpus), []
    variables.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", LOCAL_RANK="1")
    monkeypatch.setattr(devices, "trouble_with", lambda device: None)
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, device: (moves.append(device), self)[1])
    lm_learner(dls, size="tiny")
    assert set(moves) == {torch.device("cuda", 1)}


@pytest.mark.full
def test_preparing_leaves_cuda_to_the_children():
    script = """if True:
        import os, torch
        torch.cuda._device_count_nvml = lambda: 1
        torch._C._cuda_getDeviceCount = lambda: os._exit(3)  # What spoils a fork
        from ulmfit_dist.all import *
        for tok in "spacy", "sentencepiece":
            lm_dls(prepare_corpus(docstrings(per_library=30), tok, tok=tok), bs=4)
        assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ"""
    assert python("-c", script, check=False).returncode == 0


def test_windows_uses_one_process_and_says_why(corpus, monkeypatch, capsys):
    monkeypatch.setattr(environment, "sys", type(sys)("sys"))
    vars(environment.sys).update(platform="win32", stderr=sys.stderr)
    monkeypatch.setattr(launch, "sys", type(sys)("sys"))
    vars(launch.sys).update(platform="win32", executable=sys.executable)
    assert json.loads(cli(f"lm {corpus.path} run --size tiny --epochs 1 --procs 2"))["epoch"] == 0
    Path("job.py").write_text("import os, sys; sys.exit(7 + ('RANK' in os.environ))")
    assert launch.main(["--procs", "2", "job.py"]) == 7 and capsys.readouterr().err.count("Windows has no NCCL") == 2


@pytest.mark.full
def test_macos_spawns_names_the_main_guard_and_mentions_mps(corpus):
    weather(2000)
    Path("unguarded.py").write_text(
        "import sys, types\nfrom ulmfit_dist.base import environment\nfrom ulmfit_dist.corpus import prepare, shards\n"
        "environment.sys = types.SimpleNamespace(platform='darwin', stderr=sys.stderr)\n"
        "shards.SHARD_BYTES = 20_000\n"
        "prepare.prepare_corpus(open('t.csv').read().splitlines(), 'c', workers=2)"
    )
    assert 'if __name__ == "__main__":' in python("unguarded.py", check=False).stderr.splitlines()[-1]

    def work():
        import io

        from torch.backends import mps

        sys.stderr, mps.is_available = io.StringIO(), lambda: True
        devices._mention_mps.cache_clear()
        return lm_dls(corpus).device.type, lm_dls(corpus) and sys.stderr.getvalue().count("(MPS) is not used")

    assert Job(1, work).outcomes() == [("cpu", 1)]


@pytest.mark.parametrize("has_terminal, world_size", [(True, 1), (False, 6)])
def test_the_shell_of_srun_is_one_process_and_an_srun_inside_it_is_not(
    variables, monkeypatch, has_terminal, world_size
):
    step = STEP | dict(PROCID=0, PTY_PORT=45418, TASK_PID=os.getpid())
    variables.update({f"SLURM_{name}": str(value) for name, value in step.items()})
    monkeypatch.setattr("psutil.Process.terminal", lambda process: "/dev/pts/3" if has_terminal else None)
    environment.adopt_slurm()
    assert environment.world_size() == world_size


@pytest.mark.parametrize("flags, procs", [("", 1), ("--bs 256", 4), ("--procs 8", 8), ("--from hf:gpt2", 8)])
def test_lm_starts_no_more_gpus_than_its_batch_can_use(corpus, monkeypatch, flags, procs):
    started = [1]
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setattr("ulmfit_dist.cli.commands.launch", lambda arguments, n: started.append(n) or 0)
    monkeypatch.setattr("ulmfit_dist.recipe.language_model.run_lm", lambda *paths, **options: 0)
    cli(f"lm {corpus.path} run {flags}")
    assert started[-1] == procs
