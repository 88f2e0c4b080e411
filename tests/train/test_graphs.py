"CUDA graphs and late reads, on the emulated device."

import io
import json
import os
import signal
from contextlib import redirect_stderr
from pathlib import Path
from unittest.mock import patch

import emulated
import pytest
import torch
from fastai.text.all import Callback, GradientClip
from harness import flat, gap, on_the_device, rank, recorded, small_classifier, small_lm, steps

from ulmfit_dist.all import Muon, Resumable, SampledSoftmax, UlmfitError, docstrings, lm_dls, lm_learner, prepare_corpus
from ulmfit_dist.distributed.watchdog import this_watch
from ulmfit_dist.models import keyed, lstm_layers
from ulmfit_dist.train.graphs import Graphs
from ulmfit_dist.train.runner import runner_of

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    "An epoch has a dozen steps or so, and its last batch is short."
    frame = docstrings(per_library=45)
    frame["text"] = [" ".join(text.split()[: 4 + i % 12]) for i, text in enumerate(frame.text)]
    return prepare_corpus(frame, tmp_path_factory.mktemp("short") / "corpus", valid_pct=0.1, workers=1)


def classifier(corpus, **options):
    return small_classifier(corpus, bs=7, **{"max_len": None} | options)


KINDS = {
    "lm": lambda corpus, cbs=(), **options: small_lm(corpus, 7, 15, cbs=[*cbs], **options),
    "fast": lambda corpus, cbs=(), **options: small_lm(
        corpus, 7, 15, cbs=[*cbs, SampledSoftmax(30), Muon()], **options
    ),
    "classifier": lambda corpus, cbs=(), **options: classifier(corpus, cbs=[*cbs], **options),
}


def eagerly(work):
    "With the static shapes of a graph, and so with its numbers to the bit, but without ever capturing one."
    with patch.object(Graphs, "_capture", lambda *args: None):
        return work()


def two_fits(learn):
    "Frozen and then not, at a changing rate, with validation: every loss and record, and the weights."
    found = []
    with learn.distrib_ctx():
        for frozen in (-2, 0):
            learn.freeze_to(frozen)
            learn.fit_one_cycle(2, 1e-2)
            found += [float(value) for value in (*learn.recorder.losses, *learn.final_record)]
    return learn.step_losses.seen + found, flat(learn).tolist()


def test_the_emulated_graph_fails_and_misleads_as_cudas_would():
    def captured(work):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return graph

    def work():
        x, factor = torch.ones(2, device="cuda"), [2.0]
        for mistake in (
            lambda: float(x[0]),
            x.cpu,
            lambda: x[x > 0],
            lambda: torch.ones(2).to("cuda", non_blocking=True),
        ):
            with pytest.raises(RuntimeError, match="when stream is capturing"):
                captured(mistake)
        graph = captured(lambda: x.mul_(factor[0]))
        seen = [x.tolist()]
        factor[0] = 10.0
        graph.replay()
        seen.append(x.tolist())
        dangling = [torch.ones(2, device="cuda")]
        graph = captured(lambda: x.add_(dangling.pop()))
        with pytest.raises(RuntimeError, match="freed"):
            graph.replay()
        return seen

    assert on_the_device(work) == [[1, 1], [2, 2]]


