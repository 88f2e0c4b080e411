"""Train one peer on the texts and labels from the standard input, and print its figures. `peers` runs this.

Each function saves its model in the working folder as `model`, and gives what labels a list of texts.
"""

import gc
import json
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path

import numpy as np

Labeller = Callable[[list[str]], Sequence[str]]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"  # Our own default teacher for short English texts
HEAD = dict(C=100, class_weight="balanced", max_iter=1000)  # scikit-learn's defaults underfit vectors of length one


def tfidf(texts: list[str], labels: list[str]) -> Labeller:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True)
    model = make_pipeline(make_union(words, characters), LinearSVC(C=0.5, class_weight="balanced", random_state=0))
    Path("model").write_bytes(pickle.dumps(model.fit(texts, labels)))
    return model.predict


def embedder(saves: bool = False) -> Callable[[list[str]], np.ndarray]:
    "The encoder's unit vectors, by plain transformers, in batches of similar length."
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    if saves:
        model.save_pretrained("model")

    @torch.inference_mode()
    def embed(texts: list[str]) -> np.ndarray:
        order = np.argsort([len(ids) for ids in tokenizer(texts)["input_ids"]])
        vectors = []
        for start in range(0, len(texts), 64):
            rows = order[start : start + 64]
            batch = tokenizer([texts[i] for i in rows], padding=True, truncation=True, return_tensors="pt")
            vectors.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(vectors)).numpy()[order.argsort()]

    return embed


def embeddings(texts: list[str], labels: list[str]) -> Labeller:
    from sklearn.linear_model import LogisticRegression

    embed = embedder(saves=not Path("model").exists())
    head = LogisticRegression(**HEAD).fit(embed(texts), labels)
    return lambda texts: head.predict(embed(texts))


def fast_text(texts: list[str], labels: list[str]) -> Labeller:
    "The settings that its tutorial arrives at, with more epochs where labels are few, and quantized."
    import fasttext

    def cleaned(text: str) -> str:
        return " ".join(re.sub(r"([.!?,'/()])", r" \1 ", text.lower()).split())

    lines = (f"__label__{label} {cleaned(text)}\n" for text, label in zip(texts, labels))
    Path("train.txt").write_text("".join(lines), encoding="utf-8")
    settings = dict(lr=1.0, epoch=max(25, 100_000 // len(texts)), wordNgrams=2, bucket=200_000, dim=50)
    model = fasttext.train_supervised("train.txt", thread=1, verbose=0, **settings)
    model.quantize("train.txt", qnorm=True, retrain=True, cutoff=50_000, thread=1)
    model.save_model("model")
    return lambda texts: [top[0].removeprefix("__label__") for top in model.predict([*map(cleaned, texts)])[0]]


def model2vec(texts: list[str], labels: list[str]) -> Labeller:
    "Its own classifier, on vectors that it distils from the encoder; or, for labels too few for that, a linear one."
    from model2vec.distill import distill
    from model2vec.train import StaticModelForClassification
    from sklearn.linear_model import LogisticRegression

    vectors = distill(ENCODER)
    if len(texts) < 1000:  # Its own stops early, by a handful of held-out texts, and does far worse
        head = LogisticRegression(**HEAD).fit(vectors.encode(texts), labels)
        vectors.save_pretrained("model")
        Path("model/head").write_bytes(pickle.dumps(head))
        return lambda texts: head.predict(vectors.encode(texts))
    pipeline = StaticModelForClassification.from_static_model(model=vectors).fit(texts, labels).to_pipeline()
    pipeline.save_pretrained("model")
    return pipeline.predict


def setfit(texts: list[str], labels: list[str]) -> Labeller:
    "Twenty pairs of each kind for a text, as in its paper, but at most 400 steps."
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(ENCODER, head_params=HEAD)
    steps = min(400, 40 * len(texts) // 16)
    settings = TrainingArguments(num_iterations=20, max_steps=steps, seed=0, report_to="none", save_strategy="no")
    Trainer(model, settings, train_dataset=Dataset.from_dict({"text": texts, "label": labels})).train()
    model.save_pretrained("model")
    return model.predict


METHODS = {  # With the package, and the module to import before the clock starts
    "TF-IDF": (tfidf, "scikit-learn", "sklearn.svm"),
    "Embeddings and a logistic head": (embeddings, "transformers", "transformers.models.bert.modeling_bert"),
    "fastText": (fast_text, "fasttext", "fasttext"),
    "model2vec": (model2vec, "model2vec", "model2vec.train"),
    "SetFit": (setfit, "setfit", "setfit"),
}


def main(name: str) -> dict[str, object]:
    texts, labels, test_texts, test_labels = json.load(sys.stdin)
    train, package, module = METHODS[name]
    __import__(module)
    began = time.process_time()
    label = train(texts, labels)
    seconds = time.process_time() - began
    label(["Hello"])
    gc.collect()
    began = time.process_time()
    guesses = label(test_texts)
    return dict(
        texts_a_second=len(test_texts) / (time.process_time() - began),
        accuracy=sum(str(guess) == truth for guess, truth in zip(guesses, test_labels)) / len(test_labels),
        training_seconds=seconds,
        bytes=sum(file.stat().st_size for file in [Path("model"), *Path().glob("model/**/*")] if file.is_file()),
        version=version(package),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print("\n" + json.dumps(main(sys.argv[1])))
