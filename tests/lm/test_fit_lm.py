"The language model's recipe from Python: what it chooses and keeps, and that the five rules hold for it."

import io
import os
from contextlib import redirect_stderr

import emulated
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.text.all import (
    AWD_LSTM,
    Callback,
    EarlyStoppingCallback,
    LabelSmoothingCrossEntropyFlat,
    TextDataLoaders,
    awd_lstm_lm_config,
    language_model_learner,
    load_learner,
    set_seed,
)
from harness import MICRO, Job, flat, gap, in_full, on_ranks, on_the_device, recorded, small_lm

from ulmfit_dist.all import (
    Muon,
    Resumable,
    SampledSoftmax,
    UlmfitError,
    ValidateEvery,
    bundle_from,
    docstrings,
    fit_lm,
    lm_dls,
    lm_learner,
    prepare_corpus,
)
from ulmfit_dist.lm.spelling import spelling_groups
from ulmfit_dist.lm.training import starting_weights
from ulmfit_dist.train import loss


def trained(learn, **options):
    with learn.distrib_ctx():
        fit_lm(learn, **options)
    return learn


def stock_learner(**options):
    set_seed(0)
    dls = TextDataLoaders.from_df(pd.DataFrame({"text": docstrings().text}), text_col="text", is_lm=True, **options)
    return language_model_learner(dls, AWD_LSTM, config=awd_lstm_lm_config | MICRO, pretrained=False)


