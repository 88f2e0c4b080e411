"Tables in a folder, headers, columns and labelling tools: each label is read, or the file is refused by name."

import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook

from ulmfit_dist.all import UlmfitError
from ulmfit_dist.base.options.groups import Reading
from ulmfit_dist.readers.class_files import read_classes
from ulmfit_dist.readers.sources import Reader, Source, read_documents

ROWS = [(f"the day number {n} was like this", ["up", "down"][n % 2]) for n in range(40)]


def write(name, rows, header=("text", "label")):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".xlsx"):
        book = Workbook()
        for row in [header, *rows]:
            book.active.append(row)
        return book.save(name)
    pd.DataFrame(rows).to_csv(name, index=False, header=list(header) if header else False)


def read(source, **options):
    return [(document.text, document.label) for document in read_documents(source, **options)]


@pytest.mark.parametrize(
    "other",
    ["first.xlsx", "second.xlsx", "labels.csv", "categories.csv", "metadata.csv", "old/a.xlsx", "submission.csv"],
)
def test_every_table_of_texts_in_a_folder_is_read_whatever_its_name(other):
    write("d/second.csv", ROWS[:10])
    write(f"d/{other}", ROWS[10:])
    write("d/classes.csv", [(0, "up"), (1, "down")], ("id", "name"))
    assert sorted(read("d")) == sorted(ROWS)


def test_beside_a_split_a_table_of_ours_trains_and_any_other_is_refused():
    def sides():
        documents = Reader.of(Reading(), True, print).read(Source.of("d"), "both")
        return {(document.text, document.label): document.valid for document in documents}

    write("d/train.csv", ROWS[:20])
    write("d/test.csv", ROWS[20:30])
    write("d/test_round.csv", [(*row, "up") for row in ROWS[30:]], ("text", "label", "suggested_label"))
    assert sides() == {row: 20 <= n < 30 for n, row in enumerate(ROWS)}
    write("d/more.xlsx", ROWS[:5])
    with pytest.raises(UlmfitError, match="more.xlsx is a table of texts on neither side"):
        sides()


@pytest.mark.parametrize("word", ["question", "review", "label", "comment"])
@pytest.mark.parametrize("places", [[1], [12], [0, 25]])
def test_a_label_that_is_a_columns_name_makes_no_header(word, places):
    rows = [(f"why so slow {n}", word) if n in places else row for n, row in enumerate(ROWS)]
    write("t.csv", rows, None)
    assert read("t.csv", text_col=0, label_col=1) == rows


def test_a_header_that_was_sorted_into_the_rows_is_refused():
    write("t.csv", [*ROWS[:7], ("text", "label"), *ROWS[7:]], None)
    with pytest.raises(UlmfitError, match="t.csv: Row 8 .* header, but row 1"):
        read("t.csv")


@pytest.mark.parametrize("header", [("Text", "Category", "category"), ("text", "label", "TEXT")])
def test_two_spellings_of_a_column_are_refused_until_one_is_named(header):
    write("t.csv", [(*row, "north") for row in ROWS], header)
    with pytest.raises(UlmfitError, match="either could be meant"):
        read("t.csv")
    assert read("t.csv", text_col=header[0], label_col=header[1]) == ROWS


def test_a_repeated_column_in_memory_is_read_as_in_a_file():
    rows, names = [(*row, "north") for row in ROWS], ["text", "label", "label"]
    expected = [(text, [label, "north"]) for text, label in ROWS]
    assert read(pd.DataFrame(rows, columns=names)) == read(pa.table([*map(list, zip(*rows))], names)) == expected


@pytest.mark.parametrize(
    "line, label",
    [
        ("__label__clear sky\t{}", "clear sky"),
        ("{}\t__label__clear sky", "clear sky"),
        ("__label__clear sky __label__mild\t{}", ["clear sky", "mild"]),
        ("__label__clear {}", "clear"),
    ],
)
def test_fasttexts_labels_in_a_cell_keep_all_their_words(line, label):
    Path("t.txt").write_text("".join(line.format(text) + "\n" for text, _ in ROWS))
    assert read("t.txt") == [(text, label) for text, _ in ROWS]


def jsonl(name, records):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def test_prodigys_rejections_are_a_class_only_where_it_asks_about_one_label():
    answers = ["accept", "reject", "ignore"] * 50
    tasks = [dict(text=f"text {n}", label="RUDE", answer=answer) for n, answer in enumerate(answers)]
    assert [label for _, label in read(jsonl("d/a.jsonl", tasks))] == ["RUDE", "not RUDE", None] * 50
    others = [task | {"label": "SPAM"} for task in tasks]
    assert {label for _, label in read(jsonl("both.jsonl", tasks + others))} == {"RUDE", "SPAM", None}
    jsonl("d/b.jsonl", others)
    with pytest.raises(UlmfitError, match="asks only about 'SPAM'"):
        read("d")


def test_argillas_pending_records_have_no_label_unless_a_response_was_submitted():
    def record(status):
        return dict(fields={"text": "a"}, responses={"label": [dict(value="x", user_id="u")]}, status=status)

    records = [record("completed"), record("pending"), record("pending")]
    records[2]["responses"]["label"][0]["status"] = "submitted"
    assert [label for _, label in read(jsonl("t.jsonl", records))] == ["x", None, "x"]


@pytest.mark.parametrize(
    "name, content, expected",
    [
        ("c.txt", "address\nname\n", {"address": "", "name": ""}),
        ("c.txt", "class\nname\naddress\n", {"name": "", "address": ""}),
        ("c.csv", "id,label\n0,a\n1,b\n", {"a": "", "b": ""}),
        ("c.csv", "label,name\n0,a\n1,b\n", {"a": "", "b": ""}),
        ("c.csv", "id,Abteilung,description\n0,a,money\n1,b,post\n", {"a": "money", "b": "post"}),
        ("c.csv", "id,description\n0,money\n1,post\n", {"0": "money", "1": "post"}),
        ("c.csv", "intent\na\nb\n", {"a": "", "b": ""}),
        ("c.json", '[{"description": "money", "name": "a"}, {"name": "b"}]', {"a": "money", "b": ""}),
        ("c.json", '["a", "b"]', {"a": "", "b": ""}),
        ("c.txt", "name\naddress\nphone\n", "could be a class or a header"),
        ("c.csv", "Abteilung\na\nb\n", "could be a class or a header"),
        ("c.csv", "team,topic,description\na,x,money\nb,y,post\n", "not clear which holds the names"),
    ],
)
def test_a_file_of_classes_is_read_right_or_refused(name, content, expected):
    Path(name).write_text(content)
    if isinstance(expected, dict):
        assert read_classes(name) == expected
    else:
        with pytest.raises(UlmfitError, match=expected):
            read_classes(name)
