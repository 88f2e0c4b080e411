from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ulmfit_dist.all import BucketBatchSampler, LMBatches, UlmfitError, lm_dls, pad_collate


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 50), min_size=8, max_size=60), st.integers(1, 8), st.integers(0, 9), st.booleans())
def test_the_sampler_gives_each_item_once_and_no_rank_an_empty_batch(lengths, world_size, spare, shuffle):
    samplers = [BucketBatchSampler(lengths, world_size + spare, shuffle, 0, r, world_size) for r in range(world_size)]
    shares = [list(sampler) for sampler in samplers]
    assert {len(share) for share in shares} == {len(samplers[0])}
    assert all(batch for share in shares for batch in share)
    assert sorted(i for share in shares for batch in share for i in batch) == list(range(len(lengths)))
    assert [sum(map(len, step)) for step in zip(*shares)] == samplers[0].batch_sizes


def test_the_sampler_refuses_what_cannot_be_shared():
    with pytest.raises(UlmfitError, match="2 items cannot be shared by 3"):
        BucketBatchSampler([1, 2], 4, rank=0, world_size=3)
    with pytest.raises(UlmfitError, match="some would get none"):
        BucketBatchSampler([1] * 9, 2, rank=0, world_size=3)


def test_collating_pads_each_field_with_its_own_value():
    rows = [dict(input_ids=[5] * n, attention_mask=np.ones(n, int), labels=torch.arange(n), name="x") for n in (1, 2)]
    batch = pad_collate(rows, pad_id=9)
    assert [batch[key].tolist()[0] for key in ("input_ids", "attention_mask", "labels")] == [[5, 9], [1, 0], [0, -100]]
    Row = namedtuple("Row", "ids score")
    batch = pad_collate([Row([], 0.5), Row([7], 1.5)])
    assert batch.ids.tolist() == [[1], [7]] and batch.ids.dtype == torch.int64 and batch.score.tolist() == [0.5, 1.5]


def test_batches_are_the_learners_and_resume_on_other_ranks(corpus):
    dl, batches = lm_dls(corpus, bs=7, seq_len=50).train, LMBatches(corpus, bs=7, seq_len=50)
    assert [y.tolist() for _, y in batches] == [y.tolist() for _, y in dl]
    stream = iter(batches)
    next(stream), next(stream)
    shares = [LMBatches(corpus, bs=7, seq_len=50, rank=rank, world_size=3) for rank in range(3)]
    for share in shares:
        share.load_state_dict(batches.state_dict())
    dl.seek(0, 1)
    joined = [torch.cat([x for x, _ in step]).tolist() for step in zip(*shares)]
    assert joined == [x.tolist() for x, _ in dl.batches(2)]
    with pytest.raises(UlmfitError, match="bs is 7 there and 8 here"):
        LMBatches(corpus, bs=8, seq_len=50).load_state_dict(batches.state_dict())
