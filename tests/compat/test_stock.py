"Scripts that build fastai's own loaders on every rank."

import shutil
from pathlib import Path

import pytest
import torch
from fastai.distributed import rank0_first
from fastai.text.all import (
    AWD_LSTM,
    GradientAccumulation,
    TextDataLoaders,
    awd_lstm_lm_config,
    language_model_learner,
    load_learner,
    set_seed,
    text_classifier_learner,
)
from harness import MICRO, Job, flat, gap, on_ranks, rank, recorded, steps

from ulmfit_dist.all import EncoderHandoff, Resumable, UlmfitError, docstrings, predict_texts

pytestmark = pytest.mark.full

FRAME = docstrings(per_library=40)


def write_folder(name):
    for i, (text, label) in enumerate(FRAME.values):
        Path(name, label).mkdir(parents=True, exist_ok=True)
        Path(name, label, f"{i}.txt").write_text(text, encoding="utf-8")


def build(is_lm, folder=None, frame=FRAME, bs=6, **kwargs):
    options = dict(is_lm=is_lm, valid_pct=0.2, bs=bs, seq_len=12, num_workers=0)
    dls = TextDataLoaders.from_folder(folder, **options) if folder else TextDataLoaders.from_df(frame, **options)
    make, config = (language_model_learner, awd_lstm_lm_config | MICRO) if is_lm else (text_classifier_learner, MICRO)
    return recorded(rank0_first(make, dls, AWD_LSTM, config=config, pretrained=False, **kwargs))


def held_out(learn):
    return [ids.tolist() for ids, *_ in learn.dls.valid_ds]


@pytest.mark.parametrize("is_lm", [True, False])
@pytest.mark.parametrize("source", ["folder", "frame"])
def test_a_cold_cache_gives_the_one_process_answer(is_lm, source):
    def work(n):
        set_seed(0)
        learn = build(is_lm, "texts" if source == "folder" else None, bs=6 // n)
        return steps(learn, 20, 1e-3), list(learn.dls.train_ds.numericalize.vocab)

    results = []
    write_folder("texts")
    for n in (1, 2, 3):
        shutil.rmtree("texts_tok", ignore_errors=True)
        results += on_ranks(n, work, n)
    assert all(gap(losses, results[0][0]) < 1e-4 and vocab == results[0][1] for losses, vocab in results)


def test_unseeded_ranks_build_the_same_split():
    write_folder("texts")
    first, second = on_ranks(2, lambda: held_out(build(True, "texts")))
    assert first == second and len(first) == 24


@pytest.mark.parametrize("is_lm", [True, False])
@pytest.mark.parametrize("source", ["folder", "frame"])
def test_ranks_take_rank_0s_split_and_vocabulary(is_lm, source):
    def work():
        set_seed(rank())
        learn = build(is_lm, "texts" if source == "folder" else None, frame=FRAME[:: 1 - 2 * rank()])
        before = held_out(learn)
        with learn.distrib_ctx():
            learn.fit(1)
            inside = learn.get_preds(reorder=not is_lm)[1].tolist()
        after = inside if is_lm else learn.get_preds()[1].tolist()
        assert is_lm or inside == after == [int(y) for _, y in learn.dls.valid_ds]
        return before, held_out(learn), list(learn.dls.train_ds.numericalize.vocab), inside, flat(learn).tolist()

    write_folder("texts")
    first, second = on_ranks(2, work)
    assert first[0] == first[1] != second[0] and first[1:] == second[1:]


def test_ranks_with_other_data_all_say_so():
    def work():
        frame = FRAME.assign(label=["email" if rank() and i == 0 else label for i, label in enumerate(FRAME.label)])
        steps(build(False, frame=frame), 1)

    for error in Job(2, work).outcomes(90):
        assert isinstance(error, UlmfitError) and "the text or label of 1 of rank 0's is not among them" in str(error)


def test_gradient_accumulation_becomes_one_larger_step():
    def work(bs, n_acc):
        set_seed(0)
        return steps(build(True, bs=bs, cbs=[GradientAccumulation(n_acc)] if n_acc else []), 8)

    assert gap(on_ranks(2, work, 2, 6)[0], on_ranks(1, work, 12, None)[0]) < 1e-5


@pytest.mark.filterwarnings("ignore:load_learner")
def test_saving_exporting_and_handing_off():
    def work():
        lm = build(True)
        with lm.distrib_ctx():
            lm.fit(1)
            lm.save_encoder("encoder")
            assert lm.predict("Return the", 3).startswith("Return the")
        learn = build(False, cbs=[Resumable("run"), EncoderHandoff("run/bundle")]).load_encoder("encoder")
        assert torch.equal(learn.model[0].module.encoder.weight, lm.model[0].encoder.weight)
        assert not learn.model[0].module.encoder.weight.requires_grad
        with learn.distrib_ctx():
            learn.fit(1)
            learn.dls.show_batch(max_n=1)
            learn.show_results(max_n=1)
            learn.export("model.pkl")
        return learn.predict("Close the socket.")

    (label, index, probabilities), other = on_ranks(2, work)
    assert gap(other[2], probabilities) == 0
    assert gap(load_learner("model.pkl").predict("Close the socket.")[2], probabilities) < 1e-6
    expected = {"label": label, "probability": pytest.approx(float(probabilities[index]), abs=1e-5)}
    assert list(predict_texts("run", ["Close the socket."])) == [expected]
