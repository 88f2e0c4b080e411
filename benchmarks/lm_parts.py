"""What each part of the language model's recipe gives, by leaving it out.

Every row trains size `tiny` on the same 600,000 tokens or so. A part is worth its time if the perplexity falls by more
than the time would have given, which is about 2% for each tenth. The fine-tuning starts from the WikiText-2 model.
"""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from common import clock, once, silent, work_folder
from lm_release import corpora

STEPS = 500
CORPORA = "WikiText-2, words", "Swedish, words", "Korean, subwords"
PARTS = [
    "The whole recipe",
    "Random starting vectors",
    "No shared spelling",
    "Adam for the words, and so no shared spelling",
    "fastai's dropout",
    "fastai's batch",
    "fastai's one cycle",
    "With Muon",
]


def trained(corpus: Any, part: str, start: Any = None) -> tuple[Any, dict[str, float]]:
    from fastai.text.all import Callback, combined_cos

    from ulmfit_dist.all import Muon, lm_dls, lm_learner
    from ulmfit_dist.lm.defaults import Batch
    from ulmfit_dist.lm.fit import defaults_for, language_model_runner
    from ulmfit_dist.lm.training import StartWords, train_by
    from ulmfit_dist.lm.word_updates import WordUpdates

    learn = silent(lm_learner(lm_dls(corpus), "tiny", start_from=start, cbs=[Muon()] * (part == "With Muon")))
    steps, batch = (STEPS // 4, Batch(64, 72)) if part == "fastai's batch" else (STEPS, Batch(32, 36))
    recipe = defaults_for(learn, start is not None).for_steps(steps // 2 if start else steps, batch)
    if part == "fastai's batch":
        recipe = replace(recipe, lr=2 * recipe.lr)
    if part == "fastai's dropout":
        recipe = replace(recipe, drop_mult=1.0)
    cycle = combined_cos(0.25, 1.5 * recipe.lr / 25, 1.5 * recipe.lr, 0)
    changes = {
        "Random starting vectors": [("ulmfit_dist.lm.training.starting_embedding", lambda table, _: table.detach())],
        "No shared spelling": [(WordUpdates, "_share", lambda *_: None)],
        "Adam for the words, and so no shared spelling": [(WordUpdates, "before_step", lambda _: None)],
        "fastai's one cycle": [(type(recipe), "rate_at", lambda _, at: cycle(at))],
        "The mean for new words": [(StartWords, "before_fit", lambda _: None)],
    }
    ended = []
    with ExitStack() as stack:
        for change in changes.get(part, []):
            stack.enter_context(patch(*change) if isinstance(change[0], str) else patch.object(*change))
        runner, began = stack.enter_context(language_model_runner(learn)), clock()
        learn.dls.loaders[1] = learn.dls.valid.new(bs=16)
        stack.enter_context(patch("ulmfit_dist.lm.training.validation_batches", lambda *_: (1, 40)))
        train_by(runner, recipe, part != "The exact softmax", [Callback(after_train=lambda _: ended.append(clock()))])
    return learn, {"seconds": ended[-1] - began, "perplexity": learn.final_record[-1]}


def run() -> dict[str, Any]:
    import torch

    from ulmfit_dist.all import bundle_from

    torch.set_num_threads(1)
    texts, folder = corpora(), work_folder("lm_parts")

    def measured(name: str, part: str, start: Any = None) -> dict[str, float]:
        file = folder / f"{name}-{part}-{bool(start)}.json"
        return once(file, lambda: trained(texts[name], part, start)[1])

    found = {name: {part: measured(name, part) for part in PARTS} for name in CORPORA}
    found["Swedish, words"]["The exact softmax"] = measured("Swedish, words", "The exact softmax")
    start = bundle_from(trained(texts[CORPORA[0]], PARTS[0])[0])
    found["Fine-tuning on IMDb"] = {
        part: measured("IMDb, words", part, start) for part in (PARTS[0], "The mean for new words")
    }
    return found
