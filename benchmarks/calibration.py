"The expected calibration error of the default `fit` on each test set, from 500 labels and the rest as unlabelled text."

from typing import Any

import numpy as np
import pandas as pd
from common import DATA, command, once, work_folder
from lm_encoder import tables

SETS = "custrev", "subj", "trec", "banking77"


def fitted(name: str) -> dict[str, Any]:
    from ulmfit_dist.all import evaluate_bundle

    if name in ("custrev", "subj"):
        train, test = (pd.read_csv(DATA / name / f"{split}.csv", dtype=str) for split in ("train", "test"))
        train = train.sample(frac=1, random_state=0)
    else:
        train, test = tables(name)
    run = work_folder("calibration") / name
    train.assign(label=train.label.where(np.arange(len(train)) < 500)).to_csv(run.with_suffix(".csv"), index=False)
    result = command("fit", run.with_suffix(".csv"), run)
    scores = evaluate_bundle(run, test)
    found = {key: scores[key] for key in ("accuracy", "calibration_error")}
    return found | {
        "teacher": result["teacher"]["way"],
        "folds_that_differed": len(list(run.glob("fold*/calibration"))),
    }


def run() -> dict[str, Any]:
    return {name: once(work_folder("calibration") / f"{name}.json", fitted, name) for name in SETS}
