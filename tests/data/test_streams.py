import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ulmfit_dist.all import DistributedLMDataLoader, clas_dls, lm_dls
from ulmfit_dist.data import streams
from ulmfit_dist.data.layout import Layout, micro_batches
from ulmfit_dist.data.texts import IGNORE, InMemory, Texts

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
documents = st.lists(st.integers(1, 40), min_size=1, max_size=20).filter(lambda lengths: sum(lengths) > 1)


def numbered(lengths, backwards=False):
    "Documents in which no id occurs twice."
    return Texts(InMemory(np.split(np.arange(sum(lengths)) + 2, np.cumsum(lengths)[:-1])), backwards=backwards)


@pytest.mark.full
@seeded
@given(documents, st.integers(1, 20), st.integers(1, 12), st.integers(1, 8), st.booleans(), st.integers(0, 3))
def test_every_token_is_a_target_once_and_rows_continue(lengths, bs, seq_len, world_size, backwards, epoch):
    texts, lanes = numbered(lengths, backwards), {}
    for rank in range(world_size):
        dl = DistributedLMDataLoader([], bs, seq_len, shuffle=True, texts=texts)
        dl.seek(0, epoch)
        batches = list(dl)
        assert len(batches) == len(dl)
        for row in Layout(rank, world_size).rows(bs):
            assert row not in lanes
            pairs = [pair for x, y in batches for pair in zip(x[row].tolist(), y[row].tolist())]
            lanes[row] = [pair for pair in pairs if pair[1] != IGNORE]
            assert lanes[row] == pairs[: len(lanes[row])] and len(pairs) - len(lanes[row]) <= 1
    pairs = [pair for row in range(bs) for pair in lanes[row]]
    stream = [pairs[0][0], *(target for _, target in pairs)]
    assert [given for given, _ in pairs] == stream[:-1]
    assert sorted(stream) == list(range(2, sum(lengths) + 2))
    for document in (texts[i].tolist() for i in range(len(lengths))):
        assert stream[stream.index(document[0]) :][: len(document)] == document


@seeded
@given(
    documents, st.integers(1, 6), st.integers(2, 9), st.integers(0, 9), st.sampled_from([streams.Lanes, streams.Blocks])
)
def test_seeking_gives_the_batches_that_reading_does(lengths, bs, seq_len, start, kind):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "MAX_UNITS", 3)
        patch.setattr(streams, "READ_AHEAD", 40)
        stream = kind(numbered(lengths), bs, seq_len, np.random.default_rng(0))
        whole, rest = ([[a.tolist() for a in batch] for batch in stream.batches(at)] for at in (0, start))
    assert rest == whole[start:] and len(whole) == stream.n_steps
    targets = [t for _, y in whole for row in y for t in row if t != IGNORE]
    unpredicted = 1 if kind is streams.Lanes else -(-sum(lengths) // seq_len)
    assert len(targets) == len(set(targets)) == sum(lengths) - unpredicted


@seeded
@given(st.lists(st.integers(1, 999), max_size=40), st.integers(1, 8), st.integers(1, 9))
def test_documents_are_dealt_once_and_evenly(lengths, world_size, micro_bs):
    hands = [Layout(rank, world_size).deal(lengths) for rank in range(world_size)]
    assert sorted(row for hand in hands for row in hand) == list(range(len(lengths)))
    loads = [sum(lengths[row] for row in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(lengths, default=0)
    runs = micro_batches(hands[0], micro_bs)
    assert sum(runs, []) == hands[0] and all(0 < len(run) <= micro_bs for run in runs)


@pytest.mark.parametrize("make", [lm_dls, clas_dls])
def test_the_order_depends_on_seed_fit_and_epoch_alone(corpus, make):
    def first(seed, fit, epoch):
        dl = make(corpus, bs=8, seed=seed).train
        dl.seek(fit, epoch)
        return str(dl.one_batch()[0].tolist())

    assert first(0, 0, 0) == first(0, 0, 0)
    assert len({first(0, 0, 0), first(1, 0, 0), first(0, 1, 0), first(0, 0, 1)}) == 4


def test_documents_are_batched_with_others_of_their_length(corpus):
    def padded(order):
        return sum(
            corpus.train.lengths[batch].max() * len(batch) for batch in np.split(order, range(16, len(order), 16))
        )

    order = np.array(clas_dls(corpus, bs=16).train.get_idxs())
    assert padded(order) < 0.75 * padded(np.random.default_rng(0).permutation(order))
