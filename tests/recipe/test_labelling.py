"From names to a model: `--classes`, `suggest`, `audit`, and `--from` a taught run."

import json
import os
from pathlib import Path

import pandas as pd
import pytest
from harness import cli, cli_until, contents, on_ranks, python, weather

from ulmfit_dist.all import (
    Predictor,
    UlmfitError,
    audit_labels,
    fit_ulmfit,
    load_bundle,
    predict_texts,
    prepare_corpus,
    suggest_texts,
)
from ulmfit_dist.readers.class_files import read_classes

BY_CHANCE = 2 / 3  # The most that guessing gets of 60, 199 times in 200; the teacher here is untrained
CLASSES = {"up": "sunny mild clear", "down": "foggy bleak damp"}


@pytest.fixture
def teacher(models):
    return models["sentence"]


def pool(n=120, n_labels=0, seed=0):
    frame = pd.DataFrame(weather(n, seed), columns=["text", "label"]).drop_duplicates("text", ignore_index=True)
    frame.insert(0, "id", frame.index + 100)
    frame.assign(label=frame.label[:n_labels]).to_csv("pool.csv", index=False)
    Path("classes.txt").write_text("".join(f"{name}\t{words}\n" for name, words in CLASSES.items()))
    return frame


def accuracy(run):
    rows = weather(60, seed=9, name="test.csv")
    return (
        sum(found["label"] == label for found, (_, label) in zip(predict_texts(run, [t for t, _ in rows]), rows)) / 60
    )


def vectors_in(run):
    return {file.name for file in Path(run, "teacher/outputs").iterdir()}


@pytest.mark.parametrize(
    "name, content",
    [
        ("c.txt", "\ufeffup\tsunny mild clear\r\n\r\ndown \t foggy bleak damp\r\n".encode()),
        ("c.txt", "Our classes\n\nClass\tDescription\nup\tsunny mild clear\ndown\tfoggy bleak damp".encode("utf-16")),
        ("c.csv", b"name;description\nup;sunny mild clear\ndown;foggy bleak damp\n"),
        ("c.csv", b"id,Description,Name\n1,sunny mild clear,up\n2,foggy bleak damp,down\n"),
        ("c.csv", b"Label,What it means\nup,sunny mild clear\ndown,foggy bleak damp\n"),
        ("c.tsv", b"up\tsunny mild clear\ndown\tfoggy bleak damp\n"),
    ],
)
def test_classes_are_read_as_people_save_them(name, content):
    Path(name).write_bytes(content)
    assert read_classes(name) == CLASSES


@pytest.mark.parametrize(
    "line, classes, said",
    [
        ("fit t.csv", "up\nleft", "line 3 has the label 'down', which is not among --classes"),
        ("suggest t.csv", "up\nleft", "not among --classes"),
        ("fit t.csv", "up\ndown\nUp", "'up' twice"),
        ("fit t.csv", "up\ndown\nLABEL_2", "such a name says nothing"),
        ("fit pool.csv --teacher none", "up\ndown", "only a teacher that is a sentence encoder"),
        ("fit pool.csv", None, "has no labels.*--classes"),
        ("suggest t.csv", None, "no text without a label"),
        ("audit pool.csv", None, "no labels to audit"),
    ],
)
def test_wrong_input_is_refused_before_any_work(line, classes, said):
    pool(20), weather(20)
    Path("c.txt").write_text(classes or "")
    command, source, *flags = line.split()
    assert pd.Series(cli([command, source, "run", *flags, *["--classes", "c.txt"] * bool(classes)], 2)).str.contains(
        said
    )[0]
    assert not Path("run/corpora").exists() and not Path("run/teacher").exists()


def test_a_suggested_table_is_filled_in_and_passed_back(teacher):
    frame = pool()
    frame.loc[::2, "text"] = "=" + frame.text[::2]
    frame.drop(columns="label").rename(columns={"text": "body"}).to_csv("pool.csv", index=False)
    line = f"run --teacher {teacher} --classes classes.txt -n 12"
    cli(f"suggest pool.csv {line} --out labels/first.csv")
    table = pd.read_csv("labels/first.csv")
    assert list(table)[:4] == ["body", "label", "suggested_label", "id"] and table.label.isna().all()
    assert table.body.str.startswith("'=").any() and not table.body.str.startswith("=").any()
    table.assign(label=frame.set_index("id").label[table.id].values).to_csv("labels/first.csv", index=False)
    assert "is left alone" in cli(f"suggest pool.csv {line} --out labels/first.csv", 2)
    before = vectors_in("run")
    second = [*map(json.loads, cli(f"suggest labels {line} --unlabelled pool.csv").splitlines())]
    assert len({int(one["id"]) for one in second} - set(table.id)) == 12 and vectors_in("run") == before
    assert all(one["text"] == frame.text[int(one["id"]) - 100] and one["label"] in CLASSES for one in second)


