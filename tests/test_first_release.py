"Against the first release itself, taken from git: its names and flags still work."

import json
import shutil
import subprocess

import pytest
from harness import ROOT, python

pytestmark = pytest.mark.full

RELEASE = "ebd733f"
SURFACE = """
import inspect, json, ulmfit_dist.all as public, ulmfit_dist.cli as cli
make_parser = cli.main.__globals__["make_parser"]
commands = make_parser()._subparsers._group_actions[0].choices
flags = {name: list(parser._option_string_actions) for name, parser in commands.items()}
def parameters(value):
    found = inspect.signature(value).parameters.values()
    return [[p.name, p.kind.name, repr(p.default)] for p in found if not p.kind.name.startswith("VAR")]
names = {name: parameters(getattr(public, name)) for name in public.__all__ if name != "UlmfitError"}
print(json.dumps([flags, names]))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    "The environment in which `import ulmfit_dist` gives the release."
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "-C", ROOT, "archive", "-o", folder / "all.tar", RELEASE, "ulmfit_dist"]
    if not shutil.which("git") or subprocess.run(command, capture_output=True, timeout=60).returncode:
        pytest.skip("the history is absent")
    shutil.unpack_archive(folder / "all.tar", folder)
    return {"PYTHONPATH": str(folder)}


def test_every_name_argument_and_flag_is_still_there(release, capsys):
    old_flags, old_names = json.loads(python("-c", SURFACE, env=release).stdout)
    exec(SURFACE, {})
    flags, names = json.loads(capsys.readouterr().out)
    assert "register_family" in names.keys() - old_names.keys()
    for command, old in old_flags.items():
        assert set(old) <= set(flags[command]), command
    for name, old in old_names.items():
        positional = [parameter for parameter in old if parameter[1] != "KEYWORD_ONLY"]
        assert names[name][: len(positional)] == positional and all(parameter in names[name] for parameter in old), name
