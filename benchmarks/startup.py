"Small jobs, where imports are most of the work, and the memory of `prepare`, beside release 12942c0."

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from common import command, once, release_folder, work_folder
from prepare_memory import generate
from prepare_memory import measure as peak_of

from ulmfit_dist.sample import tickets

RELEASE = "12942c0"
REPEATS = "the quickest of three runs; one run for the large file"
LARGE = 300e6


def seconds(line: str, release: str | None, status: int = 0) -> float:
    "The processor time of the quickest of three runs of `ulmfit-dist LINE`, which must end with `status`."
    env = os.environ | {"OMP_NUM_THREADS": "1"} | ({"PYTHONPATH": str(release_folder(release))} if release else {})
    times = []
    for turn in range(3):
        arguments = line.format(out=f"out-{time.time_ns()}-{turn}").split()
        before = sum(os.times()[2:4])
        done = subprocess.run(
            [sys.executable, "-P", "-m", "ulmfit_dist.cli", *arguments],
            cwd=work_folder("startup"),
            env=env,
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode != status:
            raise RuntimeError(done.stderr)
        times.append(sum(os.times()[2:4]) - before)
    return min(times)


def large_file(source: Path, release: str | None) -> dict[str, float]:
    "The peak memory and the time of `prepare` with two workers."
    path = f"import sys; sys.path.insert(0, {str(release_folder(release))!r}); " if release else ""
    arguments = ["prepare", str(source), str(source.with_name(f"large-{time.time_ns()}")), "--workers", "2"]
    before = sum(os.times()[2:4])
    code = f"import runpy, sys; sys.argv[1:] = {arguments!r}; runpy.run_module('ulmfit_dist.cli', run_name='__main__')"
    found = peak_of(path + code)
    return found | {"processor": sum(os.times()[2:4]) - before}


def run() -> dict[str, Any]:
    folder = work_folder("startup")
    tickets().to_csv(folder / "small.csv", index=False)
    (folder / "one.txt").write_text("The courier still has not come.\n")
    command("fit", folder / "small.csv", folder / "run", "--teacher", "none", "--epochs", 1, release=RELEASE)
    jobs = {
        "`predict` of one text": ("predict run one.txt", 0),
        "`prepare` of 225 rows": ("prepare small.csv {out}", 0),
        "Refusing a wrong argument": ("predict no-such-run one.txt", 2),
    }
    sides = {"release": RELEASE, "now": None}
    small = {
        name: {side: seconds(line, release, status) for side, release in sides.items()}
        for name, (line, status) in jobs.items()
    }
    generate(folder / "large.txt", LARGE)
    large = {side: once(folder / side, large_file, folder / "large.txt", release) for side, release in sides.items()}
    return {"small": small, "large": large}