def test_steps_may_end_inside_a_pass_and_follow_the_schedule(corpus):
    learn = small_lm(corpus, 32, 40)
    per_pass = len(learn.dls.train)
    fit_lm(learn, steps=per_pass + 7, lr=0.01)
    rates = learn.recorder.lrs
    assert len(rates) == per_pass + 7 and len(learn.recorder.values) == 2 and len(learn.dls.train) == per_pass
    assert rates[0] < max(rates) == 0.01 and rates.count(0.01) > 1
    assert np.allclose(np.diff(rates[len(rates) // 2 :], 2), 0) and rates[-1] < 0.01 * 2 / len(rates)


def test_fastais_defaults_are_replaced_for_the_fit_and_the_users_settings_are_kept(corpus):
    def settings(learn):
        train, hypers = learn.dls.train, learn.opt.hypers[-1]
        return train.bs, train.seq_len, learn.model[1].output_dp.p, learn.rnn_regularizer.alpha, hypers["wd"]

    def during_fit(learn):
        seen = []
        fit_lm(learn, steps=2, cbs=Callback(after_step=lambda cb: seen.append(settings(learn))))
        return seen[0]

    dls = lm_dls(corpus)
    learn = lm_learner(dls, config=MICRO)
    callbacks = list(learn.cbs)
    assert during_fit(learn)[:4] == (8, 36, 0, 0)
    assert settings(learn) == (8, 36, 0.1, 2, 0.01) and list(learn.cbs) == callbacks and dls.train.bs == 64
    own = lm_learner(lm_dls(corpus, 5, 11), config=MICRO, drop_mult=0.5, alpha=3, wd=0.2)
    assert during_fit(own) == (5, 11, 0.05, 3, 0.2)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:load_learner")
def test_a_stock_learner_beats_one_cycle_and_stays_a_stock_learner():
    ours, stock = stock_learner(), stock_learner()
    loaders = list(ours.dls.loaders)
    fit_lm(ours, 2)
    stock.fit_one_cycle(2, 3e-2)
    assert ours.validate()[0] < stock.validate()[0] - 0.5 and list(ours.dls.loaders) == loaders
    stock.model.load_state_dict(ours.model.state_dict())
    batch = [ours.dls.valid.one_batch()]
    assert gap(stock.get_preds(dl=batch)[0], ours.get_preds(dl=batch)[0]) < 1e-5
    ours.fit_one_cycle(1, 1e-3)
    ours.export("lm.pkl")
    assert load_learner("lm.pkl").predict("Return the", 3).startswith("Return the")


@pytest.mark.parametrize(
    "options",
    [
        dict(config=MICRO | {"tie_weights": False}),
        *in_full(dict(config=MICRO | {"out_bias": False}), dict(loss_func=LabelSmoothingCrossEntropyFlat())),
        *in_full(dict(cbs=Muon()), dict(cbs=ValidateEvery(7))),
    ],
)
def test_other_models_losses_and_callbacks_learn(corpus, options):
    learn = small_lm(corpus, **options)
    before = learn.validate()[0]
    fit_lm(learn, steps=60)
    assert learn.validate()[0] < before - 0.2 and len(learn.step_losses.seen) == 60


@pytest.mark.full
@pytest.mark.parametrize("fast", [True, False])
def test_any_layout_gives_the_same_model(corpus, fast):
    def work(micro_bs):
        learn = small_lm(corpus, micro_bs=micro_bs, drop_mult=0.5, cbs=[SampledSoftmax(100)] * fast)
        learn.model.double()
        return flat(trained(learn, steps=20, fast=fast))

    expected = work(None)
    for n, micro_bs in (1, 3), (2, None), (3, 2):
        found = on_ranks(n, work, micro_bs)
        assert gap(found[0], expected) < 1e-7 and all(torch.equal(one, found[0]) for one in found)


@pytest.mark.full
def test_a_stock_learner_left_at_fastais_batch_trains_alike_on_one_process_and_two():
    def work():
        return trained(recorded(stock_learner(seed=0)), steps=12).step_losses.seen

    (alone,), (shared, _) = on_ranks(1, work), on_ranks(2, work)
    assert gap(alone, shared) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("killed_at", [5, 45])
def test_a_kill_loses_nothing(corpus, killed_at):
    def work(folder, die_at=None):
        def die(cb):
            if len(learn.step_losses.seen) == die_at:
                learn.resumable.saver.wait()
                os._exit(9)

        learn = small_lm(corpus, 32, 40, cbs=[Resumable(folder, 3), Callback(before_batch=die)])
        fit_lm(learn, steps=40)
        fit_lm(learn, steps=12)
        return flat(learn), len(learn.step_losses.seen)

    assert Job(1, work, "killed", killed_at).outcomes() == [None]
    (resumed, n_steps), (unbroken, _) = work("killed"), work("unbroken")
    assert torch.equal(resumed, unbroken) and 52 - killed_at <= n_steps <= 52 - killed_at + 2


@pytest.mark.full
def test_a_time_is_measured_once_and_leaves_no_trace(corpus):
    def work(folder, **budget):
        learn = small_lm(corpus, cbs=Resumable(folder))
        fit_lm(learn, **budget)
        return flat(learn), len(learn.step_losses.seen)

    weights, n_steps = work("timed", time="6s")
    assert torch.equal(work("counted", steps=n_steps)[0], weights)
    again, n_more = work("timed", time=6)
    assert torch.equal(again, weights) and not n_more
    with pytest.raises(UlmfitError, match="time is 6 seconds there and 9 seconds here"):
        work("timed", time="9s")
    with pytest.raises(UlmfitError, match="too short"):
        work("short", time=0.01)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_step_is_replayed_and_makes_no_wait_on_the_device(corpus, precision):
    def work():
        waits = []
        learn = small_lm(corpus, 7, 15).remove_cb(type(small_lm(corpus).step_losses))
        learn = learn.to_fp16() if precision == "fp16" else learn
        note = Callback(before_batch=lambda cb: waits.append(emulated.syncs.total()))
        with redirect_stderr(io.StringIO()) as said:
            fit_lm(learn, steps=30, cbs=note)
        return np.diff(waits[8:30]).sum(), emulated.gpu.replays, said.getvalue(), learn.final_record[1]

    n_waits, n_replays, said, valid_loss = on_the_device(work)
    assert n_waits == 0 and n_replays >= 24 and "without a CUDA graph" not in said
    assert valid_loss < small_lm(corpus).validate()[0]


def test_a_pretrained_models_new_words_start_apart_and_better_than_the_mean(corpus):
    first = small_lm(prepare_corpus(docstrings(["unittest", "http", "xml"]), "other", workers=1))
    fit_lm(first, steps=150)
    learn = small_lm(corpus, start_from=bundle_from(first))
    before, table = learn.validate()[0], learn.model[0].encoder.weight.detach().clone()
    weights = starting_weights(learn)
    learn.model.load_state_dict(weights, strict=False)
    changed = [corpus.vocab[i] for i in np.flatnonzero((weights["0.encoder.weight"] != table).any(1))]
    assert set(changed) == set(corpus.vocab) - set(first.dls.vocab)
    assert learn.validate()[0] < before - 0.05
    assert starting_weights(learn) == {}


@pytest.mark.parametrize(
    "alike, unlike",
    [
        (["sjukhuset", "landet"], "bil"),
        (["книгами", "руками"], "дом"),
        (["学生们", "孩子们"], "北京"),
        (["▁학교에서", "▁학교"], "▁사람"),
        (["ĠWalking", "Ġwalking"], "Ġdog"),
    ],
)
def test_words_are_spelled_alike_in_any_script(alike, unlike):
    groups = spelling_groups([*alike, unlike]).toarray()
    assert [1, 1, 0] in groups.tolist()


def test_validation_in_blocks_of_words_gives_the_exact_scores(corpus, monkeypatch):
    learn = small_lm(corpus)
    fit_lm(learn, steps=30)
    whole = learn.validate()
    monkeypatch.setattr(loss, "WORD_BLOCK", 37)
    assert list(learn.validate()) == pytest.approx(list(whole), rel=1e-5)


@pytest.mark.full
def test_only_the_last_validation_reads_everything_unless_epochs_are_compared():
    texts = [" ".join(f"w{(i * j + i // 50) % 50}x" for j in range(500)) for i in range(110)]
    corpus = prepare_corpus(texts[:10], "c", valid=texts[10:], tok="whitespace", workers=1)

    def batches_read(*cbs):
        lengths = []
        count = Callback(after_validate=lambda cb: lengths.append(cb.iter + 1))
        fit_lm(lm_learner(lm_dls(corpus), config=MICRO), 2, cbs=[count, *cbs])
        return lengths

    assert batches_read() == [5, 11] and batches_read(EarlyStoppingCallback(patience=5)) == [11, 11]


@pytest.mark.full
def test_processes_do_not_exchange_the_features_of_a_large_batch(corpus):
    def work():
        sizes, in_training, all_reduce = [], [], torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda t, *args, **kw: (sizes.append(t.numel()), all_reduce(t, *args, **kw))[1]
        learn = lm_learner(lm_dls(corpus, bs=256, seq_len=70), config=dict(emb_sz=128, n_hid=8, n_layers=2))
        with learn.distrib_ctx():
            fit_lm(learn, steps=1, cbs=Callback(before_validate=lambda cb: in_training.extend(sizes)))
        return max(in_training)

    assert 0 < max(on_ranks(2, work)) < 256 * 70 * 128
