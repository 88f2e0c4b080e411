"""Run benchmarks and record each in results/NAME.json, or results/cuda/NAME.json on a GPU. The docs read those files.

python benchmarks/run.py [NAME ...]
"""

import importlib
import json
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
NAMES = sorted(file.stem for file in HERE.glob("*.py") if "\ndef run(" in file.read_text(encoding="utf-8"))


def hardware() -> str:
    import psutil
    import torch

    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = f"{psutil.cpu_count()} cores of {named[1] if named else platform.processor()}"
    device = f"{torch.cuda.get_device_name()} with {cpu}" if torch.cuda.is_available() else f"{cpu}, no GPU"
    return device


def provenance() -> dict[str, object]:
    "What is being measured, and on what. A commit ends in -dirty if the package has been changed since."

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=HERE.parent, text=True, timeout=60).strip()

    commit = git("rev-parse", "--short", "HEAD") + "-dirty" * bool(git("status", "--porcelain", "ulmfit_dist"))
    versions = {name: version(name) for name in ("torch", "fastai", "transformers", "spacy", "onnxruntime")}
    return {"commit": commit, "hardware": hardware(), "versions": versions}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"There is no benchmark {unknown.pop()!r}. There are: {', '.join(NAMES)}.")
    for name in names or NAMES:
        module, facts = importlib.import_module(name), provenance()
        result = facts | {"repeats": getattr(module, "REPEATS", "one run, from seed 0"), "figures": module.run()}
        file = HERE / "results" / ("" if "no GPU" in hardware() else "cuda") / f"{name}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text := json.dumps(result, indent=1) + "\n")
        print(name, text)


if __name__ == "__main__":
    main(sys.argv[1:])
