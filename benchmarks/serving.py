"""What a banking77 model does after training: its export, and its calibration.

The model is the default `fit` of `labelling`.
The export runs on one thread, in a new environment with only its requirements.
"""

import json
import os
import subprocess
import time
import venv
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from common import once, work_folder
from few_labels import tables
from labelling import default_fit

from ulmfit_dist.all import Predictor, evaluate_bundle, export_onnx

REPEATS = "seed 0; the median of five timings"
ONE_THREAD = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"OMP_NUM_THREADS": "1"}
TIMED = """
import json, sys, time
sys.path.insert(0, sys.argv[1])
from predict import load
model, texts = load(), json.load(sys.stdin)
model.predict(["Hello"])
began = time.process_time()
results = model.predict(texts)
print(json.dumps([time.process_time() - began, results]))
"""


def output_of(*command: object, text: str = "") -> str:
    return subprocess.check_output(list(map(str, command)), input=text, text=True, env=ONE_THREAD, timeout=3600)


def python_for(folder: Path) -> Path:
    if not (environment := folder.with_name(f"{folder.name}-env")).exists():
        venv.create(environment, with_pip=True)
        output_of(environment / "bin/pip", "install", "-q", "--no-deps", "-r", folder / "requirements.txt")
    return environment / "bin/python"


def served(bundle: Path, folder: Path, test: pd.DataFrame, int8: bool, python: Path | None = None) -> dict[str, Any]:
    "Each timing is of a new process, which has seen none of the texts."
    size = export_onnx(bundle, folder, int8)["bytes"]
    python, starts, speeds = python or python_for(folder), [], []
    for _ in range(5):
        began = time.perf_counter()
        output_of(python, folder / "predict.py", text="Where is my card?\n")
        starts.append(time.perf_counter() - began)
        seconds, results = json.loads(output_of(python, "-c", TIMED, folder, text=json.dumps(list(test.text))))
        speeds.append(len(test) / seconds)
    expected = Predictor(bundle).predict(test.text)
    return dict(
        bytes=size,
        environment_bytes=sum(file.stat().st_size for file in python.parents[1].glob("lib/**/*") if file.is_file()),
        start_seconds=median(starts),
        texts_a_second=median(speeds),
        spread=dict(start_seconds=starts, texts_a_second=speeds),
        accuracy=float(np.mean([one["label"] for one in results] == test.label)),
        labels_changed=sum(a["label"] != b["label"] for a, b in zip(results, expected)),
        largest_gap=max(abs(a["probability"] - b["probability"]) for a, b in zip(results, expected)),
    )


def run() -> dict[str, Any]:
    folder, test = work_folder("serving"), tables("banking77")[1]
    default_fit("banking77", "banking77")
    taught = work_folder("labelling") / "banking77"
    exports = {"`export`": once(folder / "plain.json", served, taught, folder / "plain", test, False)}
    python = python_for(folder / "plain")
    exports["`export --int8`"] = once(folder / "int8.json", served, taught, folder / "int8", test, True, python)
    teacher = taught / "teacher"
    exports["Its teacher"] = once(folder / "teacher.json", served, teacher, folder / "teacher", test, False, python)
    return {"calibration_error": evaluate_bundle(taught, test)["calibration_error"], "exports": exports}
