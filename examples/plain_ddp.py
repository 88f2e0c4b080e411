"""Texts of unequal length with DistributedDataParallel and no Learner.

python examples/plain_ddp.py reviews.csv reviews.corpus
"""

import argparse
import json
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ulmfit_dist.all import BucketBatchSampler, Corpus, pad_collate, prepare_corpus


def train(rank: int, procs: int, meeting: str, corpus: Corpus) -> None:
    dist.init_process_group("gloo", init_method=f"file://{meeting}/group", rank=rank, world_size=procs)
    samplers = BucketBatchSampler(corpus.train.lengths, bs=32), BucketBatchSampler(corpus.valid.lengths, 32, False)
    train_loader, valid_loader = (
        DataLoader(list(zip(split, split.targets.tolist())), batch_sampler=sampler, collate_fn=pad_collate)
        for split, sampler in zip((corpus.train, corpus.valid), samplers)
    )
    layers = nn.EmbeddingBag(len(corpus.vocab), 64, padding_idx=1), nn.Linear(64, len(corpus.classes))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for epoch in range(5):
        samplers[0].set_epoch(epoch)
        for (ids, labels), size in zip(train_loader, samplers[0].batch_sizes):
            # DDP averages over processes, so this is the mean over the whole batch however it was shared
            loss = nn.functional.cross_entropy(model(ids), labels, reduction="sum") * procs / size
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    counts = torch.zeros(2)
    with torch.no_grad():
        for ids, labels in valid_loader:
            counts += torch.tensor([(model(ids).argmax(1) == labels).sum(), len(labels)])
    dist.all_reduce(counts)
    if rank == 0:
        print(json.dumps({"accuracy": float(counts[0] / counts[1]), "evaluated": int(counts[1])}))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", help="with the columns text and label")
    parser.add_argument("corpus")
    parser.add_argument("--procs", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(train, (args.procs, meeting, prepare_corpus(args.csv, args.corpus)), args.procs)
