"""A small GPT-2 from scratch, with a tokenizer trained on the same text, a row at a time.

python -m fastai.launch --procs 2 examples/gpt2_from_scratch.py kowiki/ runs/ko
"""

import argparse

from fastai.text.all import *
from ulmfit_dist.all import *

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="text in any language, such as WikiExtractor's output")
parser.add_argument("run", type=Path)
parser.add_argument("--vocab", type=int, default=2000)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--epochs", type=int, default=1)
args = parser.parse_args()

corpus = prepare_corpus(
    args.source, args.run / "corpus", tok="bpe", max_vocab=args.vocab, valid_pct=0.02, label_col=False
)
config = dict(n_embd=args.width, n_layer=2, n_head=2, n_positions=256, attn_pdrop=0.0, resid_pdrop=0.0)
cbs = [GradientClip(), Resumable(args.run), EncoderHandoff(args.run / "bundle")]
dls = lm_dls(corpus, bs=4, seq_len=256)
learn = lm_learner(dls, start_from="hf:gpt2", from_scratch=True, config=config, micro_bs=1, cbs=cbs)
with learn.distrib_ctx():
    learn.fit_one_cycle(args.epochs, 4e-3, pct_start=0.1)

if rank_distrib() == 0:
    unigram = np.log((corpus.counts + 1) / (corpus.counts + 1).sum())
    unigram_loss = -np.concatenate([unigram[ids] for ids in corpus.valid]).mean()
    print(json.dumps({"valid_loss": learn.final_record[1], "unigram_loss": unigram_loss}))
