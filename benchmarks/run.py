"""Run benchmarks and record each in results/NAME.json, or results/cuda/NAME.json on a GPU. The docs read those files.

python benchmarks/run.py [NAME ...]
"""

import importlib
import json
import platform
import re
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
    return f"{device}; torch {version('torch')}, fastai {version('fastai')}"


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"There is no benchmark {unknown.pop()!r}. There are: {', '.join(NAMES)}.")
    for name in names or NAMES:
        figures, machine = importlib.import_module(name).run(), hardware()
        file = HERE / "results" / ("" if "no GPU" in machine else "cuda") / f"{name}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text := json.dumps({"hardware": machine, "figures": figures}, indent=1) + "\n")
        print(name, text)


if __name__ == "__main__":
    main(sys.argv[1:])
