"`doctor --selftest` passes here, and does not pass a package with a fault in it."

import json
import shutil
from pathlib import Path

import pytest
from harness import ROOT, on_the_device, python

from ulmfit_dist.cli import selftest as trials

pytestmark = pytest.mark.full


def test_it_holds_on_a_cpu_and_names_what_it_skipped():
    done = python("-m", "ulmfit_dist.cli", "doctor", "--selftest", "--json", timeout=580)
    record = json.loads(done.stdout)
    print(done.stderr, record["seconds"])
    skipped = ["Several GPUs over NCCL", "CUDA graphs against eager steps"]
    assert [check["name"] for check in record["checks"] if not check["passed"]] == skipped
    assert len(record["checks"]) == 11 and "Skipped: Several GPUs" in record["verdict"] and record["torch"]


def test_its_trial_of_graphs_replays_both_models():
    found = on_the_device(lambda: trials.graphs())
    # Only a graph's shapes are padded, so its sums round differently. test_graphs.py compares equal shapes to the bit.
    assert found["replayed"] == pytest.approx(found["eager"], rel=1e-6) and min(found["replays"]) > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "file, sound, faulty, failure",
    [
        (
            "distributed/reducer.py",
            "dist.all_reduce(self.carrier, async_op=True)",
            "dist.all_reduce(self.carrier, dist.ReduceOp.MAX, async_op=True)",
            "One process against 2",
        ),
        ("resume/snapshot.py", 'load_optimizer(learn, saved["opt"], ', "dict(", "Kill and resume"),
    ],
)
def test_a_planted_fault_fails_it(file, sound, faulty, failure):
    source = Path(shutil.copytree(ROOT / "ulmfit_dist", "planted/ulmfit_dist"), file)
    assert source.read_text().count(sound) == 1
    source.write_text(source.read_text().replace(sound, faulty))
    env = {"PYTHONPATH": str(Path("planted").absolute())}
    done = python("-m", "ulmfit_dist.cli", "doctor", "--selftest", env=env, check=False, timeout=580)
    assert done.returncode == 1 and done.stdout.splitlines()[-1].startswith(f"Failed: {failure}")
