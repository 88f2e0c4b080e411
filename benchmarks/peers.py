"""What a user would choose instead, on the first sample of 1,000 labels that `few_labels` draws, on one thread.

The peers are installed in an environment of their own, or taken from the Python in $PEERS_PYTHON.
Ours is the default `fit` of `labelling`, exported. PEERS="TF-IDF SetFit" runs only those,
and SETS=trec another set than banking77.
"""

import json
import os
import sys
import venv
from pathlib import Path
from typing import Any

from common import once, work_folder
from few_labels import split
from labelling import default_fit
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


def peer(method: str, name: str) -> dict[str, Any]:
    labelled, _, test = split(name, "1000", 0)
    data = json.dumps([list(labelled.text), list(labelled.label), list(test.text), list(test.label)])
    return json.loads(output_of(peers_python(), HERE / "peer_methods.py", method, text=data).splitlines()[-1])


def ours(name: str) -> dict[str, Any]:
    trained, test = default_fit(name, name), split(name, "1000", 0)[2]
    folder = work_folder("peers") / "export"
    exported = export_onnx(work_folder("labelling") / name, folder, int8=True)
    seconds, results = json.loads(output_of(sys.executable, "-c", TIMED, folder, text=json.dumps(list(test.text))))
    return dict(
        accuracy=float((test.label == [one["label"] for one in results]).mean()),
        training_seconds=trained["seconds"],
        bytes=exported["bytes"],
        texts_a_second=len(test) / seconds,
    )


def run() -> dict[str, Any]:
    folder, found = work_folder("peers"), {}
    for name in os.environ.get("SETS", "banking77").split():
        found[name] = {"ulmfit_dist": once(folder / f"ours-{name}.json", ours, name)}
        found[name] |= {one: once(folder / f"{one}-{name}.json", peer, one, name) for one in PEERS}
    return found
