"Locks on drives whose `flock` is missing or local to a machine."

import multiprocessing
import os
import signal
import socket
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import wait_until

from ulmfit_dist.base import locks
from ulmfit_dist.base.errors import UlmfitError
from ulmfit_dist.corpus.shards import open_staging_dir
from ulmfit_dist.data.layout import Layout
from ulmfit_dist.resume.folder import sole_writer


@pytest.fixture(autouse=True)
def short_leases_and_no_flock(monkeypatch):
    monkeypatch.setattr(locks, "LEASE", 2.0)
    monkeypatch.setattr(locks, "HEARTBEAT", 0.1)
    monkeypatch.setattr("fcntl.flock", lambda *arguments: None)


def run():
    return sole_writer(Path("run"), Layout())


@contextmanager
def on_another_machine(hold):
    "A process that is inside `hold()`."

    def work():
        socket.gethostname = lambda: "node2"
        with hold():
            Path("holding").touch()
            time.sleep(120)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    try:
        wait_until(Path("holding").exists)
        yield process
    finally:
        process.kill()
        process.join(30)


def test_a_run_is_refused_while_another_machine_has_it_and_taken_once_that_is_dead():
    with on_another_machine(run), pytest.raises(UlmfitError, match="run is in use by process .* on node2"), run():
        pass
    assert os.listdir("run")
    with run():
        pass
    assert not os.listdir("run")


def test_a_job_that_wakes_to_find_its_run_taken_ends():
    with on_another_machine(run) as first:
        os.kill(first.pid, signal.SIGSTOP)
        with run():
            os.kill(first.pid, signal.SIGCONT)
            first.join(30)
            assert first.exitcode == 2


def test_a_lock_that_was_never_written_blocks_nobody():
    Path("lease").touch()
    with locks.locked(Path("lease")):
        assert str(os.getpid()) in Path("lease").read_text()


def test_another_machines_scratch_stays_until_long_after_its_death():
    def scratch_after_a_visit():
        with open_staging_dir(Path("corpus")):
            pass
        return list(Path("corpus").glob(".prepare/run-*"))

    with on_another_machine(lambda: open_staging_dir(Path("corpus"))):
        (scratch,) = scratch_after_a_visit()
    os.utime(scratch / "lease", (0, time.time() - 3600))
    assert not scratch_after_a_visit()
