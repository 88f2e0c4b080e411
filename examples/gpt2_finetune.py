"""Fine-tune a pretrained GPT-2 in blocks of 128, stop when it no longer improves, and keep the best model.

python -m fastai.launch --procs 2 examples/gpt2_finetune.py train.txt valid.txt runs/gpt2
"""

import argparse

from fastai.text.all import *
from ulmfit_dist.all import *

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("train")
parser.add_argument("valid")
parser.add_argument("run", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--bs", type=int, default=8, help="blocks in a step, over all processes")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()

corpus = prepare_corpus(args.train, args.run / "corpus", valid=args.valid, tok=f"hf:{args.model}")
dls = lm_dls(corpus, bs=args.bs, seq_len=128, path=args.run)
learn = lm_learner(dls, start_from=f"hf:{args.model}", micro_bs="auto", cbs=GradientClip())
cbs = [SaveModelCallback(), EarlyStoppingCallback(patience=1), EncoderHandoff(args.run / "bundle")]
with learn.distrib_ctx():
    before = learn.validate()[0]
    learn.fit(args.epochs, args.lr, cbs=cbs)
    by_epoch = [values[1] for values in learn.recorder.values]
    after = learn.validate()[0]
if rank_distrib() == 0:
    print(json.dumps({"before": before, "by_epoch": by_epoch, "after": after}))
