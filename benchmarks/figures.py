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
    "Narrow enough to be read on a phone."
    ax = plt.subplots(figsize=(4.4, 3), dpi=100, layout="constrained")[1]
    cases = {labels: figures["few_labels"][f"banking77-{labels}"] for labels in ("0", "100", "suggested", "1000")}
    for key, name, style in (
        ("fit", "ulmfit_dist", "C0o-"),
        ("head", "Embeddings and a head", "C1s-"),
        ("tfidf", "TF-IDF", "C7^-"),
    ):
        found = {
            LABELS[labels]: 100 * mean(one[key] for one in some) for labels, some in cases.items() if key in some[0]
        }
        ax.plot([name.replace(" ", "\n") for name in found], list(found.values()), style, label=name)
    ax.set(title="banking77: 77 kinds of request", xlabel="Labels", ylabel="Test accuracy, %")
    ax.legend()
    plt.show()


def headline() -> Markdown:
    "The README's table."

    def accuracy(case: str) -> str:
        samples = figures["few_labels"][case]
        tfidf = f" (TF-IDF: {mean(one['tfidf'] for one in samples):.1%})" if "tfidf" in samples[0] else ""
        return f"{mean(one['fit'] for one in samples):.1%}{tfidf}"

    stock, exact, fast = (figures["step"][name] for name in ("stock", "exact", "fast"))
    quicker, sampled = (stock["step_seconds"] / one["step_seconds"] for one in (exact, fast))
    export = figures["serving"]["exports"]["`export --int8`"]
    few = "accuracy-from-a-few-labels"
    sooner = {size: one["stock"]["seconds"] / one["ours"]["seconds"] for size, one in figures["lm_stock"].items()}
    rows = [
        (
            "Reaching the perplexity of fastai's two epochs of WikiText-2",
            "a-language-model",
            f"{sooner['tiny']:.0f} times sooner at size `tiny`; {sooner['small']:.0f} at `small`",
        ),
        ("banking77 from the names of its classes", few, accuracy("banking77-0")),
        ("banking77 from 300 labels that `suggest` chose", few, accuracy("banking77-suggested")),
        ("banking77 from 1,000 labels", few, accuracy("banking77-1000")),
        (
            "That model, exported",
            "serving",
            f"{mb(export['bytes'])}; {export['texts_a_second']:,.0f} texts a second on one core",
        ),
        ("Tokenizing IMDb", "preparing-text", f"{figures['prepare_speed']['spacy']['speedup']} times fastai's speed"),
        (
            "Memory to train the `base` language model",
            "a-training-step",
            f"{exact['peak'] / stock['peak']:.2f} of fastai's",
        ),
        (
            "A step of that model",
            "a-training-step",
            f"{sampled:.1f} times fastai's speed; {quicker:.1f} with the exact softmax",
        ),
    ]
    return table(["", ""], *([f"[{name}](benchmarks.ipynb#{place})", figure] for name, place, figure in rows))
