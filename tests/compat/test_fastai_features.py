"The rest of fastai, on real processes."

import io
import os
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.test_utils import synth_learner
from fastai.text.all import (
    Callback,
    CSVLogger,
    EarlyStoppingCallback,
    GradientAccumulation,
    ReduceLROnPlateau,
    SaveModelCallback,
    TerminateOnNaNCallback,
    load_learner,
    ranger,
    set_seed,
)
from harness import SMALL, Job, flat, gap, on_ranks, python, rank, small_classifier, small_lm, steps

from ulmfit_dist.all import ChunkedLoss, Corpus, UlmfitError
from ulmfit_dist.distributed.context import StepContext

pytestmark = pytest.mark.full

kinds = pytest.mark.parametrize("kind", SMALL)


def same(values):
    return all(torch.equal(value, values[0]) if torch.is_tensor(value) else value == values[0] for value in values)


@kinds
@pytest.mark.filterwarnings("ignore:load_learner")
def test_rank_0_alone_predicts_and_exports(corpus, kind):
    shutil.copytree(corpus.path, "mine")

    def work():
        learn = SMALL[kind](Corpus("mine"))
        with learn.distrib_ctx():
            steps(learn, 5)
            if rank() == 0:
                learn.get_preds()
                learn.show_results(max_n=2)
                learn.export("model.pkl")
                set_seed(0)
                return learn.predict("Close the socket.")
        return None

    expected, _ = on_ranks(2, work)
    shutil.rmtree("mine")
    exported = load_learner("model.pkl")
    set_seed(0)
    found = exported.predict("Close the socket.")
    assert found == expected if kind == "lm" else found[0] == expected[0] and gap(found[2], expected[2]) < 1e-6
    assert str(Path("mine").absolute()).encode() not in Path("model.pkl").read_bytes()


@kinds
def test_lr_find_agrees_and_leaves_no_trace(corpus, kind):
    def work(search):
        learn, suggestion = SMALL[kind](corpus), None
        steps(learn, 3)
        before = flat(learn)
        if search:
            with learn.distrib_ctx():
                suggestion = learn.lr_find(num_it=30, end_lr=1, show_plot=False).valley
        assert torch.equal(flat(learn), before)
        return suggestion, steps(learn, 4, 1e-3)

    results = on_ranks(2, work, True)
    assert same(results) and results[0][0] == pytest.approx(work(True)[0])
    assert results[0][1] == on_ranks(2, work, False)[0][1]


@kinds
def test_freezing_between_and_within_fits(corpus, kind):
    class Refreeze(Callback):
        def before_batch(self):
            if self.training and self.train_iter in (2, 4):
                self.learn.freeze() if self.train_iter == 2 else self.learn.freeze_to(-2)
            if self.train_iter == 2:
                self.frozen = self.opt.param_lists[0][0].clone()

    def work():
        learn = SMALL[kind](corpus, bs=64, wd=0.1)
        learn.model.double()
        with learn.distrib_ctx():
            learn.fine_tune(1, 1e-2)
            learn.fit(1, 1e-3, cbs=(refreeze := Refreeze()))
        assert torch.equal(refreeze.frozen, learn.opt.param_lists[0][0])
        return flat(learn)

    results = on_ranks(2, work)
    assert same(results) and gap(results[0], work()) < 1e-6


@kinds
def test_trackers_decide_once_and_rank_0_writes(corpus, kind):
    def work():
        from fastai.callback.tensorboard import TensorBoardCallback

        os.chdir(Path(f"disk{rank()}").absolute())  # No shared disk
        trackers = [ReduceLROnPlateau(min_delta=9), EarlyStoppingCallback(min_delta=9, patience=2), CSVLogger()]
        trackers += [SaveModelCallback(min_delta=9, with_opt=True), TensorBoardCallback("board", False, False)]
        learn, printed = SMALL[kind](corpus, bs=64), io.StringIO()
        with learn.distrib_ctx(), redirect_stdout(printed):
            learn.fit(9, 1e-2, cbs=trackers)
            values, after = [list(row) for row in learn.recorder.values], learn.validate()[0]
        return (values, after, flat(learn).tolist()), printed.getvalue()

    for i in range(2):
        Path(f"disk{i}").mkdir()
    (first, said), (second, echoed) = on_ranks(2, work)
    values, after, _ = first
    assert first == second and len(values) == 3 and after == pytest.approx(values[0][1], abs=1e-6)
    assert "early stopping" in said and "reducing lr" in said and echoed == ""
    assert len(pd.read_csv("disk0/history.csv")) == 3 and len(list(Path("disk0/board").glob("events*"))) == 1
    assert [file for file in Path("disk1").rglob("*") if file.is_file()] == []


