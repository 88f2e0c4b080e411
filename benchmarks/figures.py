"The recorded results, and the tables and plots that the docs and the README make of them."

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt
from IPython.display import Markdown

FILES = sorted(Path(__file__).with_name("results").glob("*.json"))
results = {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in FILES}
figures = {name: result["figures"] for name, result in results.items()}
SETS = {"trec": "TREC-6", "banking77": "banking77", "imdb": "IMDb", "swedish": "Swedish debates"}
SETS |= {"uneven": "banking77, uneven", "custrev": "Customer reviews", "subj": "Subjectivity"}
LABELS = {"0": "Names only", "100": "100", "suggested": "300, suggested", "500": "500", "1000": "1,000"}


def table(*rows: Iterable[object]) -> Markdown:
    cells = [list(map(str, row)) for row in rows]
    return Markdown("\n".join(f"| {' | '.join(row)} |" for row in (cells[0], ["---"] * len(cells[0]), *cells[1:])))


def gb(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:.2f} GB"


def mb(n_bytes: float) -> str:
    return f"{n_bytes / 1e6:,.1f} MB"


def percent(scores: Sequence[float]) -> str:
    "Their mean, and their range if they have one."
    low, high = 100 * min(scores), 100 * max(scores)
    return f"{100 * mean(scores):.1f}" + (f" ({low:.1f}–{high:.1f})" if low < high else "")


def times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.2g}×"


def accuracy_by_labels() -> None:
    "A plot for each labelled set, narrow enough to be read on a phone."
    methods = [
        ("accuracy", "fit's small LSTM", "C0o-"),
        ("teacher_accuracy", "fit's teacher", "C0o:"),
        ("head", "The best head", "C1s-"),
        ("tfidf", "TF-IDF", "C7^-"),
    ]
    for name, curve in figures["label_curves"].items():
        ax = plt.subplots(figsize=(4.4, 2.6), dpi=100, layout="constrained")[1]
        for key, method, style in methods:
            ax.plot([f"{int(n):,}" for n in curve], [100 * one[key] for one in curve.values()], style, label=method)
        ax.set(title=SETS[name], xlabel="Labels", ylabel="Test accuracy, %")
        ax.legend()
        plt.show()


def headline() -> Markdown:
    "The README's table, with the conditions of each figure."

    def accuracy(case: str) -> str:
        ours, head, tfidf = (mean(one[key] for one in figures["few_labels"][case]) for key in ("fit", "head", "tfidf"))
        return f"{ours:.1%}, against {head:.1%} for a linear head on a 90 MB transformer and {tfidf:.1%} for TF-IDF"

    stock, exact, fast = (figures["step"][name] for name in ("stock", "exact", "fast"))
    quicker, sampled = (stock["step_seconds"] / one["step_seconds"] for one in (exact, fast))
    export = figures["serving"]["exports"]["`export --int8`"]
    sooner = {size: one["stock"]["seconds"] / one["ours"]["seconds"] for size, one in figures["lm_stock"].items()}
    longest = figures["lm_time"]["runs"][-1]
    few = "accuracy-from-a-few-labels"
    rows = [
        (
            "Reaching the perplexity that stock fastai has after two epochs of WikiText-2",
            "a-language-model",
            f"{sooner['tiny']:.1f} times sooner at size `tiny`, and {sooner['small']:.1f} times at size `small`",
        ),
        (
            f"Test perplexity on WikiText-2, after {longest['wall'] / 60:.0f} minutes on one core",
            "a-language-model",
            f"{figures['lm_time']['test_perplexity']:.1f}",
        ),
        (
            "Memory to train fastai's own AWD-LSTM, with 60,000 words and 64 × 72 tokens",
            "a-training-step",
            f"{exact['peak'] / stock['peak']:.0%} of fastai's",
        ),
        (
            "Speed of one such training step",
            "a-training-step",
            f"{sampled:.1f} times fastai's with the sampled softmax, and {quicker:.1f} times with the exact one",
        ),
        (
            "Tokenizing IMDb with spaCy, on two cores",
            "preparing-text",
            f"{figures['prepare_speed']['spacy']['speedup']} times fastai's speed",
        ),
        ("Accuracy on banking77 from the names of its 77 classes alone", few, accuracy("banking77-0")),
        (
            "From those names and 300 texts that `ulmfit-dist suggest` chose for labelling",
            few,
            accuracy("banking77-suggested"),
        ),
        ("From 1,000 random labels, with 9,003 unlabelled texts", few, accuracy("banking77-1000")),
        (
            "That classifier, exported with `--int8`",
            "serving",
            f"{mb(export['bytes'])}, and {export['texts_a_second']:,.0f} texts a second on one core",
        ),
    ]
    links = ([f"[{name}](benchmarks.ipynb#{place})", figure] for name, place, figure in rows)
    return table(["What was measured", "Result"], *links)
