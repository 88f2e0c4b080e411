"""What the accuracy benchmarks share: ways to a classifier from the same labels, each scored once on test data.

ulmfit is `fit_ulmfit` and scratch is `ulmfit-dist classify`, both at size tiny with their defaults. stock is fastai's
classifier from scratch, with scratch's size, epochs, batch size and rates. All three hold out a tenth of the labels
for validation; tfidf, a linear SVM on words and pairs of words, trains on all of them.

Runs are kept in $ULMFIT_DIST_WORK if that is set, so that an interrupted benchmark resumes.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import silent
from fastai.text.all import AWD_LSTM, TextDataLoaders, set_seed, text_classifier_learner
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from ulmfit_dist.all import fit_ulmfit, predict_texts, prepare_corpus
from ulmfit_dist.bundle.models import SIZES
from ulmfit_dist.schedule import classifier_stages
from ulmfit_dist.stages import Settings, classifier_defaults, train_classifier


@contextmanager
def work_folder(name: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        yield Path(os.environ.get("ULMFIT_DIST_WORK", temporary)) / name


def _predictions(bundle: str, test: pd.DataFrame) -> list[str]:
    return [result["label"] for result in predict_texts(bundle, test.text)]


def ulmfit(train: pd.DataFrame, test: pd.DataFrame, folder: Path, seed: int, unlabelled: Any) -> list[str]:
    return _predictions(fit_ulmfit(train, folder, unlabelled=unlabelled, size="tiny", seed=seed)["bundle"], test)


def before_self_training(
    train: pd.DataFrame, test: pd.DataFrame, folder: Path, seed: int, unlabelled: Any
) -> list[str]:
    "The first classifier of the `ulmfit` run, which must come before this."
    return _predictions(str(folder.with_name(f"ulmfit{seed}") / "round0"), test)


def scratch(train: pd.DataFrame, test: pd.DataFrame, folder: Path, seed: int, unlabelled: Any) -> list[str]:
    corpus = prepare_corpus(train, folder / "corpus", min_freq=2, seed=seed)
    return _predictions(train_classifier(corpus, folder, None, Settings("tiny", seed=seed))["bundle"], test)


def stock(train: pd.DataFrame, test: pd.DataFrame, folder: Path, seed: int, unlabelled: Any) -> list[str]:
    set_seed(seed)
    options = classifier_defaults(len(train) * 9 // 10, train.label.nunique(), "single")
    columns = dict(text_col="text", label_col="label")
    dls = TextDataLoaders.from_df(train, valid_pct=0.1, bs=options.pop("bs"), num_workers=0, **columns)
    learn = silent(text_classifier_learner(dls, AWD_LSTM, config=SIZES["tiny"], pretrained=False, **options))
    n_weights = sum(p.numel() for p in learn.model[0].module.rnns.parameters())
    (stage,) = classifier_stages(n_weights, dls.c, len(dls.train), pretrained=False)
    learn.fit_one_cycle(stage.epochs, stage.lr)
    return list(dls.vocab[1][learn.get_preds(dl=dls.test_dl(list(test.text)))[0].argmax(1)])


def tfidf(train: pd.DataFrame, test: pd.DataFrame, folder: Path, seed: int, unlabelled: Any) -> list[str]:
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC(random_state=seed))
    return list(model.fit(train.text, train.label).predict(test.text))


def compare(
    name: str, methods: list[Any], train: pd.DataFrame, test: pd.DataFrame, seeds: int = 1, unlabelled: Any = None
) -> dict[str, list[float]]:
    "Each method's test accuracy for each seed."
    found: dict[str, list[float]] = {}
    with work_folder(name) as folder:
        for method in methods:
            for seed in range(seeds):
                guesses = method(train, test, folder / f"{method.__name__}{seed}", seed, unlabelled)
                found.setdefault(method.__name__, []).append(float(np.mean(np.array(guesses) == test.label.to_numpy())))
                print(name, found, flush=True)
    return found
