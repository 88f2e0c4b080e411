"Rounds of `suggest` and `audit`, in every layout and with --from: each text has the last label that a person gave it."

import json
import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from harness import cli, in_full, weather

from ulmfit_dist.all import UlmfitError, audit_labels, evaluate_bundle, fit_ulmfit, suggest_texts
from ulmfit_dist.base.options.groups import Reading
from ulmfit_dist.readers.sources import Reader, Source

CLASSES = ["up", "down", "flat"]
QUICK = dict(epochs=1, workers=1, valid_pct=0)


@pytest.fixture
def teacher(models):
    return models["sentence"]


def labels_in(source, **options):
    "The set of labels that each text is read with."
    found = {}
    for document in Reader.of(Reading(**options), True, print).read(Source.of(source), "both"):
        if document.label:
            found.setdefault(document.text, set()).add(document.label)
    return found


def edit(file, labels):
    "Put `labels`, by text, into a table."
    table = pd.read_csv(file, keep_default_na=False)
    table.assign(label=[labels.get(text, label) for text, label in zip(table.text, table.label)]).to_csv(
        file, index=False
    )


def lay_out(layout, labels):
    table = pd.DataFrame(labels.items(), columns=["text", "label"])
    Path("d").mkdir()
    if layout == "folders":
        for n, (text, label) in enumerate(labels.items()):
            Path("d", label).mkdir(exist_ok=True)
            Path("d", label, f"{n}.txt").write_text(text)
    elif layout == "split":
        table[:20].to_csv("d/train.csv", index=False)
        table[20:].to_json("d/test.jsonl", orient="records", lines=True)
    else:
        table.to_excel("d/first.xlsx", index=False) if layout == "workbook" else table.to_csv(
            "d/labels.csv", index=False
        )


@pytest.mark.parametrize(
    "layout, seed", [("folders", 0), *in_full(("split", 1), ("workbook", 2), ("table", 3), ("table", 4))]
)
def test_each_text_has_the_last_label_that_a_person_gave_it(layout, seed, teacher):
    rng = random.Random(seed)
    texts = list(dict(weather(90, seed)))
    truth = {text: rng.choice(CLASSES) for text in texts[:30]}
    lay_out(layout, truth)
    for n in range(6):
        out = f"d/{rng.choice('az')}{n}.csv"  # Names say nothing of the order
        if rng.random() < 0.3:
            listed = [row["text"] for row in suggest_texts("d", "v", unlabelled=texts, teacher=teacher, n=6, out=out)]
        else:
            listed = [row["text"] for row in audit_labels("d", "v", teacher=teacher, n=12, out=out)]
        given = {text: rng.choice([*CLASSES, ""]) for text in listed if rng.random() < 0.6}
        edit(out, given)
        truth = {text: label for text, label in (truth | given).items() if label}
        assert labels_in("d") == {text: {label} for text, label in truth.items()}


@pytest.mark.full
def test_each_round_with_from_adds_to_the_labels_and_overrules_them(teacher, capsys):
    rng = random.Random(0)
    texts = list(dict(weather(60)))
    truth = {text: rng.choice(CLASSES) for text in texts[:20]}
    lay_out("folders", truth)
    fit_ulmfit("d", "run0", teacher=teacher, unlabelled=texts, **QUICK)
    for n, command in enumerate([audit_labels, suggest_texts, audit_labels], 1):
        # The audits are of the first labels, so the second one's untouched rows are out of date
        listed = [row["text"] for row in command("d", "v", unlabelled=texts, teacher=teacher, n=14, out=f"{n}.csv")]
        shown = dict(pd.read_csv(f"{n}.csv").set_index("text").label)
        given = {text: rng.choice([name for name in CLASSES if name != shown[text]]) for text in rng.sample(listed, 5)}
        edit(f"{n}.csv", given)
        truth |= given
        fit_ulmfit(f"{n}.csv", f"run{n}", start_from=f"run{n - 1}", **QUICK)
        assert dict(json.loads(Path(f"run{n}/teacher/texts.json").read_text())["labelled"]) == truth
        assert f"labels of 5 text(s), and {len(truth) - 5} more label(s) come from" in capsys.readouterr().err


