"Files as labelling tools, surveys and help desks write them."

import csv
import json
from pathlib import Path

import pandas as pd
import pytest
from harness import cli

from ulmfit_dist.all import UlmfitError, prepare_corpus


def studio(*answers, name="sky", **more):
    results = ([{"from_name": name, "type": "choices", "value": {"choices": one}}] for one in answers)
    return {"annotations": [{"result": result, **more} for result in results], "predictions": []}


def flat(*answers, statuses=None):
    return {"sky.responses": answers, "sky.responses.status": statuses or ["submitted"] * len(answers)}


def nested(*answers):
    return {"responses": {"sky": [{"value": one, "user_id": str(n)} for n, one in enumerate(answers)]}}


SHAPES = {  # The cells of each record besides its text, and the labels that they mean
    "prodigy": ([{"label": "a", "answer": one} for one in ("accept", "reject", "ignore")], ["a", "not a", None]),
    "prodigy's choices": (
        [
            {"accept": ["a"], "answer": "accept"},
            {"accept": ["b"], "answer": "ignore"},
            {"accept": [], "answer": "accept"},
        ],
        ["a", None, None],
    ),
    "doccano": ([{"label": ["a"]}, {"label": []}, {"label": ["b"]}], ["a", None, "b"]),
    "label studio": (
        [studio(), studio(["a"], ["b"], ["a"]), studio(["a"], ["b"]), studio(["b"], was_cancelled=True)],
        [None, "a", None, None],
    ),
    "label studio, late": ([studio()] * 120 + [studio(["a", "b"])], [None] * 120 + [["a", "b"]]),
    "spacy, exclusive": ([{"cats": {"a": 1.0, "b": 0.0}}, {"cats": {"a": False, "b": True}}], ["a", "b"]),
    "spacy, several": ([{"cats": {"a": 1, "b": 1}}, {"cats": {"a": 0, "b": 0}}, {"cats": {}}], [["a", "b"], [], None]),
    "argilla, flat": (
        [flat("a", "a"), flat("a", "b", statuses=["discarded", "submitted"]), {}, flat("a", "b")],
        ["a", "b", None, None],
    ),
    "argilla, nested": ([nested("b", "a", "b"), nested()], ["b", None]),
    "argilla, lists": ([flat(["a", "b"], ["a"], ["a", "c"]), flat(["b", "c"])], [["a"], ["b", "c"]]),
    "spacy, printed": ([{"cats": "{'a': 1.0, 'b': 0.0}"}, {"cats": "{'a': 0.0, 'b': 1.0}"}], ["a", "b"]),
    "spacy, a class called start": ([{"cats": {"start": 1, "stop": 0}}], ["start"]),
    "a taxonomy": ([{"label": [{"taxonomy": [["a", "b"]]}]}, {"label": [{"taxonomy": [["c"]]}]}], ["a/b", "c"]),
    "a number": ([{"label": {"number": 3}}, {"label": {"number": 1}}], ["3", "1"]),
    "prefixes in a list": (
        [{"label": ["__label__a", "__label__b"]}, {"label": "__label__a;__label__c"}],
        [["a", "b"], ["a", "c"]],
    ),
    "no tool's": ([{"answer": "Use sudo", "accept": 1, "label": name} for name in "ab"], ["a", "b"]),
    "json in a cell": ([{"label": json.dumps({"choices": ["a", "b"]})}, {"label": "a"}], [["a", "b"], ["a"]]),
}


