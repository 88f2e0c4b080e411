"The same computation on any number of processes and micro-batches."

import pandas as pd
import pytest
import torch
import torch.distributed as dist
from fastai.text.all import F1Score, GradientClip, Perplexity, RocAuc, accuracy, top_k_accuracy
from harness import SMALL, flat, gap, on_ranks, small_classifier, small_lm, steps

from ulmfit_dist.all import SampledSoftmax, docstrings, prepare_corpus

LAYOUTS = [(1, 5), (1, 1), (2, None), (2, 3), (3, None), (3, 2)]


def train_lm(corpus, micro_bs, fast):
    learn = small_lm(corpus, micro_bs=micro_bs, drop_mult=2.0, cbs=[GradientClip(0.3)] + [SampledSoftmax(100)] * fast)
    return steps(learn, 20, 3e-2), flat(learn)


@pytest.mark.full
@pytest.mark.parametrize("fast", [False, True])
def test_language_model_losses_with_dropout(corpus, fast):
    expected, trained = train_lm(corpus, None, fast)
    assert (
        gap(trained, flat(small_lm(corpus))) > 0.05
        and gap(expected, steps(small_lm(corpus, drop_mult=0), 20, 3e-2)) > 1e-3
    )
    for n, micro_bs in LAYOUTS:
        results = on_ranks(n, train_lm, corpus, micro_bs, fast)
        print(n, micro_bs, gap(results[0][0], expected))
        assert gap(results[0][0], expected) < 1e-4
        assert all(losses == results[0][0] and torch.equal(weights, results[0][1]) for losses, weights in results)


def train_classifier(corpus, micro_bs, frozen, double, bs=13):
    learn = small_classifier(corpus, bs, micro_bs=micro_bs, drop_mult=1.0)
    if double:
        learn.model.double()
    learn.freeze_to(frozen)
    return steps(learn, 20, 1e-2 if double else 1e-3), flat(learn)


@pytest.mark.full
@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize("frozen", [-1, -2, 0])
def test_classifier_losses_with_dropout(corpus, frozen, double):
    expected, _ = train_classifier(corpus, None, frozen, double)
    for n, micro_bs in [(1, 1), (2, None), (3, 2)]:
        results = on_ranks(n, train_classifier, corpus, micro_bs, frozen, double)
        print(n, micro_bs, gap(results[0][0], expected))
        assert gap(results[0][0], expected) < (1e-6 if double else 1e-4)
        assert all(torch.equal(weights, results[0][1]) for _, weights in results)


def test_a_rank_without_rows(corpus):
    def both():
        lm = small_lm(corpus, bs=2)
        return steps(lm, 6) + train_classifier(corpus, None, 0, True, bs=2)[0]

    assert gap(on_ranks(3, both)[0], both()) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize("kind", ["single", "multi", "regression"])
def test_each_kind_of_target_with_a_last_batch_of_one(kind):
    frame = docstrings(per_library=14)
    labels = {"single": frame.label, "multi": frame.label + ";all", "regression": frame.text.str.len() / 100}[kind]
    frame = pd.DataFrame({"text": frame.text, "label": labels}).sample(frac=1, random_state=0)
    delimiter = ";" if kind == "multi" else None
    corpus = prepare_corpus(frame[:33], "c", valid=frame[33:], label_kind=kind, label_delim=delimiter, workers=1)

    def work(micro_bs):
        learn = small_classifier(corpus, bs=8, micro_bs=micro_bs)
        with learn.distrib_ctx():
            learn.fit(2, 1e-3)
        assert [len(y) for _, y in learn.dls.train] == [8, 8, 8, 8, 1]
        return learn.step_losses.seen + list(learn.final_record), learn.predict("Close the socket.")[0]

    (expected, label), (found, _) = work(None), on_ranks(2, work, 1)[1]
    assert gap(found, expected) < 1e-4
    assert (
        label in corpus.classes if kind == "single" else isinstance(label, float) or set(label) <= set(corpus.classes)
    )


@pytest.mark.full
def test_validation_counts_every_item_once(corpus):
    def work(micro_bs):
        lm = small_lm(corpus, micro_bs=micro_bs, metrics=[accuracy, Perplexity(), top_k_accuracy])
        classifier = small_classifier(corpus, micro_bs=micro_bs, metrics=[accuracy, F1Score(average="macro"), RocAuc()])
        with lm.distrib_ctx(), classifier.distrib_ctx():
            return [*lm.validate(), *classifier.validate()], lm.get_preds(), classifier.get_preds()

    _, (p, y), (q, labels) = work(None)
    p, y = p[y >= 0], y[y >= 0]
    assert len(y) == corpus.valid.n_tokens - 1 and labels.tolist() == corpus.valid.targets.tolist()
    nll = torch.nn.functional.nll_loss
    expected = [nll(p.log(), y), accuracy(p, y), nll(p.log(), y).exp(), top_k_accuracy(p, y)]
    expected += [nll(q.log(), labels), accuracy(q, labels), F1Score(average="macro")(q.argmax(1), labels)]
    expected.append(RocAuc().func(labels.numpy(), q.numpy(), multi_class="ovr"))
    expected = torch.tensor([float(value) for value in expected])
    for n, micro_bs in [(1, None), (2, 4), (3, None)]:
        for scores, _, (predictions, _) in on_ranks(n, work, micro_bs):
            assert gap(torch.tensor(scores) / expected.clamp(min=1), expected / expected.clamp(min=1)) < 1e-5
            assert gap(predictions, q) < 1e-6


@pytest.mark.parametrize("kind", SMALL)
def test_gradients_are_reduced_once_a_step(corpus, kind):
    def work():
        learn, sizes, all_reduce = SMALL[kind](corpus, micro_bs=2), [], dist.all_reduce
        dist.all_reduce = lambda tensor, **how: (sizes.append(tensor.numel()), all_reduce(tensor, **how))[1]
        steps(learn, 5)
        return sizes, sum(p.numel() for p in learn.model.parameters())

    sizes, n_parameters = on_ranks(2, work)[0]
    besides = 13 * 20 * 16 * 2 + 3 if kind == "lm" else 13 * 48 + 3  # Looked-up rows and features; pooled vectors
    assert n_parameters < sum(sizes) / 5 <= n_parameters + besides
