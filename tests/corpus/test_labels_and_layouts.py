"Labels as tools spell them, and the folders that data sets come in."

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ulmfit_dist.base.errors import UlmfitError
from ulmfit_dist.base.options.groups import Reading, Tokenizing
from ulmfit_dist.corpus.prepare import plan_tokenizer, prepare, prepare_corpus
from ulmfit_dist.readers import classes
from ulmfit_dist.readers.source_text import SourceText
from ulmfit_dist.readers.sources import Reader, Source


def labelled(cells, **options):
    pd.DataFrame({"text": [f"note {n}" for n in range(len(cells))], "label": cells}, dtype=object).to_csv("t.csv")
    return prepare_corpus("t.csv", "corpus", valid_pct=0, **options)


@pytest.mark.parametrize(
    "cells, options, kind, labels",
    [
        (["1", "1.0", "1.000e+00", "0.0", "+1"], {}, "single", ["1", "1", "1", "0.0", "1"]),
        (["True", "TRUE", "false"], {}, "single", ["TRUE", "TRUE", "false"]),
        (["pos", "Pos", "pos", "\ufeffpo\u00ads\u200b", "\u200b", "no"], {}, "single", [*["pos"] * 4, None, "no"]),
        (["❤\ufe0f", "❤", "été", "ÉTÉ \u200e"], {}, "single", ["❤", "❤", "été", "été"]),
        (["🏴\U000e0061", "🏴\U000e0062"], {}, "single", ["🏴\U000e0061", "🏴\U000e0062"]),
        (["a;A;b", "a;B\u2060"], {"label_delim": ";"}, "multi", [["a", "b"], ["a", "b"]]),
        (["01", "1"], {}, "single", ["01", "1"]),
        (["-1", "1", "0"], {}, "single", ["-1", "1", "0"]),
        (["1", "NA", "2", ""], {}, "single", ["1", None, "2", None]),
        (["1", "NA", "2"], {"label_kind": "single"}, "single", ["1", "NA", "2"]),
        (["EU", "NA", "nan", "#N/A"], {}, "single", ["EU", "NA", None, None]),
        (["eng", "nan"], {}, "single", ["eng", "nan"]),
        (["3.1", "3.10", "3.2"], {}, "single", ["3.1", "3.10", "3.2"]),
        (["[spam]", "[ham]"], {}, "single", ["[spam]", "[ham]"]),
        (["0.5", "0.50", "1.00"], {}, "regression", [0.5, 0.5, 1]),
        (["0.5", "n/a", "2", "#DIV/0!"], {}, "regression", [0.5, None, 2, None]),
        (["1,234.5", "2"], {}, "regression", [1234.5, 2]),
        (["1\xa0234,5", "0,25"], {}, "regression", [1234.5, 0.25]),
        (["1,0625", "2,5"], {}, "regression", [1.0625, 2.5]),
        (["０．５", "−2"], {}, "regression", [0.5, -2]),
        (["3,5", "4"], {"label_kind": "regression"}, "regression", [3.5, 4]),
        ([[0.5, 1], [2, 3]], {}, "regression", [[0.5, 1], [2, 3]]),
        ([["a", "it's"], [], None], {}, "multi", [["a", "it's"], None, None]),
        ([["a", "b"], [], None], {"no_class": ""}, "multi", [["a", "b"], [], []]),
        (["a;b", "None", ""], {"label_delim": ";", "no_class": "none"}, "multi", [["a", "b"], [], None]),
        ([["a"], ["b", "b"], []], {}, "single", ["a", "b", None]),
        ([["a"], ["b"]], {"label_kind": "multi"}, "multi", [["a"], ["b"]]),
        (["C#", "F#", "Arts, Crafts"], {}, "single", ["C#", "F#", "Arts, Crafts"]),
        (["__label__a __label__b", "__label__a"], {}, "multi", [["a", "b"], ["a"]]),
        ([np.array(["a", "b"]), ("b",), {"a"}, [np.str_("b")]], {}, "multi", [["a", "b"], ["b"], ["a"], ["b"]]),
        (['["a", "b"]', "a"], {"label_delim": ","}, "multi", [["a", "b"], ["a"]]),
        ([[3, 7], [7]], {}, "multi", [["3", "7"], ["7"]]),
        ([[0, 1, 1], np.array([1.0, 0, 0]), [0, 0, 0]], {}, "multi", [["1", "2"], ["0"], []]),
    ],
)
def test_labels_are_read_as_they_were_meant(cells, options, kind, labels):
    corpus = labelled(cells, **options)
    assert (corpus.label_kind, corpus.train.labels) == (kind, labels)