@pytest.mark.parametrize("kind, micro_bs", [("lm", None), ("fast", 3), ("classifier", None), ("classifier", 3)])
def test_replayed_steps_equal_eager_ones_and_the_cpus(short, kind, micro_bs):
    def train():
        return two_fits(KINDS[kind](short, [GradientClip()], micro_bs=micro_bs))

    def work():
        eager = eagerly(train)
        assert emulated.gpu.replays == 0
        return eager, train(), emulated.gpu.replays

    eager, replayed, n_replays = on_the_device(work)
    assert replayed == eager and n_replays > len(eager[0]) / 4
    assert gap(replayed[0][:12], train()[0][:12]) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_an_fp16_step_that_overflows_is_skipped_as_fastai_skips_it(short, kind):
    def train(*cbs):
        def spoil(cb):
            if cb.train_iter in (0, 14, 15):  # The last two are replays
                cb.scaler.update(2.0**60)
            elif cb.train_iter in (1, 16):
                cb.scaler.update(256.0)

        def prime(cb):
            cb.scaler.scale(torch.ones((), device="cuda"))

        learn = KINDS[kind](short, [Callback(before_train=prime, before_batch=spoil), *cbs]).to_fp16()
        losses = steps(learn, 20)
        return losses, flat(learn).tolist(), {state["step"] for state in learn.opt.state.values() if "step" in state}

    def work():
        # A callback of the user's before the update makes the host ask about overflow, as fastai does
        (asks := Callback(before_step=lambda cb: None)).order = 99
        return eagerly(lambda: train(asks)), train()

    asked, replayed = on_the_device(work)
    assert replayed == asked and replayed[2] == {17}


@pytest.mark.parametrize("kind", ["lm", "classifier"])
def test_a_resumed_run_ends_as_an_unbroken_one(short, kind):
    def train(folder, *cbs):
        learn = KINDS[kind](short, [Resumable(folder), *cbs]).to_bf16()
        learn.fit_one_cycle(2, 1e-2)
        curves = json.loads(Path(folder, "curves.json").read_text())["points"]
        return flat(learn).tolist(), [float(loss) for loss in learn.recorder.losses], curves

    def work():
        stop = Callback(before_batch=lambda cb: cb.train_iter == 9 and os.kill(os.getpid(), signal.SIGTERM))
        with pytest.raises(SystemExit):
            train("broken", stop)
        return train("broken"), train("whole")

    resumed, whole = on_the_device(work)
    assert resumed == whole and [point[1] for point in whole[2]] == whole[1]


@pytest.mark.parametrize("kind", ["lm", "classifier"])
def test_two_ranks_replay_and_agree_with_one(short, kind):
    def work():
        covered = []
        watch = Callback(after_batch=lambda cb: covered.append(this_watch().deadline is not None))
        learn = KINDS[kind](short, [watch], micro_bs=3)
        if rank() == 1:  # Which must not change what the ranks send each other
            os.environ["ULMFIT_DIST_GRAPHS"] = "0"
        return steps(learn, 16, 1e-3), flat(learn).tolist(), emulated.gpu.replays, all(covered)

    first, second = on_the_device(work, 2)
    assert first[:2] == second[:2] and first[2] > 0 == second[2]
    assert gap(first[0], steps(KINDS[kind](short), 16, 1e-3)) < 1e-4
    assert first[3], "The deadline lasts through the whole step, wherever the host comes to wait."


@pytest.mark.parametrize("precision", ["to_fp32", "to_fp16"])
def test_ten_steps_make_no_wait(short, precision):
    def work():
        found = {}
        for kind, micro_bs in [("lm", None), ("fast", 3), ("classifier", None)]:
            seen = []
            watch = Callback(before_batch=lambda cb, seen=seen: cb.training and seen.append(emulated.syncs.copy()))
            learn = KINDS[kind](short, [watch, Resumable(kind), GradientClip()], micro_bs=micro_bs)
            learn.remove_cb(learn.step_losses)  # It asks for each loss at once
            learn = learn.to_fp16(init_scale=256.0) if precision == "to_fp16" else learn
            learn.fit_one_cycle(3, 1e-3)  # By the last epoch each shape has been captured and proved
            found[kind] = dict(seen[-2] - seen[-12])
        return found

    found = on_the_device(work)
    assert not any(found.values()), found


def said_while(work):
    with redirect_stderr(said := io.StringIO()):
        return work(), said.getvalue()


