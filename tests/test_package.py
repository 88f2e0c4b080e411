"The shape of the package, and what installing it gives."

import ast
import csv
import json
import os
import re
import subprocess
import sys
from functools import cache, partial
from importlib.util import resolve_name
from pathlib import Path

import pytest
from harness import CPU, ROOT, python, wait_until, weather

from ulmfit_dist.all import Corpus, prepare_corpus

CORE = "base corpus data distributed models bundle train resume compat learner".split()
ADAPTERS = "readers hf".split()
APPLICATIONS = "sample lm predict report recipe fewshot fit".split()
ORDER = [*CORE, *ADAPTERS, *APPLICATIONS, "launch", "cli", "all"]


def test_imports_point_down():
    "Imports inside functions count too, so the core can reach an adapter only through the table in base/adapters."
    for file in (ROOT / "ulmfit_dist").rglob("[!_]*.py"):
        parts = file.relative_to(ROOT / "ulmfit_dist").with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                names = [resolve_name("." * node.level + (node.module or ""), ".".join(["ulmfit_dist", *parts[:-1]]))]
            for name in (name for name in names if name.startswith("ulmfit_dist.")):
                assert ORDER.index(name.split(".")[1]) <= ORDER.index(parts[0]), f"{file} imports {name}"


def modules_after(code):
    "The names of the modules that a fresh interpreter has imported once it has run `code`."
    return set(python("-c", f"import sys\n{code}\nprint(*sys.modules)").stdout.splitlines()[-1].split())


def test_the_core_trains_and_saves_a_model_without_any_adapter_or_application(corpus):
    found = modules_after(
        "from ulmfit_dist.data.loaders import lm_dls\nfrom ulmfit_dist.learner import lm_learner\n"
        "from ulmfit_dist.resume.handoff import EncoderHandoff\n"
        f"dls = lm_dls({str(corpus.path)!r})\n"
        "lm_learner(dls, config=dict(emb_sz=8, n_hid=8), micro_bs=32, cbs=EncoderHandoff('bundle')).fit(1)"
    )
    assert {name.split(".")[1] for name in found if name.startswith("ulmfit_dist.")} <= set(CORE)
    assert Path("bundle/bundle.json").exists()


def command_line(line):
    return f"from ulmfit_dist.cli import main\nsys.argv[1:] = {line.split()!r}\nmain()"


def test_prepare_imports_neither_torch_nor_fastai_and_gives_the_same_corpus():
    Path("t.txt").write_text("".join(f"It's SO goooood, No. {n % 7} &amp; more more more\n" for n in range(50)))
    assert not {"torch", "fastai", "sklearn"} & modules_after(command_line("prepare t.txt c"))
    assert Corpus("c").fingerprint == prepare_corpus("t.txt", "same").fingerprint


@pytest.mark.parametrize("line", ["predict . none.csv", "predict none t.csv", "fit t.csv run --epochs 0"])
def test_a_wrong_argument_is_refused_before_anything_large_is_imported(line):
    weather()
    assert not {"torch", "numpy"} & modules_after(command_line(line))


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
