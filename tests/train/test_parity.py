"Stock fastai as the reference."

import copy
from functools import partial

import pytest
import torch
from fastai.text.all import (
    AWD_LSTM,
    SGD,
    Callback,
    CrossEntropyLossFlat,
    DataLoader,
    DataLoaders,
    FocalLossFlat,
    LabelSmoothingCrossEntropyFlat,
    SentenceEncoder,
    TextLearner,
    accuracy,
    awd_lstm_lm_config,
    get_language_model,
    get_text_classifier,
    top_k_accuracy,
)
from harness import MICRO, flat, gap, recorded, small_classifier

from ulmfit_dist.all import AccumulateGradients, ChunkedLoss, Predictor, bundle_from, clas_dls, clas_learner, lm_dls
from ulmfit_dist.distributed.context import StepContext
from ulmfit_dist.train.runner import runner_of


def both(model, batches, cbs, lr=1e-2, extra=list, train_metrics=False, **kwargs):
    "A stock learner and one with `cbs`, after the same fit."
    learners = []
    for ours in ([], cbs):
        options = {"loss_func": CrossEntropyLossFlat(), "metrics": [accuracy, top_k_accuracy]} | kwargs
        dls = DataLoaders(DataLoader(batches), DataLoader(batches[:2]), device="cpu")
        with torch.no_grad():
            model.reset()  # Drops the graph that keeps fastai's model from being copied
        learn = recorded(TextLearner(dls, copy.deepcopy(model), cbs=[*ours, *extra()], **options))
        learn.recorder.train_metrics = train_metrics
        learn.fit_one_cycle(1, lr)
        learners.append(learn)
    assert runner_of(learners[0]) is None and runner_of(learners[1]) is not None
    return learners


def assert_same(stock, ours, tolerance=1e-5):
    print(gap(stock.step_losses.seen, ours.step_losses.seen), gap(flat(stock), flat(ours)))
    assert gap(stock.step_losses.seen, ours.step_losses.seen) < tolerance
    assert gap(flat(stock), flat(ours)) < tolerance
    assert gap(list(stock.final_record), list(ours.final_record)) < tolerance


@pytest.fixture
def lm(corpus):
    torch.manual_seed(0)
    model = get_language_model(AWD_LSTM, len(corpus.vocab), awd_lstm_lm_config | MICRO, drop_mult=1e-9)
    return model, [tuple(t.as_subclass(torch.Tensor) for t in b) for b in list(lm_dls(corpus, 9, 12).train)[:20]]


@pytest.mark.parametrize("micro_bs", [None, 4, 1])
def test_language_model_with_ar_and_tar(lm, micro_bs):
    stock, ours = both(*lm, [ChunkedLoss(25), AccumulateGradients(micro_bs)], wd=0.1)
    assert_same(stock, ours)
    assert gap(flat(stock), flat(both(*lm, [ChunkedLoss()], alpha=0, beta=0, wd=0.1)[1])) > 1e-3


@pytest.mark.full
@pytest.mark.parametrize(
    "loss",
    [
        lambda n: LabelSmoothingCrossEntropyFlat(),
        lambda n: CrossEntropyLossFlat(label_smoothing=0.2, ignore_index=0),
        lambda n: CrossEntropyLossFlat(weight=torch.linspace(0.5, 2, n)),
        lambda n: FocalLossFlat(),
    ],
)
def test_other_losses(lm, corpus, loss):
    assert_same(*both(*lm, [ChunkedLoss(25), AccumulateGradients(4)], loss_func=loss(len(corpus.vocab))))


def test_training_metrics_and_another_optimizer(lm):
    assert_same(*both(*lm, [ChunkedLoss()], lr=1.0, train_metrics=True, opt_func=partial(SGD, mom=0.9)))


class Reweigh(Callback):
    order = 5  # After AR and TAR have been added

    def after_loss(self):
        if self.training:
            self.learn.loss_grad = 3 * self.loss_grad + sum(p.square().sum() for p in self.model.parameters()) / 100


def test_parameters_that_lie_transposed_in_memory(lm):
    model, batches = lm
    for parameter in model[0].rnns[0].parameters():
        parameter.data = parameter.data.t().contiguous().t()
    assert_same(*both(model, batches, [ChunkedLoss()]))


def test_a_callback_that_changes_the_loss(lm):
    assert_same(*both(*lm, [ChunkedLoss()], lr=0.3, extra=lambda: [Reweigh()], opt_func=partial(SGD, mom=0.9)))


@pytest.mark.parametrize("bidir", [False, True])
@pytest.mark.parametrize("micro_bs", [None, 2])
def test_classifier_on_documents_of_one_length(micro_bs, bidir):
    "Without padding fastai is exact too: windows, pooling, AR and TAR across chunks must all agree."
    torch.manual_seed(0)
    model = get_text_classifier(AWD_LSTM, 30, 6, 5, MICRO | {"bidir": bidir}, 1e-9, ps=[0.0], max_len=15).double()
    batches = [(torch.randint(2, 30, (7, 5 * n)), torch.randint(6, (7,))) for n in (1, 2, 3, 4, 6) * 2]
    assert_same(*both(model, batches, [AccumulateGradients(micro_bs)], extra=lambda: [Reweigh()]), 1e-6)


def test_dropout_gradients_are_those_of_autograd(lm, monkeypatch):
    "With one set of masks given to both, fastai's modules and ours take the same steps."
    model, batches = lm

    def pattern(shape):
        return (torch.arange(torch.Size(shape).numel()) * 0.618034 % 1).view(*shape)

    def mask(x, size, p):
        return (pattern(size) >= p) / (1 - p)

    monkeypatch.setattr(StepContext, "uniform", lambda self, shape, *site: pattern(shape))
    monkeypatch.setattr("fastai.text.models.awdlstm.dropout_mask", mask)
    monkeypatch.setattr("torch.nn.functional.dropout", lambda w, p: w * mask(w, w.shape, p))
    model = get_language_model(AWD_LSTM, model[1].decoder.out_features, awd_lstm_lm_config | MICRO, drop_mult=2.0)
    assert_same(*both(model, batches, [ChunkedLoss(25), AccumulateGradients(4)]))


def test_a_prediction_is_stock_fastais_for_the_document_alone(corpus):
    learn = small_classifier(corpus)
    learn.fit(1, 1e-2)
    texts = ["Close it.", *(" ".join(["Write the record and flush the stream ."] * n) for n in (1, 2, 5, 6, 20))]
    stock = learn.model.eval()
    expected = torch.cat(
        [
            stock[1](SentenceEncoder.forward.stock(stock[0], torch.tensor(ids)[None]))[0].softmax(1)
            for ids in corpus.tokenizer.encode(texts)
        ]
    )
    assert gap(learn.get_preds(dl=learn.dls.test_dl(texts))[0], expected) < 1e-6
    assert gap(learn.get_preds(dl=learn.dls.test_dl(texts[::-1], bs=4))[0].flip(0), expected) < 1e-6
    assert gap(torch.stack([learn.predict(text)[2] for text in texts]), expected) < 1e-6


def test_by_default_the_opening_of_a_long_document_counts(corpus):
    def opening_moves(**options):
        predictor = Predictor(bundle_from(clas_learner(clas_dls(corpus), config=MICRO, **options)))
        rest = " return the value" * 600
        first, second = predictor.predict([f"close the socket{rest}", f"format a record{rest}"])
        return first["probability"] != second["probability"]

    assert opening_moves() and not opening_moves(max_len=1440)
