"""A stock fastai script on several processes. The import of ulmfit_dist is its only change.

python -m fastai.launch --procs 2 examples/stock_imdb.py aclImdb/train
"""

import argparse

from fastai.text.all import *
from fastai.distributed import *
from ulmfit_dist.all import *

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", type=Path, help="a folder with a folder of .txt files for each label")
parser.add_argument("--seq-len", type=int, default=72)
parser.add_argument("--bs", type=int, default=16, help="rows on each process")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--pretrained", action="store_true", help="download fastai's WT103 model, instead of a tiny one")
args = parser.parse_args()
set_seed(0)
shape = {} if args.pretrained else dict(emb_sz=64, n_hid=128, n_layers=2)

dls = TextDataLoaders.from_folder(args.path, is_lm=True, valid_pct=0.1, seq_len=args.seq_len, bs=args.bs)
options = dict(config=awd_lstm_lm_config | shape, pretrained=args.pretrained, metrics=[accuracy, Perplexity()])
learn = rank0_first(language_model_learner, dls, AWD_LSTM, drop_mult=0.3, **options).to_fp16()
learn.unfreeze()
with learn.distrib_ctx():
    learn.fit_one_cycle(args.epochs, 1e-2)
    learn.save_encoder("encoder")
lm_loss = learn.final_record[1]

dls = TextDataLoaders.from_folder(args.path, valid_pct=0.1, text_vocab=dls.vocab, seq_len=args.seq_len, bs=args.bs)
options = dict(config=shape, pretrained=False, seq_len=args.seq_len, metrics=accuracy)
learn = rank0_first(text_classifier_learner, dls, AWD_LSTM, **options).to_fp16()
learn.load_encoder("encoder").unfreeze()
with learn.distrib_ctx():
    learn.fit_one_cycle(args.epochs, 1e-2)
if rank_distrib() == 0:
    print(
        json.dumps({"lm_valid_loss": lm_loss, "valid_loss": learn.final_record[1], "accuracy": learn.final_record[2]})
    )
