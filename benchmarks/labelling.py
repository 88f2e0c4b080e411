"""The time of `fit`, `suggest` and `audit` on banking77 with 1,000 labels, and what `audit` and `--from` achieve.

Each is a command in a new process on one thread, timed by its processor time with imports. The yardstick is embedding
the 10,003 texts with plain transformers, without imports and in batches of similar length.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import isolated, once, serve, work_folder
from few_labels import split

from ulmfit_dist.base.storage import folder_size

REPEATS = "the sample of labels of seed 0; three samples for audit"


def measure() -> float:
    from peer_methods import embedder

    labelled, unlabelled, _ = split("banking77", "1000", 0)
    embed = embedder()
    began = time.process_time()
    embed([*labelled.text, *unlabelled])
    return time.process_time() - began


def command(*arguments: object) -> dict[str, Any]:
    "The processor `seconds`, the `peak` memory and the `lines` of one command."
    line = ["timeout", "3600", sys.executable, "-m", "ulmfit_dist.cli", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        lines = [json.loads(one) for one in process.stdout]
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, line
    return dict(seconds=usage.ru_utime + usage.ru_stime, peak=usage.ru_maxrss * 1024, lines=lines)


def table_of(name: str, seed: int = 0, n_wrong: int = 0, copies: int = 1) -> Path:
    "1,000 labelled rows, of which the first `n_wrong` have another class, and the pool."
    labelled, unlabelled, _ = split(name, "1000", seed)
    rng, classes = np.random.default_rng(seed), sorted(set(labelled.label))
    labels = [
        rng.choice([c for c in classes if c != one]) if n < n_wrong else one for n, one in enumerate(labelled.label)
    ]
    unlabelled += [f"{text} ({n})" for n in range(1, copies) for text in (*labelled.text, *unlabelled)]
    frame = pd.DataFrame(
        {"text": [*labelled.text, *unlabelled], "label": pd.Series(labels)}, range(1000 + len(unlabelled))
    )
    file = work_folder("labelling") / f"{name}-{seed}-{n_wrong}-{copies}.csv"
    frame.to_csv(file, index_label="id")
    return file


def default_fit(name: str, run: str, *flags: object, n_wrong: int = 0) -> dict[str, Any]:
    def work() -> dict[str, Any]:
        from ulmfit_dist.all import predict_texts

        seconds = command("fit", table_of(name, n_wrong=n_wrong), folder, *flags)["seconds"]
        test = split(name, "1000", 0)[2]
        accuracy = float(np.mean([one["label"] for one in predict_texts(folder, test.text)] == test.label))
        return dict(seconds=seconds, bytes=folder_size(folder), accuracy=accuracy)

    folder = work_folder("labelling") / run
    return once(folder.with_suffix(".json"), work)


def twice(name: str, copies: int = 1) -> list[dict[str, Any]]:
    run = work_folder("labelling") / f"{name}-{copies}"
    calls = [command(name, table_of("banking77", copies=copies), run) for _ in range(2)]
    return [{key: call[key] for key in ("seconds", "peak")} for call in calls]


def wrong_labels_found(seed: int) -> int:
    lines = command("audit", table_of("banking77", seed, n_wrong=50), work_folder("labelling") / "audit-1", "-n", 50)
    return sum(int(line["id"]) < 50 for line in lines["lines"])


def run() -> dict[str, Any]:
    folder = work_folder("labelling")
    found = {"embedding_seconds": once(folder / "embedding.json", isolated, __file__)}
    found["fit"] = default_fit("banking77", "banking77")
    found["fit in fp32"] = default_fit("banking77", "fp32", "--precision", "fp32")
    found["fit with 8 other labels, --from that"] = default_fit(
        "banking77", "from", "--from", folder / "banking77", n_wrong=8
    )
    found |= {name: once(folder / f"{name}.json", twice, name) for name in ("suggest", "audit")}
    found["suggest, ten times the pool"] = once(folder / "ten.json", twice, "suggest", 10)
    return found | {"wrong_labels_found": [once(folder / f"wrong-{n}.json", wrong_labels_found, n) for n in range(3)]}


if __name__ == "__main__":
    serve(measure)
