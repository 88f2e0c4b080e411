"""The blocks of a prepared corpus through Hugging Face's own Trainer.

python -m fastai.launch --procs 2 examples/hf_trainer.py train.txt valid.txt runs/trainer
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from ulmfit_dist.all import BlockDataset, prepare_corpus

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("valid")
parser.add_argument("run", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--bs", type=int, default=4, help="blocks in a step, on each process")
args = parser.parse_args()

corpus = prepare_corpus(args.train, args.run / "corpus", valid=args.valid, tok=f"hf:{args.model}")
on_cpu = {} if torch.cuda.is_available() else dict(use_cpu=True, ddp_backend="gloo")
settings = TrainingArguments(
    args.run,
    num_train_epochs=1,
    learning_rate=1e-4,
    per_device_train_batch_size=args.bs,
    per_device_eval_batch_size=args.bs,
    save_strategy="no",
    report_to=[],
    **on_cpu,
)
train, valid = (BlockDataset(corpus, block_size=128, split=split) for split in ("train", "valid"))
trainer = Trainer(AutoModelForCausalLM.from_pretrained(args.model), settings, train_dataset=train, eval_dataset=valid)
before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(json.dumps({"before": before, "after": after}))
