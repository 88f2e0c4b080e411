"The shape of the package, and what installing it gives."

import ast
import csv
import json
import os
import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
from harness import CPU, ROOT, wait_until, weather

ORDER = "errors environment progress storage locks options devices corpus sample tensors data distributed".split()
ORDER += "models bundle predict train resume compat learner lm encoder report recipe launch cli all".split()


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


STOCK = """
from fastai.text.all import *
dls = TextDataLoaders.from_df(pd.read_csv("reviews.csv"), text_col="text", label_col="label", bs=8)
text_classifier_learner(dls, AWD_LSTM, config=dict(emb_sz=8, n_hid=8, n_layers=2), pretrained=False).fit(1)
"""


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
    Path("tutorial.ipynb").write_text(json.dumps(notebook))
    run_in(folder, "pip", "install", "--no-compile", "nbclient", "ipykernel", next(folder.glob("*.whl")))
    run_in(folder, "jupyter-execute", "--inplace", "tutorial.ipynb")
    cells = json.loads(Path("tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_unconstrained_install_runs_the_readme_the_demo_and_a_stock_script(installed, way):
    run = partial(run_in, installed(way))
    print(run("pip", "list", "--format", "freeze").split())
    weather(40, name="labelled.csv")
    command = re.search(r"^ulmfit-dist fit [^#\n]*", (ROOT / "README.md").read_text(encoding="utf-8"), re.MULTILINE)[0]
    assert json.loads(run(*command.split()))["bundle"] == "runs/first/bundle"
    assert "valid_loss" in run("python", "-c", STOCK)
    print(demo := run("ulmfit-dist", "demo"))
    accuracy, majority = (float(word.strip("%)")) for word in demo.splitlines()[-1].split() if "%" in word)
    assert accuracy > majority + 20
    Path("text.txt").write_text("".join(f"The cat number {i} sat on mat {i % 7}.\n" for i in range(500)))
    run("ulmfit-dist", "prepare", "text.txt", "corpus")
    out = run("python", "-m", "fastai.launch", "--procs", 2, ROOT / "tests/scripts/train.py", "corpus", "run")
    losses = json.loads(out.splitlines()[-1])
    assert len(losses) > 2 and Path("pid1").exists()


@pytest.mark.slow
@pytest.mark.realdata
@pytest.mark.timeout(3000)
def test_banking77_from_a_wheel_on_two_processes_with_a_kill(installed, data):
    folder, (train, test) = (
        installed("wheel"),
        (next((data / "banking77").glob(f"{name}.csv*")) for name in ("train", "test")),
    )
    command = [folder / "bin/ulmfit-dist", "fit", train, "run", "--size", "tiny", "--procs", "2"]
    with subprocess.Popen(command, env=os.environ | CPU, stderr=subprocess.DEVNULL) as first:
        try:
            wait_until(lambda: len(list(Path("run/finetune/checkpoints").glob("0*"))) > 1, 900)
        finally:
            first.kill()
    print(run_in(folder, *command))
    guesses = [json.loads(line)["label"] for line in run_in(folder, "ulmfit-dist", "predict", "run", test).splitlines()]
    with open(test, newline="", encoding="utf-8") as file:
        right = [guess == row["category"] for guess, row in zip(guesses, csv.DictReader(file), strict=True)]
    print(f"Test accuracy: {sum(right) / len(right):.2%}")
    assert sum(right) / len(right) >= 0.9 and json.loads(Path("run/finetune/curves.json").read_text())["restarts"]


def test_the_readmes_figures_are_the_recorded_ones(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from figures import headline

    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").replace("’", "'").split())
    rows = headline().data.replace("](", "](nbs/").splitlines()[2:]
    assert rows and [row for row in rows if row not in readme] == [], "Run make readme."