@pytest.mark.parametrize("holder", [None, "data", "fields"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_tools_export_gives_the_labels_that_people_meant(shape, holder):
    records, labels = SHAPES[shape]
    texts = ({"text": f"note {n}"} for n in range(len(records)))
    records = [
        {"id": n} | ({holder: text} if holder else text) | one for n, (text, one) in enumerate(zip(texts, records))
    ]
    Path("t.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    corpus = prepare_corpus("t.jsonl", "c", valid_pct=0, min_freq=1, workers=0)
    assert corpus.train.labels == labels and "note" in corpus.vocab


def read(rows, **options):
    with open("t.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return prepare_corpus("t.csv", "c", valid_pct=0, workers=0, **options).train.labels


def test_several_questions_are_refused_until_one_is_named():
    both = studio(["a"])
    both["annotations"][0]["result"] += studio(["x"], name="mood")["annotations"][0]["result"]
    records = [{"data": {"body": "Rain"}} | both]
    with pytest.raises(UlmfitError, match="'sky' and 'mood'. Choose one with --label-col"):
        prepare_corpus(records, "c", valid_pct=0)
    assert prepare_corpus(records, "c", valid_pct=0, label_col="mood").train.labels == ["x"]


def test_a_model_remembers_dotted_paths():
    records = [{"mail": {"subject": f"note {n}", "to": "x"}, "meta": [{"team": "ab"[n % 2]}]} for n in range(20)]
    Path("t.json").write_text(json.dumps(records))
    cli("prepare t.json c --text-col mail.subject --label-col meta.0.team --valid-pct 0 --workers 0")
    cli("classify c run --size tiny --epochs 1")
    Path("new.json").write_text(json.dumps(records).replace("note", "other"))
    assert json.loads(cli("evaluate run new.json --json"))["scored"] == 20
    assert json.loads(cli("predict run new.json --keep mail.to").splitlines()[0])["mail.to"] == "x"


def test_repeated_label_columns_are_all_read():
    rows = [("Summary", "Labels", "Labels"), ("Rain", "a", "b"), ("Sun", "b", ""), ("Fog", "", "")]
    expected = [["a", "b"], ["b"], None]
    assert read(rows, text_col="Summary") == read(rows, text_col="Summary", label_col="labels") == expected
    assert prepare_corpus(pd.read_csv("t.csv"), "d", text_col="Summary", valid_pct=0).train.labels == expected


@pytest.mark.parametrize("n_further", [1, 2])
def test_a_surveys_further_headers_are_left_out(n_further):
    further = [("Response ID", "Describe today", "And the sky?"), ['{"ImportId":"QID"}'] * 3][:n_further]
    rows = [("ResponseId", "Q1", "Q2"), *further, ("R_1", "Rain", "a"), ("R_2", "Sun", "b")]
    assert read(rows, text_col="Q1", label_col="Q2") == ["a", "b"]
    assert prepare_corpus(pd.read_csv("t.csv"), "d", text_col="Q1", label_col="Q2", valid_pct=0).train.labels == [
        "a",
        "b",
    ]


def test_rows_that_share_a_text_are_merged_and_disagreement_is_said(capsys):
    each_label = [("text", "label"), *((f"note {n}", name) for n in range(6) for name in "ab"[: 1 + n % 2])]
    assert read(each_label)[:3] == [["a"], ["a", "b"], ["a", "b"]]
    people = [
        ("text", "label"),
        *((text, name) for text, names in dict(x="aab", y="ab", z="bb").items() for name in names),
    ]
    assert read(people) == ["a", "a", "a", None, None, "b", "b"]
    assert "2 text(s) have answers that disagree, the first at document 1 with 'a' and 'b'" in capsys.readouterr().err


@pytest.mark.parametrize("sign", "#,|")
def test_joined_labels_name_the_flag(sign):
    rows = [("text", "label"), ("Rain", "wet"), ("Storm", f"wet{sign}windy")]
    with pytest.raises(UlmfitError, match=f"line 3 .* --label-delim '[{sign}]'"):
        read(rows)
    with pytest.raises(UlmfitError, match="--label-delim"):
        read(rows, label_kind="multi")
    assert read(rows, label_delim=sign) == [["wet"], ["wet", "windy"]]
    assert read(rows, label_kind="single") == ["wet", f"wet{sign}windy"]


@pytest.mark.parametrize(
    "labels",
    [(["O", "O", "B-LOC"], ["O"]), ("O O B-LOC", "O"), ([0, 0, 5], [0]), ([[8, 12, "LOC"]], []), ([{"start": 8}], [])],
    ids=str,
)
def test_a_tag_for_each_word_is_no_label(labels):
    with pytest.raises(UlmfitError, match="marks spans or words"):
        prepare_corpus([*zip(["Rain in Oslo", "Sun"], labels)], "c")


def test_a_comma_ends_a_fasttext_label():
    Path("t.txt").write_text("__label__a,__label__b,Rain, then sun\n__label__b , Fog\n")
    corpus = prepare_corpus("t.txt", "c", valid_pct=0, min_freq=1)
    assert corpus.train.labels == [["a", "b"], ["b"]] and corpus.tokenizer.decode(corpus.train[0]) == "Rain, then sun"


def labels_of(records, **options):
    records = [{"text": f"note {n}"} | one for n, one in enumerate(records)]
    return prepare_corpus(records, "c", valid_pct=0, workers=0, **options).train.labels


def test_a_row_that_nobody_settled_is_never_one_without_classes():
    prodigy = [
        {"accept": names, "answer": one} for names, one in [(["a"], "accept"), ([], "accept"), (["b"], "ignore")]
    ]
    assert labels_of(prodigy, no_class="") == [["a"], [], None]
    submitted_empty = {"annotations": [{"result": []}]}
    tasks = [studio(["a"]), submitted_empty, studio(), studio(["a"], ["b"]), studio(["b"], was_cancelled=True)]
    assert labels_of(tasks, no_class="") == [["a"], [], None, None, None]
    people = [("x", ["a"]), ("x", ["b"]), ("x", ["c"]), ("y", ["a", "b"])]
    assert prepare_corpus(people, "d", valid_pct=0).train.labels == [None, None, None, ["a", "b"]]


def test_the_name_of_no_class_is_found_in_any_spelling():
    assert read([("text", "label"), ("x", "['a']"), ("y", "['None']")], no_class="none") == [["a"], []]
    Path("t.txt").write_text("__label__a Rain\n__label__none Sun\n")
    assert prepare_corpus("t.txt", "d", valid_pct=0, no_class="none").train.labels == [["a"], []]


@pytest.mark.parametrize("shape", ["label studio", "prodigy's choices", "argilla, lists"])
def test_an_export_reads_the_same_through_parquet_and_pandas(shape):
    records, labels = SHAPES[shape]
    pd.DataFrame(records).drop(columns="predictions", errors="ignore").to_parquet("t.parquet")
    frame = pd.read_parquet("t.parquet").assign(text=[f"note {n}" for n in range(len(records))])
    assert prepare_corpus(frame, "c", valid_pct=0, workers=0).train.labels == labels


def test_columns_that_only_look_alike_are_not_repeats():
    assert read([("text", "label", "Label"), ("x", "0", "wet"), ("y", "1", "dry")], label_col="Label") == ["wet", "dry"]
    rows = [("text", "topic.1", "topic.2"), ("x", "1", "0"), ("y", "1", "1")]
    assert read(rows, label_col=["topic.1", "topic.2"]) == [["topic.1"], ["topic.1", "topic.2"]]
    rows = [("responses", "label"), ("x", "a"), ("y", "b")]
    assert read(rows, text_col="0", label_col="1") == read(rows, text_col="0", label_col="label") == ["a", "b"]


def test_a_model_is_scored_on_the_question_that_it_learned():
    def export(name, word):
        rows = ({"text": f"{word} {n}", "label.responses": ["ab"[n % 2]], "note.responses": ["hm"]} for n in range(20))
        Path(name).write_text(json.dumps(list(rows)))

    export("t.json", "note"), export("new.json", "other")
    cli("prepare t.json c --label-col label --valid-pct 0 --workers 0")
    cli("classify c run --size tiny --epochs 1")
    assert [one["class"] for one in json.loads(cli("evaluate run new.json --json"))["classes"]] == ["a", "b"]


def test_a_mistyped_verdict_does_not_let_rejected_labels_in():
    with pytest.raises(UlmfitError, match="has the answer 'acept'"):
        labels_of([{"label": "a", "answer": one} for one in ("accept", "acept", "reject")])
