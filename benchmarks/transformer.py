"""Fine-tuning distilgpt2 on WikiText-2 in blocks of 128, 8 to a step, beside Hugging Face's Trainer.

Three steps with clipping at 1, the first not timed. Memory is the process's peak less what it held before the model.
Time is from a second run, in which glibc keeps freed memory.
"""

import gzip
import tempfile
from pathlib import Path
from typing import Any

from common import DATA, KEEP_MEMORY, clock, isolated, peak, serve, silent

MODEL, STEPS = "distilbert/distilgpt2", 3


def measure(path: str, name: str) -> dict[str, Any]:
    import torch
    from fastai.text.all import Callback, GradientClip, ShortEpochCallback
    from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

    from ulmfit_dist.all import BlockDataset, lm_dls, lm_learner

    ticks, before = [], peak()
    if name == "Trainer":
        timer = TrainerCallback()
        timer.on_step_end = lambda *args, **kwargs: ticks.append(clock())
        options = dict(
            max_steps=STEPS, per_device_train_batch_size=8, save_strategy="no", report_to=[], disable_tqdm=True
        )
        settings = TrainingArguments(f"{path}.out", use_cpu=not torch.cuda.is_available(), **options)
        model = AutoModelForCausalLM.from_pretrained(MODEL)
        Trainer(model, settings, train_dataset=BlockDataset(path), callbacks=[timer]).train()
    else:
        dls = lm_dls(path, bs=8, seq_len=128)
        cbs = [
            GradientClip(),
            Callback(after_step=lambda cb: ticks.append(clock())),
            ShortEpochCallback((STEPS - 1.5) / len(dls.train)),
        ]
        silent(lm_learner(dls, start_from=f"hf:{MODEL}", micro_bs=1 if name == "micro_bs=1" else None, cbs=cbs)).fit(
            1, 5e-5
        )
    assert len(ticks) == STEPS
    return dict(step_seconds=(ticks[-1] - ticks[0]) / (STEPS - 1), peak=peak() - before)


def run() -> dict[str, Any]:
    from ulmfit_dist.corpus.prepare import prepare_corpus

    with (
        tempfile.TemporaryDirectory() as folder,
        gzip.open(DATA / "wikitext-2" / "train.txt.gz", "rt", encoding="utf-8") as file,
    ):
        corpus = prepare_corpus([file.read(50_000)], Path(folder) / "corpus", valid=[file.read(300)], tok=f"hf:{MODEL}")
        return {
            name: {
                "peak": isolated(__file__, str(corpus.path), name)["peak"],
                "step_seconds": isolated(__file__, str(corpus.path), name, env=KEEP_MEMORY)["step_seconds"],
            }
            for name in ("Trainer", "ours", "micro_bs=1")
        }


if __name__ == "__main__":
    serve(measure)