@kinds
def test_a_nan_on_one_rank_stops_all(corpus, kind):
    class Poison(Callback):
        def before_batch(self):
            if self.train_iter == 3 and rank() == 1:
                next(self.model.parameters()).data.fill_(torch.nan)

    def work():
        learn = SMALL[kind](corpus, cbs=[Poison(), TerminateOnNaNCallback()])
        with learn.distrib_ctx():
            learn.fit(1)
        return learn.train_iter

    assert on_ranks(2, work) == [4, 4]


@kinds
def test_an_overflow_skips_the_step_everywhere(corpus, kind):
    class Watch(Callback):
        order, seen = 20, ()

        def after_batch(self):
            self.seen += ((self.scaler.get_scale(), float(flat(self.learn)[:5000].abs().sum())),)

    def work():
        learn = SMALL[kind](corpus, bs=2 if kind == "lm" else 13, micro_bs=1, cbs=Watch())
        start = float(flat(learn)[:5000].abs().sum())
        steps(learn.to_fp16(init_scale=2.0**30), 24)
        assert not torch.is_autocast_enabled("cpu") and flat(learn).isfinite().all()
        return ((2.0**30, start), *learn.watch.seen)

    results = on_ranks(3, work)
    moves = [(b[0] < a[0], b[1] != a[1]) for a, b in zip(results[0], results[0][1:])]
    assert same(results) and set(moves) == {(True, False), (False, True)}


@kinds
@pytest.mark.parametrize("precision", ["to_fp16", "to_bf16"])
@pytest.mark.parametrize("gpu_kernels", [False, True])
def test_mixed_precision_follows_fp32(corpus, kind, precision, gpu_kernels):
    def work():
        if gpu_kernels:  # Flat LSTM weights and half-precision products, as a GPU would have them
            StepContext.on_gpu = True
            torch._C._set_mkldnn_enabled(False)
        learn = SMALL[kind](corpus, micro_bs=3)
        return steps(learn.to_fp16(init_scale=256.0) if precision == "to_fp16" else learn.to_bf16(), 8, 1e-3)

    assert 0 < gap(on_ranks(2, work)[0], steps(SMALL[kind](corpus), 8, 1e-3)) < 0.05


@kinds
def test_no_dropout_backwards_and_another_optimizer(corpus, kind):
    def work():
        learn = SMALL[kind](corpus, backwards=True, drop_mult=0, opt_func=ranger)
        return steps(learn, 8, 1e-3), learn.dls.valid.texts[0].tolist()

    losses, first = on_ranks(2, work)[0]
    assert gap(losses, work()[0]) < 1e-4 and first == corpus.valid[0][::-1].tolist()


def test_showing_is_readable_in_a_terminal(corpus):
    def work():
        from fastai.interpret import ClassificationInterpretation

        lm, learn, shown = small_lm(corpus), small_classifier(corpus), []
        with lm.distrib_ctx(), learn.distrib_ctx():
            steps(learn, 9)
            interp = ClassificationInterpretation.from_learner(learn)
            shows = [lm.dls.show_batch, lm.show_results, learn.dls.show_batch, learn.show_results]
            for show in *shows, lambda: interp.plot_top_losses(3), interp.print_classification_report:
                with redirect_stdout(io.StringIO()) as text:
                    show()
                shown.append(text.getvalue())
            worst = interp.top_losses(5)[1]
            assert gap(interp[worst][1], learn.get_preds()[0][worst]) < 1e-6
            return shown, interp.confusion_matrix().sum()

    (*tables, report), total = on_ranks(2, work)[0]
    assert all("xxbos" in table and "HTML" not in table and "xxpad" not in table for table in tables)
    assert "probability" in tables[-1] and "asyncio" in report and total == len(corpus.valid)


def test_processes_that_disagree_all_say_how(corpus):
    outcomes = Job(2, lambda: steps(small_lm(corpus, bs=8 + rank()), 2)).outcomes(60)
    assert all(isinstance(e, UlmfitError) and "bs is 8 on rank 0 and 9 on rank 1" in str(e) for e in outcomes)


def test_callbacks_that_do_not_apply_are_refused(corpus):
    with pytest.raises(UlmfitError, match="^ChunkedLoss needs a language model"):
        small_classifier(corpus, cbs=ChunkedLoss()).fit(1)
    with pytest.raises(UlmfitError, match="use AccumulateGradients"):
        small_lm(corpus, cbs=GradientAccumulation(64)).fit(1)


def test_other_learners_behave_as_without_us():
    script = """
from fastai.basics import *
from fastai.test_utils import *
from fastai.callback.all import *
from fastai.distributed import *
set_seed(0)
learn = synth_learner(cbs=GradientAccumulation(32))
with learn.distrib_ctx(), learn.no_logging(), learn.no_bar():
    learn.lr_find(show_plot=False)
    learn.fit_one_cycle(2, 0.1)
    found = str([*learn.recorder.losses, *learn.validate()])
"""
    exec(script, ours := {})
    assert python("-c", script + "print(found)").stdout.strip() == ours["found"]
    assert not any("runner" in name for name in vars(ours["learn"])) and type(ours["learn"]) is type(synth_learner())
