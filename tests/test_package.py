"The shape of the package, and what installing it gives."

import ast
import json
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
from harness import CPU, ROOT

ORDER = "errors environment storage options devices corpus sample tensors data parallel models bundle predict".split()
ORDER += "train resume compat learner report recipe launch cli all".split()
KEPT_FOR_EXPORTS = [("bundle", "causal"), ("train", "handoff"), ("train", "history"), ("train", "resume")]


def test_imports_point_down():
    for file in (ROOT / "ulmfit_dist").rglob("[!_]*.py"):
        parts = file.relative_to(ROOT / "ulmfit_dist").with_suffix("").parts
        for node in [] if parts in KEPT_FOR_EXPORTS else ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("ulmfit_dist.")):
                path = (
                    [*parts[: -node.level], *(node.module or "").split(".")]
                    if node.level
                    else node.module.split(".")[1:]
                )
                assert ORDER.index(path[0]) <= ORDER.index(parts[0]), f"{file} imports {node.module}"


def run_in(folder, *command):
    "Run `command` with the environment in `folder` activated."
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | CPU
    env["PATH"] = f"{folder / 'bin'}{os.pathsep}{os.defpath}"
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    "Gives a fresh environment that has the package from a wheel, or from git."

    @cache
    def install(way):
        folder = tmp_path_factory.mktemp(way)
        run_in(folder, sys.executable, "-m", "venv", folder)
        if way == "wheel":
            run_in(folder, sys.executable, "-m", "build", "--outdir", folder, ROOT)
        run_in(folder, "pip", "install", "--no-compile", next(folder.glob("*.whl"), f"git+file://{ROOT}"))
        return folder

    return install


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("tutorial", sorted((ROOT / "nbs/tutorials").glob("*.ipynb")), ids=lambda file: file.stem)
def test_a_tutorial_works_as_its_page_shows_it(installed, tutorial):
    folder, notebook = installed("wheel"), json.loads(tutorial.read_text(encoding="utf-8"))
    notebook["cells"] = [cell for cell in notebook["cells"] if "| hide" not in "".join(cell["source"])]
    Path("tutorial.ipynb").write_text(text := json.dumps(notebook))
    extra = "[transformers]" * ("pip install '.[transformers]'" in text)
    run_in(folder, "pip", "install", "--no-compile", "nbclient", "ipykernel", f"{next(folder.glob('*.whl'))}{extra}")
    run_in(folder, "jupyter-execute", "--inplace", "tutorial.ipynb")
    cells = json.loads(Path("tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_fresh_environment_runs_the_demo_and_the_launcher(installed, way):
    run = partial(run_in, installed(way))
    print(demo := run("ulmfit-dist", "demo"))
    accuracy, majority = (float(word.strip("%)")) for word in demo.splitlines()[-1].split() if "%" in word)
    assert accuracy > majority + 20
    Path("text.txt").write_text("".join(f"The cat number {i} sat on mat {i % 7}.\n" for i in range(500)))
    run("ulmfit-dist", "prepare", "text.txt", "corpus")
    losses = json.loads(
        run("python", "-m", "fastai.launch", "--procs", 2, ROOT / "tests/scripts/train.py", "corpus", "run")
    )
    assert len(losses) > 2 and Path("pid1").exists()
