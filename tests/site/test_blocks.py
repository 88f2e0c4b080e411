"""Every block of the manual, taken from the built pages and run as a reader would, in an empty folder.

A block of the class `elsewhere` needs a cluster, a GPU, an account or an install, and only its syntax is checked.
One of the class `downloads` runs in the slow tests.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from harness import ROOT, python

from ulmfit_dist.cli.commands import make_parser

pytestmark = pytest.mark.site
PAGES = [
    re.sub(r"/\d+_", "/", file.relative_to(ROOT / "nbs").with_suffix("").as_posix())
    for file in sorted([*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/tutorials/*.ipynb")])
]
TAUGHT = "tutorials/first_model", "tutorials/few_labels", "evaluating"  # They download a teacher
WITHOUT_BLOCKS = {"coming_from_fastai", "command_line", "formats", "how_it_works", "terms"}


def blocks_of(file):
    "The classes and the text of each block of Python or shell."
    blocks = BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser").select("main pre.sourceCode")
    found = [({*block["class"], *block.code["class"]}, block.text) for block in blocks]
    return [(classes, text) for classes, text in found if classes & {"python", "bash"}]


def check_syntax(classes, text):
    if "python" in classes:
        compile(text, "block", "exec")
        return
    subprocess.run(["bash", "-n"], input=text, text=True, check=True, timeout=30)
    for line in re.findall(r"(?m)^ulmfit-dist (.*)", text):
        make_parser().parse_args(shlex.split(re.split(r" 2?[>|]", line)[0], comments=True))


def run_page(file, left_out):
    blocks = blocks_of(file)
    for classes, text in blocks:
        if classes & left_out:
            check_syntax(classes, text)
    kept = [("python" in classes, text) for classes, text in blocks if not classes & left_out]
    Path("blocks.json").write_text(json.dumps(kept))
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = ROOT / "tests/scripts/blocks.py"
    done = python(script, "blocks.json", *["--apart"] * (file.stem == "reference"), env=path, timeout=1700)
    assert done.stdout.splitlines()[-1] == f"Ran {len(kept)} blocks."
    return blocks


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("page", sorted(set(PAGES) - set(TAUGHT)))
def test_a_pages_blocks_run(site, page):
    blocks = run_page(site / f"{page}.html", {"elsewhere", "downloads"})
    assert bool(blocks) == (page not in WITHOUT_BLOCKS)


@pytest.mark.parametrize("page", TAUGHT)
def test_a_taught_pages_commands_are_valid_and_its_model_beats_the_baselines(site, page):
    for block in blocks_of(site / f"{page}.html"):
        check_syntax(*block)
    text = BeautifulSoup((site / f"{page}.html").read_text(encoding="utf-8"), "html.parser").main.text
    assert "the model beats the best baseline" in text and "loses to" not in text


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("page", [*TAUGHT, "reference"])
def test_the_blocks_that_download(site, page):
    assert run_page(site / f"{page}.html", {"elsewhere"})


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.timeout(1800)
def test_the_front_page_with_its_teacher(site):
    run_page(site / "index.html", {"elsewhere"})
    assert Path("runs/first/teacher").is_dir()
