"""What a banking77 model does after training: its export, its calibration, its explanations and `predict`'s memory.

The models are those of `few_labels`. The export runs on one thread, in a new environment with only its requirements.
"""

import json
import os
import random
import subprocess
import sys
import time
import venv
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
from common import once, work_folder
from few_labels import run_folder, sample, tables

from ulmfit_dist.all import Predictor, evaluate_bundle, export_onnx
from ulmfit_dist.predict.classify import without, words_in

REPEATS = "seed 0; the median of five timings"
ONE_THREAD = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"OMP_NUM_THREADS": "1"}
TIMED = """
import json, sys, time
sys.path.insert(0, sys.argv[1])
from predict import load
model, texts = load(), json.load(sys.stdin)
model.predict(["Hello"])
began = time.perf_counter()
results = model.predict(texts)
print(json.dumps([time.perf_counter() - began, results]))
"""
PEAK = """
import resource, sys
from ulmfit_dist.cli import main
assert main(sys.argv[1:]) == 0
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def output_of(*command: object, text: str = "") -> str:
    return subprocess.check_output(list(map(str, command)), input=text, text=True, env=ONE_THREAD, timeout=3600)


def python_for(folder: Path) -> Path:
    if not (environment := folder.with_name(f"{folder.name}-env")).exists():
        venv.create(environment, with_pip=True)
        output_of(environment / "bin/pip", "install", "-q", "-r", folder / "requirements.txt")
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
        start_seconds=median(starts),
        texts_a_second=median(speeds),
        spread=dict(start_seconds=starts, texts_a_second=speeds),
        accuracy=float(np.mean([one["label"] for one in results] == test.label)),
        labels_changed=sum(a["label"] != b["label"] for a, b in zip(results, expected)),
        largest_gap=max(abs(a["probability"] - b["probability"]) for a, b in zip(results, expected)),
    )


def explanations(bundle: Path, texts: list[str]) -> dict[str, float]:
    "The mean fall of the label's probability without the two heaviest words, and without as many random ones."
    predictor, rng = Predictor(bundle), random.Random(0)
    chosen = {"explained": [[one["word"] for one in predictor.explain(text)[:2]] for text in texts]}
    chosen["random"] = [rng.sample(words_in(text), len(words)) for text, words in zip(texts, chosen["explained"])]
    before = predictor.probabilities(texts)
    falls = {name: before - predictor.probabilities(list(map(without, texts, words))) for name, words in chosen.items()}
    return {name: float(fall[np.arange(len(texts)), before.argmax(1)].mean()) for name, fall in falls.items()}


def predict_memory(bundle: Path, texts: pd.Series, rows: int, folder: Path) -> int:
    texts.sample(rows, replace=True, random_state=0).to_csv(folder / "rows.csv", index_label="id")
    command = "predict", bundle, folder / "rows.csv", "--keep", "id", "--out", folder / "out.csv"
    return int(output_of(sys.executable, "-c", PEAK, *command))


def run() -> dict[str, Any]:
    folder, test = work_folder("serving"), tables("banking77")[1]
    runs = {}
    for labels in "1000", "all":
        sample(f"banking77-{labels}", 0)
        runs[labels] = run_folder("banking77", labels, 0)
    taught, teacher = runs["1000"], runs["1000"] / "teacher"
    memory = {
        rows: once(folder / f"memory-{rows}.json", predict_memory, taught, test.text, rows, folder)
        for rows in (100_000, 1_000_000)
    }
    found = {"predict_memory": memory, "explanations": explanations(taught, list(test.text[::10]))}
    found["calibration_error"] = {name: evaluate_bundle(run, test)["calibration_error"] for name, run in runs.items()}
    exports = {"1,000 labels": once(folder / "plain.json", served, taught, folder / "plain", test, False)}
    python = python_for(folder / "plain")
    exports["1,000 labels, int8"] = once(folder / "int8.json", served, taught, folder / "int8", test, True, python)
    exports["Its teacher"] = once(folder / "teacher.json", served, teacher, folder / "teacher", test, False)
    for name, int8 in ("All labels", False), ("All labels, int8", True):
        exports[name] = once(folder / f"all-{int8}.json", served, runs["all"], folder / "all", test, int8, python)
    return found | {"exports": exports}