def test_spellings_that_a_stored_corpus_has_as_two_classes_stay_two(monkeypatch):
    cells = ["Pos", "pos", "neg", "pos"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("ulmfit_dist.readers.label_cells.class_key", str)
        stored = labelled(cells)
    assert labelled(cells).fingerprint == stored.fingerprint and stored.train.labels == cells
    test = prepare_corpus([("a", "pos"), ("b", "Pos"), ("c", "NEG")], "test", like=stored, valid_pct=0)
    assert (test.classes, test.train.labels) == (stored.classes, ["pos", "Pos", "neg"])


def test_a_row_of_zeros_and_ones_is_the_target():
    rows = np.random.default_rng(0).integers(2, size=(5, 12)).tolist()
    assert (
        prepare_corpus([(f"note {n}", row) for n, row in enumerate(rows)], "c", valid_pct=0).train.targets.tolist()
        == rows
    )


def test_columns_without_a_score_are_unlabelled():
    table = {"text": list("wxyz"), "rude": [1, 0, None, -1], "long": [0, 0, None, -1]}
    assert prepare_corpus(table, "c", valid_pct=0, label_col="rude,long").train.labels == [["rude"], [], None, None]


@pytest.mark.parametrize(
    "cells, message",
    [
        ([0.5, 1.5, "about 2", 2.5], "t.csv, line 4 has the label 'about 2', among numbers"),
        (["3,5", "4"], "line 2 has the label '3,5'.*--label-kind regression.*--label-delim"),
        (["1,234", "5"], "Write numbers without separators"),
        (list(range(100)), "Nearly every document has a label of its own.*--label-col"),
        ([f"id-{n}" for n in range(100)], "Nearly every document"),
    ],
)
def test_doubtful_labels_are_refused(cells, message):
    with pytest.raises(UlmfitError, match=message):
        labelled(cells)
    assert labelled(cells, label_col="none").label_kind is None


def test_the_number_of_classes_has_a_limit(monkeypatch):
    monkeypatch.setattr(classes, "MAX_CLASSES", 5)
    with pytest.raises(UlmfitError, match="more than 5 classes"):
        labelled(list("abcdef") * 3)


def lines(part, n, pattern):
    return "".join(pattern.format(text=f"{part} note {i}", label="ab"[i % 2], i=i, bit=i % 2) + "\n" for i in range(n))


def split(name, pattern, header=""):
    return {name.format(part): header + lines(part, n, pattern) for part, n in [("train", 6), ("test", 4)]}


CSV = split("{}.csv", "{text},{label}", "text,label\n")
CLUTTER = {"classes.txt": "a\nb\n", "README.txt": "About", "whatever.txt": "Made in May.", "metadata.json": '{"v": 1}'}
LAYOUTS = {
    "clutter": CSV | CLUTTER,
    "open in Excel": CSV | {"~$train.xlsx": ""},
    "nested": {f"data/{name}": text for name, text in CSV.items()} | {"README.md": "About"},
    "long names": split("reviews_{}ing_v2.tsv", "{text}\t{label}", "text\tlabel\n"),
    "fasttext": split("cooking.{}", "__label__{label} {text}") | {"readme.txt": "About"},
    "unlabelled first": CSV | {"dev.csv": "id,text\n1,dev note\n"},
    "parallel": split("{}_text.txt", "{text}") | split("{}_labels.txt", "{label}") | {"mapping.txt": "0\ta\n"},
    "x and y": split("x_{}.txt", "{text}") | split("y_{}.txt", "{label}") | {"labels.csv": "Label;English\na;A\n"},
    "suffixes": split("news.{}.data", "{text}") | split("news.{}.labels", "{label}"),
    "in folders": split("{}/seq.in", "{text}") | split("{}/label", "{label}"),
    "tables": split("X_{}.csv", "{i},{text}", "id,text\n") | split("y_{}.csv", "{i},{label}", "id,mood\n"),
    "class folders": {
        f"news-bydate-{part}/{'ab'[i % 2]}/{i}": f"{part} note {i}"
        for part, n in [("train", 6), ("test", 4)]
        for i in range(n)
    }
    | {"classes.txt": "a\nb\n"},
}


def folder_of(files):
    for name, text in files.items():
        (path := Path("set", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return "set"


def pairs(corpus):
    return [sorted(zip(map(corpus.tokenizer.decode, side), side.labels)) for side in (corpus.train, corpus.valid)]


def expected(part, n):
    return [(f"{part} note {i}", "ab"[i % 2]) for i in range(n)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_documents_and_nothing_else(name):
    corpus = prepare_corpus(folder_of(LAYOUTS[name]), "c", min_freq=1)
    assert [[label for _, label in side] for side in pairs(corpus)] == [list("ababab"), list("abab")]
    assert pairs(corpus)[0] == expected("train", 6)
    assert (
        prepare_corpus(shutil.make_archive("set", "zip", ".", "set"), "z", min_freq=1).fingerprint == corpus.fingerprint
    )


@pytest.mark.parametrize("test", ["id,text\n1,test note\n", "text,mood\ntest note,\n", "text,mood\ntest note,-1\n"])
def test_a_test_file_without_labels_does_not_validate(test, capsys):
    files = {"train.csv": "text,mood\n" + lines("train", 40, "{text},{bit}"), "test.csv": test}
    corpus = prepare_corpus(folder_of(files | {"sample_submission.csv": "id,mood\n1,0\n"}), "c", label_col="mood")
    assert len(corpus.train.labelled) + len(corpus.valid.labelled) == 40 == len(corpus.train) + len(corpus.valid)
    assert corpus.classes == ["0", "1"] and len(corpus.valid)
    said = capsys.readouterr().err
    assert "test has no labels" in said and "sample_submission.csv" in said


def test_minus_one_stays_a_class_in_a_sorted_split():
    table = "text,label\n" + lines("x", 300, "{text},-1") + lines("y", 300, "{text},1")
    corpus = prepare_corpus(folder_of({"train.csv": table, "test.csv": table}), "c")
    assert (corpus.classes, len(corpus.valid.labelled)) == (["-1", "1"], 600)


def test_one_pair_of_files_and_a_list_of_classes():
    folder = folder_of({"reviews.txt": "One\n\nThree\nFour\nFive\n", "labels.txt": "a\nb\n\na\nb\n"})
    assert prepare_corpus(folder, "c", valid_pct=0).train.labels == ["a", None, "a", "b"]
    folder_of({"labels.txt": "a\nb\n"})
    corpus = prepare_corpus(folder, "c", valid_pct=0)
    assert (len(corpus.train), corpus.label_kind) == (4, None)


@pytest.mark.parametrize(
    "files, message",
    [
        ({"train_text.txt": "x\ny\nz\n", "train_labels.txt": "a\nb\n"}, "train_text.txt, line 3 has no partner"),
        ({"x.csv": "id,text\n1,x\n2,y\n", "y.csv": "id,label\n2,a\n1,b\n"}, "differ in 'id'"),
        ({f"{task}/{name}": text for task in "pq" for name, text in CSV.items()}, "several data sets.*p/, q/"),
    ],
)
def test_a_doubtful_layout_is_refused(files, message):
    with pytest.raises(UlmfitError, match=message):
        prepare_corpus(folder_of(files), "c")


@pytest.mark.parametrize("names", [("labels.csv", "unlabelled.csv"), ("notes.csv", "letters.csv")])
def test_a_table_of_documents_may_have_a_modest_name(names):
    corpus = prepare_corpus(folder_of(dict(zip(names, CSV.values()))), "c", valid_pct=0)
    assert len(corpus.train) == 10


def test_words_of_a_split_in_other_names_mean_nothing():
    names = ["sales/test.txt", "testing/1.txt", "training/classes.txt", "training/the_last_train.txt"]
    corpus = prepare_corpus(folder_of(dict.fromkeys(names, "A text")), "c", valid_pct=0)
    assert corpus.train.labels == ["sales", "testing", "training", "training"]


@pytest.fixture(scope="module")
def hub_dataset():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["b", "a"]))
    labels = {"train": [1, 0, 1, 0, -1], "validation": [1, 0], "test": [-1] * 3, "unsupervised": [-1] * 2}
    return datasets.DatasetDict(
        {
            part: datasets.Dataset.from_dict({"text": [f"{part} {n}" for n in range(len(row))], "label": row}, features)
            for part, row in labels.items()
        }
    )


def test_a_dataset_in_memory_on_disk_and_downloaded(hub_dataset):
    hub_dataset.save_to_disk("saved", num_shards=dict.fromkeys(hub_dataset, 2))
    shutil.copy(first := "saved/train/data-00000-of-00002.arrow", "saved/train/cache-0a1b.arrow")
    shutil.copy(first, "saved/train/data-00000-of-00001.arrow")  # From an earlier save
    for part, rows in hub_dataset.items():
        Path("hub/plain_text").mkdir(parents=True, exist_ok=True)
        rows.to_parquet(f"hub/plain_text/{part}-00000-of-00001.parquet")
    for source in hub_dataset, hub_dataset.with_format("pandas"), "saved", "hub":
        corpus = prepare_corpus(source, "c")
        assert (corpus.train.labels, corpus.valid.labels) == ([*"abab", None, None, None], ["a", "b"])
    for source in hub_dataset["train"], hub_dataset["train"].to_iterable_dataset(), "saved/train":
        assert prepare_corpus(source, "c", valid_pct=0).train.labels == [*"abab", None]


def test_the_summary_is_repeated_and_can_be_silenced(capsys):
    Path("t.csv").write_text("Survey;\nText;Label\n" + lines("a", 20, "{text};{label}") + ";a\nlast note;\n")
    prepare_corpus("t.csv", "c")
    said = capsys.readouterr().err
    facts = [
        "csv",
        "delimiter ';'",
        "text from 'Text'",
        "labels from 'Label'",
        "2 classes",
        "1 of 21 documents have none",
    ]
    assert all(fact in said for fact in [*facts, "drawn at random", "above line 2", "first at t.csv, line 23"])
    prepare_corpus("t.csv", "c")
    assert capsys.readouterr().err == said
    text = SourceText(Source.of("t.csv"), None, Reading())
    prepare(text, Path("d"), plan_tokenizer(Tokenizing()), Tokenizing(), 0, quiet=True)
    assert not capsys.readouterr().err


def test_the_options_for_a_table_also_read_text_without_labels():
    files = {"a.txt": "ham;See you\nspam;Win it\n", "b.txt": "Well, well\nNo, never\n", "c.csv": "text\nYes\n"}
    reader = Reader(Reading(label_col=0), may_lack_labels=True)
    documents = reader.read(Source.of([f"{folder_of(files)}/{name}" for name in files]))
    assert [document.text for document in documents] == ["See you", "Win it", "Well, well", "No, never", "Yes"]
