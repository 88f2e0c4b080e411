"Random tables come back from every format as they went in, and random damage gives a result or a `UlmfitError`."

import csv
import gzip
import io
import json
import random
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import xlwt

from ulmfit_dist.base.errors import UlmfitError
from ulmfit_dist.readers.classes import LabelEncoder
from ulmfit_dist.readers.formats import jsons
from ulmfit_dist.readers.formats.wikipedia import strip_markup
from ulmfit_dist.readers.sources import read_documents

PIECES = [*'""\',,;;|\t\n\n  \\#', '""', '","', "'s", "word", "Två ord", "NA", "null", "007", "1.0", "-1", "text", "=1"]
PIECES += ["sep=;", "__label__x", "{}", "[1]", "<b>", "&amp;", "\x85", "\u2028", "\xa0", "今天", "😀", "e\u0301", "```"]
LABELS = ["pos", "neg", "so-so", "a, b", 'the "best"', "été", "3", None]


def random_table(rng):
    "A header and rows, in which the columns have any order."

    def awkward():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 8)))

    names = rng.sample(["text", "label", "id", "remark"], 4)
    names = [name for name in names if name in ("text", "label") or rng.random() < 0.5]
    rows = [
        dict(text=f"{awkward()}{n}{awkward()}", label=rng.choice(LABELS), id=str(n), remark=awkward())
        for n in range(rng.choice([1, 2, 5, 30]))
    ]
    return names, [[row[name] for name in names] for row in rows]


def delimited(delimiter, encoding="utf-8", quotechar='"'):
    def save(names, rows, rng):
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        if any(cell and cell.startswith(" ") for row in rows for cell in row):
            quoting = csv.QUOTE_ALL  # A space after a delimiter is not part of the cell
        out = io.StringIO()
        writer = csv.writer(out, delimiter=delimiter, quoting=quoting, quotechar=quotechar, lineterminator="\n")
        writer.writerows([names, *rows])
        return out.getvalue().replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)

    return save


def by_pandas(method, **options):
    def save(names, rows, rng):
        getattr(pd.DataFrame(rows, columns=names, dtype=object), method)(out := io.BytesIO(), **options)
        return out.getvalue()

    return save


def xls(names, rows, rng):
    sheet = (book := xlwt.Workbook()).add_sheet("Rows")
    for y, row in enumerate([names, *rows]):
        for x, cell in enumerate(row):
            sheet.write(y, x, cell)
    book.save(out := io.BytesIO())
    return out.getvalue()


def xlsx(names, rows, rng):
    with pd.ExcelWriter(out := io.BytesIO(), engine="openpyxl") as writer:
        pd.DataFrame(rows, columns=names, dtype=object).to_excel(writer, index=False)
        for cell in (cell for row in writer.book.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # Typed as text, although it starts with =
    return out.getvalue()


def ods(names, rows, rng):
    from odf import opendocument, table, teletype, text

    book = opendocument.OpenDocumentSpreadsheet()
    book.spreadsheet.addElement(sheet := table.Table(name="Rows"))
    for row in [names, *rows]:
        sheet.addElement(line := table.TableRow())
        for cell in row:
            line.addElement(box := table.TableCell(valuetype="string", stringvalue=cell or ""))
            box.addElement(paragraph := text.P())
            teletype.addTextToElement(paragraph, cell or "")
    book.write(out := io.BytesIO())
    return out.getvalue()


def under_a_key(names, rows, rng):
    value = {"count": len(rows), "tags": ["a"], "result": {"rows": [dict(zip(names, row)) for row in rows]}}
    return json.dumps(value, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5).encode()


def arrow_stream(names, rows, rng):
    table = pa.table(pd.DataFrame(rows, columns=names, dtype=object))
    with pa.ipc.new_stream(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 7)
    return out.getvalue()


WRITERS = {
    "commas.csv": delimited(","),
    "semicolons.csv": delimited(";", "utf-8-sig"),
    "bars.csv": delimited("|"),
    "single-quotes.csv": delimited(";", quotechar="'"),
    "tabs.tsv": delimited("\t"),
    "unicode.txt": delimited("\t", "utf-16"),
    "a.xlsx": xlsx,
    "a.xls": xls,
    "a.ods": ods,
    "a.jsonl": by_pandas("to_json", orient="records", lines=True, force_ascii=False),
    **{f"{o}.json": by_pandas("to_json", orient=o) for o in ("records", "columns", "index", "split", "table")},
    "key.json": under_a_key,
    "a.parquet": by_pandas("to_parquet"),
    "a.feather": by_pandas("to_feather"),
    "a.arrow": arrow_stream,
}


def read(name, content, **options):
    Path(name).write_bytes(content)
    return [document[:2] for document in read_documents(name, **options)]


def check_round_trip(name, seed):
    names, rows = random_table(rng := random.Random(seed))
    expected = [(row[names.index("text")], row[names.index("label")]) for row in rows]
    options = {"quote": "'"} if name.startswith("single") else {}
    assert read(name, WRITERS[name](names, rows, rng), **options) == expected, seed


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_comes_back(name):
    for seed in range(150 if name.endswith(("sv", "txt")) else 25):
        check_round_trip(name, seed)


@pytest.mark.parametrize("name", ["records.json", "key.json"])
def test_streamed_json_comes_back(name, monkeypatch):
    monkeypatch.setattr(jsons, "MAX_DOCUMENT", 10)
    for seed in range(25):
        check_round_trip(name, seed)


def archive(kind):
    def save(names, rows, rng):
        out = io.BytesIO()
        members = {f"{part}.csv": WRITERS["commas.csv"](names, rows, rng) for part in ("train", "test")}
        with (
            zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) if kind == "zip" else tarfile.open(None, "w", out) as packed
        ):
            for name, data in members.items():
                (info := tarfile.TarInfo(name)).size = len(data)
                packed.writestr(name, data) if kind == "zip" else packed.addfile(info, io.BytesIO(data))
        return out.getvalue() if kind == "zip" else out.getvalue().rstrip(b"\0") + bytes(1536)

    return save