@pytest.mark.parametrize("fault, cause", [("bakes", "differed"), ("waits", "not permitted"), ("fills", "no room")])
def test_a_graph_that_fails_is_given_up_with_one_message(short, fault, cause):
    def work():
        lstm = lstm_layers._Layer.__call__

        def faulty(self, x, state):
            if fault == "fills" and emulated.gpu.capture:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
            factor = 1 + self.context.key[-1] / 10 if fault == "bakes" else 1 + 0 * float(x.sum().detach())
            return lstm(self, x * factor, state)

        lstm_layers._Layer.__call__ = faulty
        eager = eagerly(lambda: steps(KINDS["lm"](short), 30))
        return eager, *said_while(lambda: steps(KINDS["lm"](short), 30)), emulated.gpu.ended_pools

    eager, found, said, ended_pools = on_the_device(work)
    assert len(ended_pools) == (fault != "bakes")
    assert found == eager and said.count("without a CUDA graph") == 1 and cause in said


def test_what_a_callback_changes_in_mid_fit_reaches_the_step(short):
    def train():
        fired = []

        def meddle(cb):
            if cb.train_iter == 5:
                cb.model[0].input_dp.p = 0.7
            if cb.train_iter == 10:
                cb.learn.freeze()
            if cb.train_iter == 15:
                cb.model[0].register_forward_hook(lambda *args: fired.append(1))

        return steps(KINDS["lm"](short, [Callback(before_batch=meddle)]), 20), len(fired)

    eager, replayed = on_the_device(lambda: (eagerly(train), train()))
    assert replayed == eager and replayed[1] >= 5


def test_a_graph_counts_towards_the_budget(short):
    def work():
        found = []
        for budget in ("100MB", "200MB"):  # A chunk of logits takes 67 MB, and with a graph it counts twice
            emulated.gpu.replays = 0
            steps(KINDS["lm"](short, max_memory=budget), 6)
            found.append(emulated.gpu.replays > 0)
        return found

    assert on_the_device(work) == [False, True]


def test_a_late_loss_that_is_not_finite_still_stops_the_run_before_it_is_saved(short):
    def work():
        poison = Callback(
            before_batch=lambda cb: cb.train_iter == 7 and cb.model[0].encoder.weight.data.fill_(torch.nan)
        )
        with pytest.raises(UlmfitError, match="diverged: the loss is nan"):
            KINDS["lm"](short, [Resumable("run", 2), poison]).fit(1)
        learn = KINDS["lm"](short, [Resumable("run", 2)])
        learn.fit(1)
        return len(learn.dls.train) - len(learn.step_losses.seen), bool(flat(learn).isfinite().all())

    assert on_the_device(work) == (6, True)


def test_fused_attention_is_kept_and_a_resumed_run_keeps_its_micro_batch(bpe_corpus, tiny_gpt2):
    def train(free, *cbs):
        torch.cuda.mem_get_info = lambda device=None: (free, 8 << 30)
        plans = []
        watch = Callback(after_loss=lambda cb: plans.append(runner_of(cb.learn).fit.workspace.planner.plan))
        learn = lm_learner(
            lm_dls(bpe_corpus, 64, 128), start_from=f"hf:{tiny_gpt2}", micro_bs="auto", cbs=[watch, *cbs]
        )
        return steps(recorded(learn), 3, 1e-3)[-1], plans[-1]

    def work():
        attend = keyed._KeyedDropout._attention
        keyed._KeyedDropout._attention = lambda self, *a, **k: attend(self, *a, **k) if self.on_trial else 1 / 0
        with pytest.raises(ZeroDivisionError):
            train(120 << 20, Resumable("run", 1), Callback(before_batch=lambda cb: 1 / (cb.train_iter - 2)))
        return train(120 << 20), train(8 << 30), train(8 << 30, Resumable("run"))

    tight, roomy, resumed = on_the_device(work)
    assert resumed == tight and tight[1].micro_bs < roomy[1].micro_bs and tight[1].chunk_logits < roomy[1].chunk_logits
