"""What 8-bit state and a bf16 reduction do to perplexity: one epoch of WikiText-2 at size tiny, on two processes.

All three train on the sampled softmax, with 10,000 words, 64 by 72, drop_mult 0.3 and one cycle to 0.06.
"""

from typing import Any

from common import DATA, isolated, once, serve, silent, work_folder

OPTIONS = {"exact": {}, "8-bit state": {"optimizer_bits": 8}, "bf16 reduction": {"reduce_precision": "bf16"}}


def measure(path: str, name: str) -> float:
    from ulmfit_dist.all import SampledSoftmax, lm_dls, lm_learner

    learn = silent(lm_learner(lm_dls(path), "tiny", drop_mult=0.3, cbs=SampledSoftmax(), **OPTIONS[name]))
    with learn.distrib_ctx():
        learn.fit_one_cycle(1, 6e-2)
    return learn.final_record[-1]


def run() -> dict[str, Any]:
    from ulmfit_dist.corpus.prepare import prepare_corpus

    folder = work_folder("rounding")
    train, valid = (DATA / "wikitext-2" / f"{split}.txt.gz" for split in ("train", "valid"))
    path = str(prepare_corpus(train, folder / "corpus", valid=valid, max_vocab=10000).path)
    return {name: once(folder / f"{name}.json", isolated, __file__, path, name, procs=2) for name in OPTIONS}


if __name__ == "__main__":
    serve(measure)
