"The recorded results, and the tables and plots that the docs and the README make of them."

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt
from IPython.display import Markdown
from matplotlib.axes import Axes

FILES = sorted(Path(__file__).with_name("results").glob("*.json"))
results = {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in FILES}
figures = {name: result["figures"] for name, result in results.items()}
SETS = {"trec": "TREC-6", "banking77": "banking77", "imdb": "IMDb", "swedish": "Swedish debates"}
ALL_LABELS = {"trec": 5452, "banking77": 10003}
STYLES = {"ulmfit_dist": "C0o", "SetFit": "C1s", "model2vec": "C2D", "fastText": "C3v", "TF-IDF": "C7^"}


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


def commits(name: str, *cases: str) -> str:
    "The commit that a result is from. Each sample of `few_labels` names its own, and `cases` picks among those."
    if name != "few_labels":
        return results[name]["commit"]
    return ", ".join(dict.fromkeys(one["commit"] for case in cases or figures[name] for one in figures[name][case]))


def panel(height: float = 3, **settings: object) -> Axes:
    "One plot, narrow enough to be read on a phone."
    ax = plt.subplots(figsize=(4.4, height), dpi=100, layout="constrained")[1]
    ax.set(**settings)
    return ax


def bars(title: str, values: Mapping[str, float]) -> None:
    "Ours in blue, and what it is compared with in grey."
    colours = ["grey" if name.startswith(("stock", "fastai", "Trainer")) else "C0" for name in values]
    panel(0.8 + 0.3 * len(values), title=title).barh(list(values)[::-1], [*values.values()][::-1], color=colours[::-1])
    plt.show()


def accuracy_by_labels(name: str) -> None:
    ax = panel(title=SETS[name], xscale="log", xlabel="Labels", ylabel="Test accuracy, %")
    for method, style in STYLES.items():
        found = {labels: row[method] for labels, row in figures["peers"][name].items() if method in row}
        counts = [ALL_LABELS[name] if labels == "all" else int(labels) for labels in found]
        ax.plot(counts, [100 * one["accuracy"] for one in found.values()], f"{style}-", label=method, markersize=5)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.legend()
    plt.show()


def accuracy_against(key: str, xlabel: str, unit: float = 1) -> None:
    ax = panel(title="banking77, 1,000 labels", xscale="log", xlabel=xlabel, ylabel="Test accuracy, %")
    for method, found in figures["peers"]["banking77"]["1000"].items():
        ax.plot(found[key] / unit, 100 * found["accuracy"], STYLES[method], label=method, markersize=8)
    ax.legend()
    plt.show()


def headline() -> Markdown:
    "The README's table."

    def accuracy(case: str) -> str:
        ours, tfidf = (mean(one[key] for one in figures["few_labels"][case]) for key in ("fit", "tfidf"))
        return f"{ours:.1%} (TF-IDF: {tfidf:.1%})"

    stock, exact, fast = (figures["step"][name] for name in ("stock", "exact", "fast"))
    whole = (exact["peak"] + exact["baseline"]) / (stock["peak"] + stock["baseline"])
    quicker = [theirs / ours for theirs, ours in zip(stock["turns"], exact["turns"])]
    quicker.append(figures["products"]["stock"] / figures["products"]["exact"])
    sampled = stock["step_seconds"] / fast["step_seconds"]
    export, turns = figures["serving"]["exports"]["1,000 labels, int8"], figures["scaling"]
    rows = [
        ("banking77 from 1,000 labels", accuracy("banking77-1000"), commits("few_labels", "banking77-1000")),
        ("TREC-6 from 1,000 labels", accuracy("trec-1000"), commits("few_labels", "trec-1000")),
        (
            "The banking77 model, exported with `--int8`",
            f"{mb(export['bytes'])}; {round(export['texts_a_second'], -2):,.0f} texts a second on one core",
            commits("serving"),
        ),
        (
            "Tokenizing IMDb",
            f"{figures['prepare_speed']['spacy']['speedup']} times fastai's speed",
            commits("prepare_speed"),
        ),
        (
            "Memory to train the `base` language model",
            f"{exact['peak'] / stock['peak']:.2f} of fastai's over the imports; {whole:.2f} for the whole process",
            commits("step"),
        ),
        (
            "A step of that model",
            f"{min(quicker):.1f} to {max(quicker):.1f} times fastai's speed; {sampled:.1f} with `--fast`",
            commits("step"),
        ),
        (
            "Two processes",
            f"{sum(turns['one process']) / sum(turns['two processes']):.1f} times one",
            commits("scaling"),
        ),
    ]
    return table(["", "", "At commit"], *rows)
