"""What the accuracy benchmarks share: ways to a classifier from the same labels, each scored once on test data.

Each takes the training table, in which only some rows have a label, and gives its guesses for the test texts.
The benchmarks page describes them.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import once, silent, work_folder
from fastai.text.all import (
    AWD_LSTM,
    CategoryBlock,
    ColReader,
    CrossEntropyLossFlat,
    DataBlock,
    RandomSplitter,
    TextBlock,
    awd_lstm_lm_config,
    language_model_learner,
    set_seed,
    text_classifier_learner,
    tokenize_df,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from ulmfit_dist.all import Corpus, fit_ulmfit, predict_texts, prepare_corpus
from ulmfit_dist.models.lstm_defaults import SIZES
from ulmfit_dist.models.registry import family_of
from ulmfit_dist.recipe.classifier import classifier_defaults, run_classifier
from ulmfit_dist.recipe.language_model import one_cycle_defaults


@dataclass
class Task:
    train: pd.DataFrame
    test: tuple[str, ...]
    unlabelled: list[str] | None
    seed: int
    root: Path  # Of the data set's runs

    @property
    def labelled(self) -> pd.DataFrame:
        return self.train.dropna().reset_index(drop=True)

    def folder(self, method: str) -> Path:
        return self.root / f"{method}-{len(self.labelled)}-{self.seed}"

    def guesses(self, bundle: Any) -> list[str]:
        return [result["label"] for result in predict_texts(bundle, self.test)]


def ulmfit(task: Task) -> list[str]:
    run = task.folder("ulmfit")
    earlier = next(task.root.glob(f"ulmfit-*-{task.seed}/finetune/bundle"), None)
    if earlier and not run.exists():  # The text is the same whatever has a label, so `fit` finds this stage finished
        shutil.copytree(earlier.parent, run / "finetune")
    flags = dict(teacher="none", valid_pct=0.1, seed=task.seed)
    return task.guesses(fit_ulmfit(task.train, run, unlabelled=task.unlabelled, **flags)["bundle"])


def without_self_training(task: Task) -> list[str]:
    "The first classifier of the `ulmfit` run, which must come before this."
    run = task.folder("ulmfit")
    return task.guesses(run / "round0" if (run / "round0").exists() else run)


def scratch(task: Task) -> list[str]:
    run = task.folder("scratch")
    corpus = prepare_corpus(task.labelled, run / "corpus", min_freq=2, seed=task.seed)
    return task.guesses(run_classifier(corpus, run, size="tiny", seed=task.seed)["bundle"])


def _stock_dls(table: pd.DataFrame, blocks: tuple[Any, ...], valid_pct: float, bs: int) -> Any:
    readers = dict(get_x=ColReader("text"), get_y=ColReader("label") if len(blocks) > 1 else None)
    return DataBlock(blocks, splitter=RandomSplitter(valid_pct), **readers).dataloaders(table, bs=bs, num_workers=0)


@cache
def _stock_tokens(texts: tuple[str, ...]) -> pd.DataFrame:
    return tokenize_df(pd.DataFrame({"text": texts}), "text", n_workers=1)[0]


def stock_scratch(task: Task, lm: Any = None) -> list[str]:
    set_seed(task.seed)
    table, classes = task.labelled, sorted(set(task.labelled.label))
    options = classifier_defaults(len(table) * 9 // 10, len(classes), "single")
    options["loss_func"] = CrossEntropyLossFlat(label_smoothing=options.pop("label_smoothing"))
    text = TextBlock.from_df("text", vocab=lm and lm.dls.vocab, min_freq=2, n_workers=1)
    dls = _stock_dls(table, (text, CategoryBlock(classes)), 0.1, options.pop("bs"))
    learn = silent(text_classifier_learner(dls, AWD_LSTM, config=SIZES["tiny"], pretrained=False, **options))
    if lm:
        learn.model[0].module.load_state_dict(lm.model[0].state_dict())
    for stage in family_of(learn).stages(learn.model, len(dls.train), pretrained=bool(lm)):
        learn.freeze_to(stage.freeze_to)
        learn.fit_one_cycle(stage.epochs, stage.rates)
    return list(dls.vocab[1][learn.get_preds(dl=dls.test_dl(_stock_tokens(task.test)))[0].argmax(1)])


def stock_ulmfit(task: Task) -> list[str]:
    "It takes the size of the text from the `ulmfit` run, which must come before this."
    set_seed(task.seed)
    options = one_cycle_defaults(Corpus(task.folder("ulmfit") / "corpora" / "text").train.n_tokens, 72)
    text = TextBlock.from_df("text", is_lm=True, min_freq=2, n_workers=1)
    dls = _stock_dls(task.train[["text"]], (text,), 0.05, options.pop("bs"))
    lm = silent(language_model_learner(dls, AWD_LSTM, awd_lstm_lm_config | SIZES["tiny"], pretrained=False, **options))
    (stage,) = family_of(lm).stages(lm.model, len(dls.train), pretrained=False)
    lm.fit_one_cycle(stage.epochs, stage.rates)
    return stock_scratch(task, lm)


def tfidf(task: Task, class_weight: str | None = None) -> list[str]:
    svm = LinearSVC(random_state=task.seed, class_weight=class_weight)
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), svm)
    return list(model.fit(task.labelled.text, task.labelled.label).predict(task.test))


METHODS = [ulmfit, without_self_training, scratch, stock_scratch, tfidf]


def compare(
    name: str,
    train: pd.DataFrame,
    test: pd.DataFrame,
    labels: int,  # The first so many rows of `train` keep theirs
    methods: list[Callable[[Task], list[str]]] = METHODS,
    seeds: int = 1,
    unlabelled: list[str] | None = None,
) -> dict[str, list[float]]:
    "Each method's test accuracy for each seed."
    train, found = train.assign(label=train.label.where(np.arange(len(train)) < labels)), {}
    for method in methods:
        for seed in range(seeds):
            task = Task(train, tuple(test.text), unlabelled, seed, work_folder(name))
            guesses = once(task.folder(method.__name__).with_suffix(".json"), method, task)
            found.setdefault(method.__name__, []).append(float(np.mean(test.label.to_numpy() == guesses)))
            print(name, labels, found, flush=True)
    return found
