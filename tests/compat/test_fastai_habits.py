"What fastai's own callbacks, metrics and methods do on this package's learners and loaders."

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.preds import MCDropoutCallback
from fastai.text.all import (
    AccumMetric,
    ClassificationInterpretation,
    CorpusBLEUMetric,
    DataLoaders,
    Learner,
    TensorText,
    TfmdDL,
    accuracy,
    pad_input,
    show_at,
)
from harness import MICRO, SMALL, flat, gap, on_ranks, small_classifier, small_lm, weather
from torch import nn

from ulmfit_dist.all import (
    AccumulateGradients,
    EncoderHandoff,
    UlmfitError,
    clas_dls,
    clas_learner,
    load_bundle,
    prepare_corpus,
)


def own_classifier(corpus):
    model = nn.Sequential(nn.EmbeddingBag(len(corpus.vocab), 6), nn.Dropout(), nn.Linear(6, len(corpus.classes)))
    return Learner(clas_dls(corpus, 13), model, cbs=AccumulateGradients(4))


@pytest.mark.parametrize("make", [*SMALL.values(), own_classifier], ids=[*SMALL, "own"])
def test_monte_carlo_dropout_varies_and_then_ends(corpus, make):
    learn = make(corpus)
    batch = [learn.dls.valid.one_batch()]
    first, second = (learn.get_preds(dl=batch, cbs=[MCDropoutCallback()])[0] for _ in range(2))
    assert gap(first, second) > 0 and gap(learn.get_preds(dl=batch)[0], learn.get_preds(dl=batch)[0]) == 0


def test_a_language_models_metrics_get_rows_by_time_and_every_token_once(corpus):
    def own_accuracy(pred, y):
        assert pred.shape[:2] == y.shape and y.min() >= 0
        return (pred.argmax(-1) == y).float().mean()

    n_tokens = AccumMetric(lambda pred, y: len(y), dim_argmax=-1, name="tokens")
    learn = small_lm(corpus, metrics=[accuracy, own_accuracy, n_tokens, CorpusBLEUMetric(len(corpus.vocab))])
    _, plain, own, counted, bleu = learn.validate()
    assert own == pytest.approx(plain) and plain > 0 and counted == corpus.valid.n_tokens - 1 and 0 <= bleu <= 1


def test_predict_follows_its_decoder_and_only_last_word(corpus):
    learn = small_lm(corpus)
    assert learn.predict("Return the", 0, decoder=lambda tokens: tokens[::-1]) == "the return xxmaj"
    for parameter in learn.model[0].parameters():
        parameter.data.normal_(generator=torch.Generator().manual_seed(0))

    def words(**options):
        return learn.predict("Return the", 60, temperature=0, decoder=list, **options).split()[3:]

    alone, in_context = words(only_last_word=True), words()
    assert len(set(zip(alone, alone[1:]))) == len(set(alone[:-1]))  # Each word always has the same successor
    assert alone[0] == in_context[0] and alone != in_context


def test_options_that_would_be_ignored_are_refused(corpus):
    learn = small_classifier(corpus)
    with pytest.raises(UlmfitError, match="gradient_accumulation_steps is an option for Accelerate"):
        learn.distrib_ctx(gradient_accumulation_steps=2).__enter__()
    with pytest.raises(UlmfitError, match="has no after_batch"):
        learn.dls.test_dl(["a"], after_batch=[lambda batch: batch])
    with learn.distrib_ctx(sync_bn=False, kwargs_handlers=[]):
        assert learn.validate()[0] > 0


def test_the_handoff_takes_comp_and_does_not_guess(corpus):
    with pytest.raises(UlmfitError, match="comp=np.less"):
        EncoderHandoff("b", "spread")
    assert EncoderHandoff("b", "wer").comp is EncoderHandoff("b", "exp_rmspe").comp is np.less
    learn = small_lm(corpus, 64, cbs=[EncoderHandoff("worst", "valid_loss", comp=np.greater), EncoderHandoff("last")])
    learn.fit(2, 1e-2)
    losses = [small_lm(corpus, 64, start_from=load_bundle(name)).validate()[0] for name in ("worst", "last")]
    assert losses == pytest.approx([row[1] for row in learn.recorder.values]) and losses[0] > losses[1]


@pytest.mark.full
def test_a_plain_learner_trains_alike_on_two_cpu_processes():
    def work():
        torch.manual_seed(0)
        pairs = [(torch.randint(0, 9, (3,)), torch.tensor(i % 9)) for i in range(80)]
        dls = DataLoaders.from_dsets(pairs[:64], pairs[64:], bs=8, num_workers=0)
        model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 9))
        learn = Learner(dls, model, loss_func=nn.functional.cross_entropy)
        before = flat(learn)
        with learn.distrib_ctx():
            learn.fit(1)
        return before, flat(learn), len(learn.recorder.losses)

    (before, first, n_steps), (_, second, _) = on_ranks(2, work)
    assert torch.equal(first, second) and gap(before, first) > 0 and n_steps == 4


@pytest.mark.parametrize("changes", [False, True])
def test_a_before_batch_that_does_more_than_pad_is_refused(changes):
    def reverse(samples):
        return pad_input([(x.flip(0), y) for x, y in samples])

    items = [(TensorText(torch.arange(2, 6 + n % 5)), torch.tensor(n % 2)) for n in range(16)]
    dls = DataLoaders(*[TfmdDL(items, bs=8, before_batch=reverse if changes else pad_input, num_workers=0)] * 2)
    model = nn.Sequential(nn.EmbeddingBag(12, 4, padding_idx=1), nn.Linear(4, 2))
    learn = Learner(dls, model, loss_func=nn.CrossEntropyLoss(), cbs=AccumulateGradients(4))
    if changes:
        with pytest.raises(UlmfitError, match="before_batch does more than pad"):
            learn.distrib_ctx().__enter__()
    else:
        with learn.distrib_ctx():
            assert learn.validate()[0] > 0


def test_tables_rows_and_items_on_our_loaders(capsys):
    table = pd.DataFrame([(text[:9], text, label) for text, label in weather(40)], columns=["title", "body", "team"])
    corpus = prepare_corpus(table, "c", valid=table[:9], text_col=["title", "body"], label_col="team", workers=1)
    learn = clas_learner(clas_dls(corpus, 8), config=MICRO)
    assert learn.validate(dl=learn.dls.test_dl(table[:9], with_labels=True)) == learn.validate()
    assert gap(learn.predict(table.iloc[3])[2], learn.get_preds()[0][3]) < 1e-6
    with pytest.raises(UlmfitError, match="has the labels"):
        learn.dls.test_dl(table.assign(team="other"), with_labels=True)
    _, (row,), (item,) = ClassificationInterpretation.from_learner(learn).top_losses(1, items=True)
    assert item.label == table.team[int(row)] and table.body[int(row)] in repr(item)
    capsys.readouterr()
    show_at(learn.dls.valid_ds, 2)
    assert capsys.readouterr().out.endswith(f"{table.body[2]}\n{table.team[2]}\n")
    learn.dls.show_batch(unique=True, max_n=3)
    assert len({line for line in capsys.readouterr().out.splitlines() if "text:" in line}) == 1
