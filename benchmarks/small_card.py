"""Peak memory with 8-bit state and with LoRA, beside the planner's prediction.

Memory is the process's peak less what it held after the imports. GPT-2 medium has its real shape and random weights.
"""

import io
import re
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

from common import isolated, once, peak, serve, silent, work_folder, zipf_corpus


def lstm(path: str) -> dict[str, Any]:
    "Three steps of the base language model, 60,000 words, 64 by 72, eight rows at a time."
    from ulmfit_dist.all import lm_dls, lm_learner
    from ulmfit_dist.base.tensors import bitsandbytes
    from ulmfit_dist.models.registry import family_of
    from ulmfit_dist.train.memory import estimate_memory

    bitsandbytes()
    dls, before = lm_dls(path), peak()
    learn = silent(lm_learner(dls, micro_bs=8, optimizer_bits=8))
    learn.fit(1, 1e-3)
    return dict(
        peak=peak() - before, predicted=estimate_memory(learn.model, family_of(learn), 72, bits=8).total(8 * 72)
    )


def lora(folder: str) -> dict[str, Any]:
    "The whole command for two steps, with its checkpoint and its bundle."
    from ulmfit_dist.base.tensors import bitsandbytes

    bitsandbytes()
    import peft  # noqa: F401
    import transformers.models.gpt2.modeling_gpt2  # noqa: F401

    from ulmfit_dist.base.options.groups import Forecast
    from ulmfit_dist.cli.doctor import predicted_memory
    from ulmfit_dist.recipe.language_model import run_lm

    before, model = peak(), f"hf:{folder}/gpt2-medium"
    with redirect_stderr(said := io.StringIO()):
        run_lm(f"{folder}/text", f"{folder}/run", model, lora=8, bs=8, seq_len=128, max_memory="3GB", epochs=1)
    found = dict(peak=peak() - before, imports=before)
    rows = int(re.search(r"(\d+) rows at a time", said.getvalue())[1])
    forecast = Forecast(model=model, lora=8, bs=rows, seq_len=128, max_memory="3GB")
    return found | dict(rows=rows, predicted=predicted_memory(forecast)[rows])


def make_gpt2_medium(folder: str) -> None:
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    from ulmfit_dist.all import docstrings, prepare_corpus

    GPT2LMHeadModel(GPT2Config(n_embd=1024, n_layer=24, n_head=16)).save_pretrained(f"{folder}/gpt2-medium")
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(f"{folder}/gpt2-medium")
    texts = list(docstrings().text)
    prepare_corpus(texts[:45], f"{folder}/text", valid=texts[45:48], tok=f"hf:{folder}/gpt2-medium")


def measure(name: str, path: str) -> Any:
    return {"lstm": lstm, "lora": lora, "make": make_gpt2_medium}[name](path)


def run() -> dict[str, Any]:
    folder = work_folder("small_card")
    corpus = zipf_corpus(Path(folder) / "corpus", 60000, 3 * 4608, 288)
    found = {
        "base, 8-bit state, 8 rows at a time": once(folder / "lstm.json", isolated, __file__, "lstm", str(corpus.path))
    }
    once(folder / "made.json", isolated, __file__, "make", str(folder))
    return found | {"GPT-2 medium, LoRA": once(folder / "lora.json", isolated, __file__, "lora", str(folder))}


if __name__ == "__main__":
    serve(measure)