def test_audit_finds_wrong_labels_and_copies_that_differ(teacher):
    frame = pool(200)
    frame.loc[[3, 50, 90], "label"] = frame.label[[3, 50, 90]].map({"up": "down", "down": "up"})
    frame.loc[len(frame)] = [7, frame.text[0].upper(), "down"]
    found = audit_labels(frame, "run", teacher=teacher, n=25)
    assert {one["id"] for one in found[:2]} == {7, 100} and "same text" in found[0]["reason"]
    assert len({103, 150, 190} & {one["id"] for one in found}) >= 2
    assert all(one["given"] != one["label"] for one in found[2:])


def test_a_corrected_audit_replaces_the_labels_beside_it(teacher):
    frame = pool(60).drop(columns="id")
    truth = dict(zip(frame.text, frame.label))
    Path("labels").mkdir()
    copy = pd.DataFrame({"text": [frame.text[0].upper()], "label": ["upp"]})
    pd.concat([frame, copy]).to_csv("labels/all.csv", index=False)
    cli(f"audit labels run --teacher {teacher} -n 5 --out labels/fixes.csv")
    table = pd.read_csv("labels/fixes.csv")
    assert "upp" in set(table.label)
    table.assign(label=table.text.str.lower().map(truth), id=7).to_csv("labels/fixes.csv", index=False)
    corpus = prepare_corpus("labels", "c", valid_pct=0, workers=0)
    assert corpus.classes == ["down", "up"] and len(corpus.train.labelled) == len(frame) + 1
    again = audit_labels("labels", "run", n=100)
    assert all("same text" not in one["reason"] and one["given"] != "upp" for one in again)


def test_audit_neither_doubts_a_lone_code_nor_a_row_for_each_label(teacher):
    texts = list(pool(40).text)
    assert audit_labels([(text, str(int(n == 0))) for n, text in enumerate(texts)], "run", teacher=teacher) == []
    rows = [(text, name) for n, text in enumerate(texts) for name in ("wet", "cold")[: 1 + n % 2]]
    assert all("same text" not in one["reason"] for one in audit_labels(rows, "run", n=100))


@pytest.mark.full
def test_suggest_agrees_on_two_processes_and_then_starts_without_torch(teacher):
    pool(n_labels=10)
    line = f"suggest pool.csv {{}} --teacher {teacher} -n 8"
    alone = cli(line.format("one"))
    assert on_ranks(2, lambda: cli(line.format("two"))) == [alone, ""]
    script = "import sys; from ulmfit_dist.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    assert python("-c", script, *line.format("one").split()).stdout == alone
    next(Path("one/teacher/outputs").iterdir()).write_bytes(b"")
    assert cli(line.format("one")) == alone


@pytest.mark.full
def test_names_alone_teach_a_model_that_resumes_and_is_served_without_spacy(teacher):
    pool()
    line = f"fit pool.csv {{}} --classes classes.txt --teacher {teacher} --epochs 2 --save-every 9 --workers 0"
    result = json.loads(cli(line.format("run")))
    assert result.get("accuracy") is None and accuracy("run") > BY_CHANCE
    cli_until("killed/curves.json", line.format("killed"))
    cli(line.format("killed"))
    assert cli("predict killed test.csv") == cli("predict run test.csv")
    on_ranks(2, lambda: cli(line.format("shared")))
    assert vectors_in("shared") == vectors_in("run") and accuracy("shared") > BY_CHANCE
    before = contents("run/bundle")
    assert len(suggest_texts("pool.csv", "run", n=3)) == 3 and contents("run/bundle") == before
    Path("classes.txt").write_text("up\tfoggy\ndown\tsunny\n")
    assert "other --classes" in cli(line.format("run"), 2)

    cli("export run served")
    assert not {"spacy", "fastcore", "pyarrow"} & {
        *Path("served/requirements.txt").read_text().replace("=", " ").replace(">", " ").split()
    }
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['spacy', 'fastcore', 'pyarrow', 'torch'])); "
        "sys.path.insert(0, 'served'); from predict import load; print(load().predict('sunny mild')[0]['label'])"
    )
    assert python("-c", script).stdout == "up\n"


