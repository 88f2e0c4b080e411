"Validating in mid-epoch, logging across restarts, and writing checkpoints behind training."

import json
import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.text.all import Callback
from harness import SMALL, Job, cli, flat, gap, on_ranks, small_lm, steps, weather

from ulmfit_dist.all import Resumable, ValidateEvery, load_bundle
from ulmfit_dist.base.tensors import load_weights
from ulmfit_dist.resume.checkpoint import Checkpoints
from ulmfit_dist.resume.history import read_metrics

pytestmark = pytest.mark.full


def train(corpus, kind, *cbs):
    learn = SMALL[kind](corpus, bs=64, cbs=list(cbs))
    with learn.distrib_ctx():
        learn.fit_one_cycle(2, 1e-3)
    return flat(learn), len(learn.dls.train)


def rows(run):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in read_metrics(run)]


@pytest.mark.parametrize("kind", SMALL)
def test_validating_more_often_changes_no_weight(corpus, kind):
    expected, n = train(corpus, kind)
    assert torch.equal(train(corpus, kind, ValidateEvery(4), Resumable("run"))[0], expected)
    ends = sorted({*range(4, 2 * n, 4), n, 2 * n})
    assert [(row["step"], row["epoch"], "partial" in row) for row in rows("run")] == [
        (step, (step - 1) // n, step % n > 0) for step in ends
    ]


def test_a_stop_before_during_or_after_such_a_validation(corpus):
    def work(run, moment=None):
        def stop(cb):
            if (cb.train_iter, cb.training) == moment:
                os.kill(os.getpid(), signal.SIGTERM)

        return train(corpus, "lm", ValidateEvery(4), Resumable(run), Callback(before_batch=stop))[0]

    def crash(cb):
        if cb.train_iter == 4 and cb.training:
            raise SystemExit(143)

    for moment in (3, True), (4, False):
        assert [outcome.args for outcome in Job(2, work, "run", moment).outcomes()] == [(143,)] * 2
        assert rows("run") == []
    Job(2, lambda: train(corpus, "lm", ValidateEvery(4), Resumable("run"), Callback(before_batch=crash))).outcomes()
    assert len(rows("run")) == 1
    resumed, expected = on_ranks(2, lambda: (work("run"), work("whole")))[0]
    assert torch.equal(resumed, expected) and rows("run") == rows("whole")


def test_patience_and_the_best_model_follow_it():
    weather(200), weather(40, seed=1, name="v.csv", flip=True)
    cli("prepare t.csv c --valid v.csv --workers 0")
    result = json.loads(cli("classify c r --size tiny --bs 8 --epochs 1 --lr 1e-2 --validate-every 2 --patience 2"))
    losses = [row["valid_loss"] for row in rows("r")]
    assert rows("r")[-1]["step"] < 25 and result["valid_loss"] == min(losses) == losses[-3]
    learn = SMALL["classifier"]("c", config=None, size="tiny", seq_len=72, max_len=1440)
    load_weights(learn.model, load_bundle("r").weights)
    texts = learn.dls.valid.texts  # Only the half that chose the epoch counts as learned
    chose = texts.index[np.isin(texts.documents.keys[texts.index], load_bundle("r").trained_on)]
    half = learn.dls.valid.new(replace(learn.dls.valid_ds, texts=replace(texts, index=chose)))
    assert len(chose) == 20 and gap(learn.validate(dl=half)[0], min(losses)) < 1e-5


def logged_steps(kind):
    if kind == "tensorboard":
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

        events = [
            event for file in sorted(Path("r/logs").glob("events*")) for event in EventFileLoader(str(file)).Load()
        ]
        return [(event.step, value.tag) for event in events for value in event.summary.value]
    from wandb.proto.wandb_internal_pb2 import Record

    found = []
    for file in sorted(Path("r/logs/wandb").glob("offline-run-*/*.wandb")):
        data, at, whole = file.read_bytes(), 7, b""
        while at + 7 <= len(data):  # LevelDB's log format
            size, part = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 32768 if -at % 32768 < 7 else 0
            if part in (1, 4):
                history, whole = Record.FromString(whole).history, b""
                found += [(history.step.num, item.key or item.nested_key[0]) for item in history.item]
    return found


@pytest.mark.parametrize("kind", ["tensorboard", "wandb"])
def test_a_log_goes_on_after_a_restart_without_repeats(kind):
    pytest.importorskip(kind)

    def work(crashes):
        from fastai.learner import Learner

        os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HOME=os.getcwd())
        stock = Learner.one_batch
        Learner.one_batch = lambda learn, i, b: 1 / 0 if crashes and (learn.epoch, i) == (1, 3) else stock(learn, i, b)
        cli(f"classify c r --size tiny --bs 8 --epochs 2 --log {kind}")

    weather(60), cli("prepare t.csv c --workers 0")
    assert isinstance(Job(1, work, True).outcomes()[0], ZeroDivisionError)
    on_ranks(2, work, False)
    found = logged_steps(kind)
    assert [step for step, name in found if name == "lr"] == list(range(1, rows("r")[-1]["step"] + 1))
    assert [step for step, name in found if name == "valid_loss"] == [row["step"] for row in rows("r")]


def test_training_goes_on_while_a_checkpoint_is_written(corpus, monkeypatch):
    stock, moved_on, at_three = Checkpoints.save, threading.Event(), []

    def slow(self, *args, **parts):
        assert moved_on.wait(60)
        return stock(self, *args, **parts)

    def watch(cb):
        if cb.train_iter == 3:
            at_three.append(cb.model[0].encoder.weight.detach().clone())
        if cb.train_iter == 4:
            moved_on.set()

    monkeypatch.setattr(Checkpoints, "save", slow)
    steps(small_lm(corpus, cbs=[Resumable("run", 3), Callback(before_batch=watch)]), 5)
    saved = Checkpoints("run").read(Path("run/checkpoints/00000001"), "model")
    assert torch.equal(saved["weights"]["0.encoder.weight"], at_three[0])
