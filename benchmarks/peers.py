"""What a user would choose instead, on the samples of labels that `few_labels` draws, and on one thread.

The peers are installed in an environment of their own, or taken from the Python in $PEERS_PYTHON.
Ours is the run of `few_labels`, exported. PEERS="TF-IDF SetFit:100" runs only those, the second only
with that many labels.
"""

import json
import os
import sys
import venv
from pathlib import Path
from typing import Any

from common import once, work_folder
from few_labels import run_folder, sample, split
from peer_methods import METHODS
from serving import TIMED, output_of

from ulmfit_dist.all import export_onnx

REPEATS = "the sample of labels of seed 0"
HERE = Path(__file__).parent
PEERS = os.environ.get("PEERS", "").split() or list(METHODS)


def peers_python() -> str:
    if given := os.environ.get("PEERS_PYTHON"):
        return given
    if not (environment := work_folder("peers") / "env").exists():
        venv.create(environment, with_pip=True)
        output_of(environment / "bin/pip", "install", "-q", "-r", HERE / "peers-requirements.txt")
    return str(environment / "bin/python")


def peer(method: str, name: str, labels: str) -> dict[str, Any]:
    labelled, _, test = split(name, labels, 0)
    data = json.dumps([list(labelled.text), list(labelled.label), list(test.text), list(test.label)])
    return json.loads(output_of(peers_python(), HERE / "peer_methods.py", method, text=data).splitlines()[-1])


def ours(name: str, labels: str) -> dict[str, Any]:
    trained, test = sample(f"{name}-{labels}", 0), split(name, labels, 0)[2]
    exported = export_onnx(run_folder(name, labels, 0), folder := work_folder("peers") / "export", int8=True)
    seconds, results = json.loads(output_of(sys.executable, "-c", TIMED, folder, text=json.dumps(list(test.text))))
    return dict(
        accuracy=float((test.label == [one["label"] for one in results]).mean()),
        training_seconds=trained.get("cpu_seconds"),
        bytes=exported["bytes"],
        texts_a_second=len(test) / seconds,
    )


def run() -> dict[str, Any]:
    folder, found = work_folder("peers"), {}
    for name in "banking77", "trec":
        for labels in "100", "1000", "all":
            chosen = [one for one in METHODS if one in PEERS or f"{one}:{labels}" in PEERS]
            figures = {one: once(folder / f"{one}-{name}-{labels}.json", peer, one, name, labels) for one in chosen}
            figures["ulmfit_dist"] = once(folder / f"ours-{name}-{labels}.json", ours, name, labels)
            found.setdefault(name, {})[labels] = figures
    return found
