"""`same_numbers.py` prints a digest of the losses, weights and optimizer state of several short runs.

It uses public names only, so that two versions of the package can be compared by it.
"""

import hashlib

from fastai.text.all import *
from ulmfit_dist.all import *

SHAPE = dict(emb_sz=16, n_hid=24, n_layers=2)
frame = docstrings(per_library=50)
words, pieces = prepare_corpus(frame, "words", workers=1), prepare_corpus(frame, "bpe", tok="bpe", max_vocab=300)


def stock(is_lm: bool) -> Learner:
    set_seed(0)
    dls = TextDataLoaders.from_df(frame, is_lm=is_lm, bs=6, seq_len=20, seed=0, num_workers=0)
    make, config = (language_model_learner, awd_lstm_lm_config | SHAPE) if is_lm else (text_classifier_learner, SHAPE)
    return make(dls, AWD_LSTM, config=config, pretrained=False)


def lm(**options: object) -> Learner:
    return lm_learner(lm_dls(words, 13, 20), config=SHAPE, **options)


def classifier(**options: object) -> Learner:
    return clas_learner(clas_dls(words, 13), config=SHAPE, seq_len=16, max_len=40, **options)


def gpt2(**options: object) -> Learner:
    shape = dict(n_embd=16, n_layer=2, n_head=2, n_positions=64)
    return lm_learner(lm_dls(pieces, 26, 64), start_from="hf:gpt2", from_scratch=True, config=shape, **options)


CASES = {
    "language model": lm,
    "language model, micro-batches": partial(lm, micro_bs=2),
    "language model, sampled, Muon": partial(lm, micro_bs=3, cbs=[SampledSoftmax(50), Muon(), GradientClip(0.3)]),
    "language model, fp16": lambda: lm().to_fp16(),
    "language model, focal loss": partial(lm, loss_func=FocalLossFlat()),
    "classifier": classifier,
    "classifier, micro-batches": partial(classifier, micro_bs=2),
    "classifier, fp16": lambda: classifier().to_fp16(),
    "GPT-2": gpt2,
    "GPT-2, micro-batches": partial(gpt2, micro_bs=3),
    "stock language model": partial(stock, True),
    "stock classifier": partial(stock, False),
}

digests = {}
for name, make in CASES.items():
    learn, numbers = make(), []
    with learn.distrib_ctx(), learn.no_bar(), learn.no_logging():
        for frozen in (-2, 0):
            learn.freeze_to(frozen)
            learn.fit_one_cycle(1, 1e-2)
            numbers += [*learn.recorder.losses, *learn.final_record]
    numbers += learn.model.state_dict().values()
    numbers += [value for state in learn.opt.state_dict()["state"] for value in state.values()]
    data = b"".join(torch.as_tensor(value).detach().double().numpy().tobytes() for value in numbers)
    digests[name] = hashlib.sha256(data).hexdigest()[:12]
if rank_distrib() == 0:
    print(json.dumps(digests))