@pytest.mark.full
def test_evaluate_takes_corrections_and_a_plain_run_refuses_an_audit_alone(teacher):
    fit_ulmfit(weather(40, seed=1), "r", teacher="none", lm_epochs=0, **QUICK)
    lay_out("table", {text: ["up", "down"][n % 2] for n, (text, _) in enumerate(weather(30))})
    rows = audit_labels("d", "v", teacher=teacher, n=6, out="d/audit.csv")
    edit("d/audit.csv", {row["text"]: row["label"] for row in rows})
    fixed = pd.DataFrame([(text, *label) for text, label in labels_in("d").items()], columns=["text", "label"])
    found, expected = evaluate_bundle("r", "d"), evaluate_bundle("r", fixed)
    assert (found["scored"], found["accuracy"]) == (expected["scored"], expected["accuracy"]) and found["n"] == 30
    assert "only an audit's rows" in cli("fit d/audit.csv next --from r", 2)


def test_a_later_edit_of_the_source_stays_and_rival_corrections_are_refused():
    def audit(name, label):
        Path(name).write_text(f"text,label,suggested_label,audited_label,audit_round\nfog,{label},flat,up,1\n")

    lay_out("table", {"fog": "down", "sun": "up"})
    audit("d/audit.csv", "flat")
    assert labels_in("d")["fog"] == {"down"}
    edit("d/labels.csv", {"fog": "up"})
    assert labels_in("d")["fog"] == {"flat"}
    audit("d/rival.csv", "down")
    with pytest.raises(UlmfitError, match="audit.csv, line 2 and .*rival.csv, line 2 correct the same text"):
        labels_in("d")


@pytest.mark.parametrize("reason, label", [("similar texts have another label", {"down"}), ("mine", {"up", "down"})])
def test_an_audit_without_its_earlier_labels_is_known_by_its_reasons(reason, label):
    lay_out("folders", {"fog": "up", "sun": "up", "rain": "down"})
    Path("d/audit.csv").write_text(f"text,label,suggested_label,probability,reason\nfog,down,down,0.9,{reason}\n")
    assert labels_in("d") == {"fog": label, "sun": {"up"}, "rain": {"down"}}


@pytest.mark.full
def test_our_table_is_read_as_we_wrote_it_beside_a_file_that_needs_options(teacher):
    rows = {text: CLASSES[n % 3] for n, (text, _) in enumerate(weather(30))}
    Path("d").mkdir()
    Path("d/first.csv").write_text("".join(f"{label};{text}\n" for text, label in rows.items()))
    options = dict(header=False, delimiter=";", text_col=1, label_col=0)
    (row,) = audit_labels("d", "v", teacher=teacher, n=1, out="d/audit.csv", **options)
    edit("d/audit.csv", {row["text"]: "new"})
    assert labels_in("d", **options) == {text: {label} for text, label in (rows | {row["text"]: "new"}).items()}


@pytest.mark.parametrize("ending", ["csv", *in_full("jsonl", "parquet")])
def test_apostrophes_and_formulas_survive_the_round_trip(ending, teacher):
    texts = ["'=1+1 the day", "''-- was", "=SUM(A1) mild", "'tis damp", "-5", "'-5"]
    suggest_texts(texts, "v", teacher=teacher, out=f"first.{ending}")
    assert {row["text"] for row in suggest_texts(f"first.{ending}", "v")} == set(texts)


@pytest.mark.full
def test_kept_vectors_do_not_outlive_the_teachers_weights(teacher):
    from safetensors.torch import load_file, save_file

    shutil.copytree(teacher.removeprefix("hf:"), "teacher")
    rows = [(text, label if n < 20 else None) for n, (text, label) in enumerate(weather(80))]
    before = suggest_texts(rows, "old", teacher="hf:teacher")
    fit_ulmfit(rows, "begun", teacher="hf:teacher", **QUICK)
    weights = load_file("teacher/model.safetensors")
    changed = {name: tensor + torch.randn_like(tensor) / 3 for name, tensor in weights.items()}
    save_file(changed, "teacher/model.safetensors", {"format": "pt"})
    assert before != suggest_texts(rows, "old") == suggest_texts(rows, "new", teacher="hf:teacher")
    with pytest.raises(UlmfitError, match="holds another run"):
        fit_ulmfit(rows, "begun", teacher="hf:teacher", **QUICK)