def constant(text):
    return lambda names, rows, rng: text.encode()


PAGE = "<page><title>A</title><ns>0</ns><revision><text>{{a|b}} [[c|d]] &lt;ref&gt;e</text></revision></page>\n"
FUZZED = WRITERS | {
    "a.zip": archive("zip"),
    "a.tar": archive("tar"),
    "a.csv.gz": lambda *table: gzip.compress(WRITERS["commas.csv"](*table), mtime=0),
    "dump.xml": constant(f'<mediawiki><siteinfo><namespace key="6">Fil</namespace></siteinfo>{PAGE * 3}</mediawiki>'),
    "a.train": constant("__label__a One\n__label__a __label__b Two\nThree\n"),
    "wiki.tokens": constant(" = A = \n\n x \n\n = B = \n\n y"),
    "wiki_00": constant('<doc id="1">\nA\n\nx\n</doc>\n<doc>\nB\n</doc>\n'),
    "prose.txt": constant("It was a\ndark night.\n\nRain fell in\ntorrents.\n"),
}
SPLINTERS = [piece.encode() for piece in [*PIECES, *"[]{}:<>\r\0\x1f", "\\ud83d", "\\ude00", "1e999", "NaN", "//"]]
OPTIONS = [{}, {}, {}, {"label_col": 0}, {"text_col": "text"}, {"header": False}, {"header": True}, {"quote": "none"}]
OPTIONS += [{"delimiter": "::"}, {"sheet": 1}, {"label_delim": ","}, {"encoding": "utf-16"}, {"format": "json"}]


def damaged(data, rng):
    for _ in range(rng.randint(1, 4)):
        at = rng.randint(0, len(data))
        new = rng.choice([b"", rng.choice(SPLINTERS), rng.randbytes(1), data[rng.randint(0, at) : at]])
        data = data[:at] + new + data[at + rng.choice([0, len(new), len(new), 1, 20, len(data)]) :]
    return data


def fuzz(name, rounds):
    "How many of so many damaged files were refused."
    rng = random.Random(name)
    originals = [FUZZED[name](*random_table(rng), rng) for _ in range(4)]
    refused = 0
    for _ in range(rounds):
        try:
            documents = read(name, damaged(rng.choice(originals), rng), **rng.choice(OPTIONS))
            assert all(text is None or text.strip() for text, _ in documents)
        except UlmfitError:
            refused += 1
    return refused


@pytest.mark.parametrize("name", FUZZED)
def test_damage_gives_a_result_or_a_refusal(name):
    assert fuzz(name, 150) > 0


def test_damage_to_streamed_json(monkeypatch):
    monkeypatch.setattr(jsons, "MAX_DOCUMENT", 10)
    assert fuzz("key.json", 150) > 0 and fuzz("records.json", 150) > 0


def test_any_markup_gives_text_without_templates_or_tables():
    rng = random.Random(0)
    pieces = (
        "{{ }} {{{ [[ ]] [ ] | || {| |} |- ! = == '' <ref> </ref> <b> </b> <br> <!-- --> <table> <nowiki> * ; :".split()
    )
    pieces += ["\n", "\n", " ", "word", "File:a.jpg", "http://a.b", "&amp;", "&#x1;", "&#0;", "</nowiki>", "<a b='c'>"]
    for _ in range(2000):
        text = strip_markup("".join(rng.choices(pieces, k=rng.randint(0, 25))))
        assert not any(sign in text for sign in ("{{", "}}", "{|", "|}", "[[", "<ref>"))


def test_any_labels_give_targets_or_a_refusal():
    rng = random.Random(0)
    cells = (
        "1 1.0 0 -1 0.5 3.1 3.10 1,5 1,234 1e400 NA NaN a True [] [1] [0,1] ['a'] ('a',) ['\\N'] [1.5,2] ٣ ²".split()
    )
    for _ in range(3000):
        few = rng.sample(cells, rng.randint(1, 4))
        shapes = [lambda few=few: rng.choice([*few, None]), lambda few=few: rng.choices(few, k=rng.randint(0, 2))]
        shapes.append(lambda one=shapes[0]: {"x": one(), "y": one()})
        shapes = rng.sample(shapes, rng.choice([1, 1, 2]))
        book = LabelEncoder()
        book.number([rng.choice(shapes)() for _ in range(6)])
        with suppress(UlmfitError):
            book.settle(rng.choice([None, None, "single", "multi", "regression"]))
            assert len(book.targets) == len(book.labelled) == len(book.labels) and not book.labelled[0]
