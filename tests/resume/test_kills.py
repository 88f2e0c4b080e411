"A whole fit, with the defaults on, killed again and again."

import json
import os
import random
import time
from pathlib import Path

import pytest
from harness import Job, cli, gap, on_ranks, wait_until

from ulmfit_dist.all import docstrings, load_bundle
from ulmfit_dist.resume.history import read_metrics

pytestmark = pytest.mark.full


def fit(run, flags=""):
    import spacy  # noqa: F401  # So that the kills fall in the work, not in the imports

    Path("started").touch()
    return cli(f"fit texts.csv {run} --teacher none --size tiny {flags}")


def outcome(run):
    stages = [Path(run, "finetune"), Path(run)]
    metrics = [{**row, "seconds": 0} for stage in stages for row in read_metrics(stage)]
    return metrics, [(stage / "bundle/model.safetensors").read_bytes() for stage in stages]


@pytest.mark.parametrize(
    "wanted, flags",
    [(8, "--lm-epochs 3 --epochs 5"), pytest.param(100, "", marks=[pytest.mark.slow, pytest.mark.timeout(1800)])],
)
def test_kills_at_random_moments_change_no_bit(wanted, flags):
    docstrings(per_library=100).to_csv("texts.csv", index=False)
    began = time.monotonic()
    on_ranks(1, fit, "unbroken", flags)
    longest, rng, kills, runs, places = (time.monotonic() - began) / 3, random.Random(0), 0, 0, set()
    while kills < wanted:
        run, result = f"run{(runs := runs + 1)}", None
        while result is None:
            Path("started").unlink(missing_ok=True)
            job = Job(1, fit, run, flags)
            wait_until(Path("started").exists)
            job.processes[0].join(rng.uniform(0, longest) if kills < wanted else 600)
            job.kill()
            (result,) = job.outcomes()
            assert not isinstance(result, BaseException), result.trace
            kills += result is None
            places.add(
                sum(
                    Path(run, name).exists()
                    for name in ("corpora/labelled/corpus.json", "finetune/curves.json", "curves.json")
                )
            )
        assert outcome(run) == outcome("unbroken")
    print(f"{kills} kills in {runs} runs")
    assert wanted < 100 or places == {0, 1, 2, 3}


def test_changing_the_number_of_processes_midway_agrees_up_to_rounding():
    docstrings(per_library=60).to_csv("texts.csv", index=False)
    flags = "--lm-epochs 3 --epochs 3 --lr 1e-3 --save-every 2"

    def until(file):
        from fastai.learner import Learner

        def one_batch(learn, i, batch):
            if i == 3 and Path(file).exists():
                learn.resumable.saver.wait()  # The checkpoint is written behind training, and a disk may be slow
                os._exit(9)
            stock(learn, i, batch)

        stock, Learner.one_batch = Learner.one_batch, one_batch
        fit("run", flags)

    for procs, file in (2, "run/finetune/bundle"), (3, "run/bundle"):
        outcomes = Job(procs, until, file).outcomes()
        assert None in outcomes, outcomes
    found, expected = (json.loads(fit(run, flags)) for run in ("run", "unbroken"))
    assert len(json.loads(Path("run/curves.json").read_text())["restarts"]) == 1
    weights = [load_bundle(run).encoder["encoder.weight"] for run in ("run", "unbroken")]
    print(gap(*weights), found["valid_loss"] - expected["valid_loss"])
    assert 0 < gap(*weights) < 1e-3 and found["valid_loss"] == pytest.approx(expected["valid_loss"], abs=1e-3)