@pytest.mark.full
def test_following_a_run_is_a_fresh_fit_on_all_the_labels(teacher):
    frame = pool()
    quick = dict(epochs=2, valid_pct=0, workers=0)
    wrong = frame[:20].assign(label=["down"] * 8 + list(frame.label[8:20]))
    fit_ulmfit(wrong, "first", unlabelled=frame.text[20:].tolist(), teacher=teacher, **quick)
    fit_ulmfit(frame[:20], "fresh", unlabelled=frame.text[20:].tolist(), teacher=teacher, **quick)
    fit_ulmfit(frame[:20], "second", start_from="first", **quick)
    frozen = {name.split("-")[0] for name in vectors_in("first") & vectors_in("second")}
    own = [{name for name in vectors_in(run) if name.split("-")[0] in frozen} for run in ("first", "second")]
    assert own[0] and own[0] == own[1], "The frozen teacher has read a text again."
    assert accuracy("second") == pytest.approx(accuracy("fresh"), abs=0.05)

    new = [(f"return the {word} of the message", "code") for word in ("value", "name", "header", "object", "string")]
    fit_ulmfit(new, "third", start_from="second", **quick)
    assert load_bundle("third").labels.classes == ["down", "up", "code"] and accuracy("third") > 0.75
    assert next(predict_texts("third", ["return the value of the header"]))["label"] == "code"
    with pytest.raises(UlmfitError, match="began from a taught run"):
        os.remove("second/teacher/texts.json")
        fit_ulmfit(new, "third", start_from="second", **quick)


@pytest.mark.full
def test_one_label_a_class_is_not_fine_tuned_on(teacher):
    names = [first + second for first in "abcdefg" for second in "vwxyz"]
    rows = weather(70)
    result = fit_ulmfit(
        [(text, name) for (text, _), name in zip(rows, names)],
        "run",
        unlabelled=[text for text, _ in rows],
        teacher=teacher,
        epochs=1,
        workers=0,
    )
    assert result["teacher"]["way"] == "frozen" and not Path("run/teacher/fold0").exists()


@pytest.mark.full
def test_one_label_for_each_code_gives_no_score(teacher, capsys):
    rows = [(text, str(n)) for n, text in enumerate(pool(20).text[:8])]
    assert fit_ulmfit(rows, "run", teacher=teacher, epochs=1, workers=0).get("accuracy") is None
    assert "each class has one label" in capsys.readouterr().err and not Path("run/fold0").exists()


@pytest.mark.full
def test_a_following_run_has_the_labels_that_validated_and_may_add_several_classes(teacher):
    frame = pool(40)
    quick = dict(epochs=1, workers=0)
    fit_ulmfit(frame, "first", teacher=teacher, valid_pct=0.3, **quick)
    new = [(f"{verb} the {word}", name) for verb, name in [("return", "code"), ("boil", "food")] for word in "abc"]
    fit_ulmfit(new, "second", start_from="first", classes=["down", "up", "code", "food"], valid_pct=0, **quick)
    learned = json.loads(Path("second/teacher/texts.json").read_text())["labelled"]
    assert {*map(tuple, learned)} == {*zip(frame.text, frame.label), *new}


@pytest.mark.full
@pytest.mark.parametrize("columns", [["warmth"], ["warmth", "light"]])
def test_a_run_of_regression_is_followed_too(teacher, columns, monkeypatch):
    monkeypatch.setattr("ulmfit_dist.fewshot.teachers.promises_tuning", lambda *args: False)  # It takes a minute
    frame = pool(60)
    frame["warmth"] = frame["light"] = frame.label.map({"up": 20.5, "down": -3.25})
    quick = dict(label_col=columns, epochs=4, valid_pct=0, workers=0)
    fit_ulmfit(frame[:30], "first", teacher=teacher, **quick)
    assert fit_ulmfit(frame[30:40], "second", start_from="first", **quick)["teacher"]["bytes"]
    assert len(json.loads(Path("second/teacher/texts.json").read_text())["labelled"]) == 40
    warm, cold = Predictor("second").probabilities(["sunny mild clear sunny", "foggy bleak damp foggy"])
    assert len(warm) == len(columns) and (warm > cold + 5).all()

    fit_ulmfit(frame[40:], "classes", start_from="second", **quick | {"label_col": "label"})
    assert load_bundle("classes").labels.classes == ["down", "up"]


@pytest.mark.full
def test_several_labels_that_are_too_few_are_not_fine_tuned_on(teacher):
    rows = [(text, [label, f"tag{n % 6}"]) for n, (text, label) in enumerate(weather(30))]
    result = fit_ulmfit(rows, "run", teacher=teacher, epochs=1, valid_pct=0, workers=0)
    assert result["teacher"]["way"] == "frozen" and not Path("run/teacher/fold0").exists()
