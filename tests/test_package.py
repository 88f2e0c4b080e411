"The shape of the package, and what installing it gives."

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import CPU, ROOT

ORDER = "errors storage corpus sample data bundle train learner schedule selftrain stages recipe review report".split()
ORDER += "launch doctor demo flags cli all".split()


def test_imports_point_down():
    for file in (ROOT / "ulmfit_dist").rglob("[!_]*.py"):
        parts = file.relative_to(ROOT / "ulmfit_dist").with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("ulmfit_dist.")):
                path = (
                    [*parts[: -node.level], *(node.module or "").split(".")]
                    if node.level
                    else node.module.split(".")[1:]
                )
                assert ORDER.index(path[0]) <= ORDER.index(parts[0]), f"{file} imports {node.module}"


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_fresh_environment_runs_the_demo_and_the_launcher(way):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | CPU
        done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=1500)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "env")
    run(
        "env/bin/pip",
        "install",
        "--no-compile",
        next(Path("dist").glob("*.whl")) if way == "wheel" else f"git+file://{ROOT}",
    )
    print(demo := run("env/bin/ulmfit-dist", "demo"))
    accuracy, majority = (float(word.strip("%)")) for word in demo.splitlines()[-1].split() if "%" in word)
    assert accuracy > majority + 20
    Path("text.txt").write_text("".join(f"The cat number {i} sat on mat {i % 7}.\n" for i in range(500)))
    run("env/bin/ulmfit-dist", "prepare", "text.txt", "corpus")
    losses = json.loads(
        run("env/bin/python", "-m", "fastai.launch", "--procs", 2, ROOT / "tests/scripts/train.py", "corpus", "run")
    )
    assert len(losses) > 2 and Path("pid1").exists()
