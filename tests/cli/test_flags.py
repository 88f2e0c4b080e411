"Any value of any flag gives a result, or one message that names the flag."

import io
import itertools
import json
import math
import re
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from harness import cli, weather
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ulmfit_dist.cli import main
from ulmfit_dist.cli.commands import make_parser

LINES = {
    "prepare": "prepare t.csv OUT --workers 1",
    "lm": "lm corpus OUT --from lm --epochs 1",
    "classify": "classify corpus OUT --from lm --epochs 1",
    "fit": "fit t.csv OUT --from lm --epochs 1 --lm-epochs 1 --workers 1",
    "predict": "predict classifier t.csv",
    "generate": "generate lm --tokens 3",
}
AWKWARD = ["nan", "inf", "-5", "0", "1", "0.5", "1e300", "1e-300", str(10**30), "", "ü x", "[]", "--"]
PARSERS = make_parser()._subparsers._group_actions[0].choices
FLAGS = [
    (command, action.option_strings[0])
    for command in LINES
    for action in PARSERS[command]._actions
    if action.option_strings and action.nargs != 0
]
PATHS = ("--from", "--like", "--valid", "--pretrain", "--unlabelled")  # A wrong path is named by itself
COUNTS = ("epochs", "--tokens", "--procs", "--workers")  # Large ones are valid, and only take long
folders = itertools.count()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("flags"))
        weather(40)
        cli("prepare t.csv corpus --workers 1")
        cli(["lm", "corpus", "lm", "--epochs", "1", "--config", '{"emb_sz": 4, "n_hid": 4, "n_layers": 2}'])
        cli("classify corpus classifier --from lm --epochs 1")
    return folder


@pytest.fixture(autouse=True)
def _inputs(made, _one_cpu_thread_in_a_scratch_folder):
    shutil.copytree(made, ".", dirs_exist_ok=True)


def check(command, flag, value):
    out = f"out{next(folders)}"
    with redirect_stdout(printed := io.StringIO()), redirect_stderr(said := io.StringIO()):
        status = main([*LINES[command].replace("OUT", out).split(), f"{flag}={value}"])
    message = said.getvalue()
    assert status in (0, 2), (flag, value, message)
    if status == 2:
        assert re.search(f"{flag}(?![\\w-])", "\n".join(message.splitlines()[-2:])) or flag in PATHS, (
            flag,
            value,
            message,
        )
        assert "diverged" in message or not list(Path(out).rglob("checkpoints")), (flag, value, message)
    elif command in ("lm", "classify", "fit"):
        assert math.isfinite(json.loads(printed.getvalue())["train_loss"]), (flag, value)


@pytest.mark.full
@pytest.mark.parametrize("command", LINES)
def test_awkward_values(command):
    own = [flag for name, flag in FLAGS if name == command]
    shared = {flag for name, flag in FLAGS if name in ("prepare", "lm")} if command in ("fit", "classify") else set()
    for flag in own:
        for value in AWKWARD[::4] if flag in shared else AWKWARD:
            check(command, flag, value)


@pytest.mark.full
@settings(max_examples=120, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(FLAGS), st.integers(-2, 3) | st.integers() | st.floats() | st.text("ab1,.-{}:/%é ", max_size=4))
def test_any_value(pair, value):
    command, flag = pair
    if not (flag.endswith(COUNTS) and str(value).strip().isdigit() and int(value) > 1):
        check(command, flag, value)


@pytest.mark.parametrize(
    "start, config, message",
    [
        ("--size tiny", '{"n_layer": 1}', "Did you mean 'n_layers'"),
        ("--size tiny", '{"n_hid": -1}', "n_hid in config"),
        ("--size tiny", '{"weight_p": 1.5}', "weight_p in config"),
        ("--from hf:gpt2 --from-scratch", '{"n_layr": 1}', "Did you mean 'n_layer'"),
        ("--from hf:gpt2 --from-scratch", '{"n_embd": 5, "n_head": 2}', "Could not load"),
    ],
)
def test_a_configuration_is_checked(start, config, message):
    said = cli([*f"lm corpus out {start} --config".split(), config], 2)
    assert message in said and "--config" in said
