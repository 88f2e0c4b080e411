"What is particular to each format."

import bz2
import gzip
import io
import json
import os
import random
import re
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pandas as pd
import pytest

from ulmfit_dist.all import Format, Record, prepare_corpus, register_format
from ulmfit_dist.base.errors import UlmfitError
from ulmfit_dist.readers.formats import base, registry
from ulmfit_dist.readers.sources import read_documents


def read(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [document[:2] for document in read_documents(name, **options)]


ROWS = [("Good film", "pos"), ("Dull, and long", "neg")]


@pytest.mark.parametrize(
    "name, content, options",
    [
        ("a.txt", "text\tlabel\r\nGood film\tpos\r\nDull, and long\tneg\r\n".encode("utf-16"), {}),
        ("a.txt", "Words|Mood\nGood film|pos\nDull, and long|neg\n", {"text_col": "words", "label_col": "mood"}),
        ("SMS", "pos\tGood film\nneg\tDull, and long\n", {"label_col": 0}),
        ("a.txt", "pos ::: Good film\nneg ::: Dull, and long\n", {"label_col": 0, "delimiter": " ::: "}),
        ("a.xls", "text\tlabel\nGood film\tpos\nDull, and long\tneg\n", {}),
        ("a.csv", "text,label\nGood film,pos\n'Dull, and long',neg\n", {}),
        ("a.csv", "text;label\n~Good film~;pos\n~Dull, and long~;neg\n", {"quote": "~"}),
        ("a.csv", '```csv\ntext,label\nGood film,pos\n"Dull, and long",neg\n```\n', {}),
        ("a.csv", 'text,label,n\nGood film,pos,1\n"Dull, and long",neg,2\nTotal,,3\n', {}),
        ("a.csv", 'text,label\nGood film,pos\n"Dull, and long",neg\n'.encode("utf-16-le"), {"encoding": "utf-16-le"}),
        ("a.txt", "__label__pos , Good film\n\nDull, and long\t__label__neg\n", {}),
        ("a.json", '{"text": ["Good film", "Dull, and long"], "label": ["pos", "neg"]}', {}),
        ("a.json", json.dumps(ROWS), {"label_col": 1}),
        ("a.json", "\n".join(json.dumps({"text": t, "label": k}, indent=1) for t, k in ROWS), {}),
        ("a.json", "// Saved\n" + json.dumps([{"text": t, "label": k} for t, k in ROWS])[:-1] + ",]", {}),
        ("a.json", json.dumps([{"text": t, "label": k, "x": float("nan")} for t, k in ROWS], indent=1), {}),
        (
            "a.json",
            json.dumps({"old": [{"text": "x"}], "new": [{"text": t, "label": k} for t, k in ROWS]}),
            {"sheet": "new"},
        ),
        ("a.json", json.dumps({"comment": "Of May", "data": [{"text": t, "label": k} for t, k in ROWS]}), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 8 else "",
)
def test_other_ways_to_write_two_rows(name, content, options):
    assert read(name, content, **options) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("label_first", [False, True])
@pytest.mark.parametrize("opens, closes", [(3, 4), (3, 8), (700, 705)])
def test_a_stray_quote_never_joins_rows(delimiter, label_first, opens, closes):
    rows = [(f"remark {n}", "ab"[n % 2]) for n in range(800)]
    rows[opens], rows[closes] = ('"never again', "b"), ('the shelf is 12"', "a")
    content = "".join(delimiter.join(row[:: -1 if label_first else 1]) + "\n" for row in [("text", "label"), *rows])
    if delimiter == "\t" and opens < 500:
        assert read("a.csv", content) == rows
    else:
        with pytest.raises(UlmfitError, match=f"line {opens + 2}: .* closes on line {closes + 2}.*--quote none"):
            read("a.csv", content)
    assert read("a.csv", quote="none") == rows
    assert len(read("a.csv", quote='"')) == 800 - (closes - opens)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "name, lines",
    [
        ("a.txt", ["one", "two", "three", "caf\udce9"]),
        ("a.csv", ["text,label", '"one', 'two",a', "b,c,d"]),
        ("a.csv", ["sep=,", "text,label", "", '"one"two,a']),
        ("a.jsonl", ['{"text": "a"}', "", '{"text": "b"}', '{"text": ']),
        ("a.json", ["[", '{"text": "a"},', "", '{"text" "b"}]']),
        ("a.xml", ["<mediawiki>", "<page>", "</page>", "</pages>"]),
    ],
)
def test_an_error_gives_its_line(name, lines, end):
    with pytest.raises(UlmfitError, match=f"{name}, line 4\\b"):
        read(name, end.join(lines).encode("utf-8", "surrogateescape"))


def test_a_label_may_first_appear_late():
    rows = [{"text": "a"}] * 200 + [{"text": "b", "label": "pos"}]
    assert read("a.jsonl", "\n".join(map(json.dumps, rows)))[-1] == ("b", "pos")


@pytest.mark.parametrize(
    "name, content, options, message",
    [
        ("a.xml", "<feed><entry>Text</entry></feed>", {}, "XML or HTML.*--format lines"),
        ("a.xls", "<html><table><tr><td>text", {}, "XML or HTML"),
        ("a.xlsx", "text,label", {}, "as a workbook"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', {}, "train, test. Pass --sheet"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", {}, "git lfs pull"),
        ("a.csv", "text,label\na,b\n", {"delimiter": ";"}, "separated by ','. Check --delimiter"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><mediawiki/>', {"format": "wikipedia"}, "declares XML entities"),
        ("a.xml", "<mediawiki><page><title>Cut", {}, "cut short"),
    ],
)
def test_a_refusal_names_its_remedy(name, content, options, message):
    with pytest.raises(UlmfitError, match=message):
        read(name, content, **options)


@pytest.mark.parametrize("suffix", ["xlsx", "ods"])
def test_the_sheets_of_a_workbook(suffix):
    table = pd.DataFrame({"Text": ["Good film", None, 1984], "Label": [1.0, None, 0]})

    def save(*names):
        with pd.ExcelWriter(f"a.{suffix}") as writer:
            pd.DataFrame({"Comment": ["Collected in May"]}).to_excel(writer, sheet_name="About", index=False)
            pd.DataFrame().to_excel(writer, sheet_name="Empty")
            for name in names:
                pd.DataFrame([["Reviews"]]).to_excel(writer, sheet_name=name, header=False, index=False)
                table.to_excel(writer, sheet_name=name, startrow=2, startcol=suffix == "xlsx", index=False)
        return f"a.{suffix}"

    rows = [("Good film", "1"), ("1984", "0")]
    assert read(save("May")) == rows
    assert read(save("May", "June"), sheet="june") == read(f"a.{suffix}", sheet=2) == rows
    for options, message in [({}, "More than one sheet"), ({"sheet": "July"}, "no sheet 'July'")]:
        with pytest.raises(UlmfitError, match=f"{message}.*About, Empty, May, June. Pass --sheet"):
            read(f"a.{suffix}", **options)


def test_a_workbook_may_come_down_a_pipe():
    pd.DataFrame(ROWS, columns=["text", "label"]).to_excel(saved := io.BytesIO(), index=False)
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[saved.getvalue()], daemon=True).start()
    assert read("pipe") == ROWS


@pytest.mark.parametrize("kind, compression", [("parquet", None), ("feather", "uncompressed")])
def test_a_compressed_table_of_over_a_megabyte_loses_no_bytes(kind, compression):
    rng = random.Random(0)
    texts = ["".join(rng.choices("åäö", k=700)) for _ in range(1000)]
    save = getattr(pd.DataFrame({"text": texts}), f"to_{kind}")
    save(saved := io.BytesIO(), compression=compression)
    assert [text for text, _ in read(f"a.{kind}.gz", gzip.compress(saved.getvalue(), 1))] == texts


def test_a_second_delimiter_that_fits_every_row_is_named(capsys):
    read("a.csv", "Good;3,5\nDull;1,5\nFine;2,5\n")
    assert "may instead be separated by ';'; see --delimiter" in capsys.readouterr().err
    assert read("a.csv", delimiter=";", label_col=1)[0] == ("Good", "3,5")
    assert read("a.csv", "text;label\nGood;3,5\nDull;1,5\nFine;2,5\n")[0] == ("Good", "3,5")
    assert read("a.csv", "sep=;\ntext;label\nGood, so;3,5\nDull, so;1,5\n")[0] == ("Good, so", "3,5")
    assert read("a.csv", "sep=;\nGood;3,5\nDull;1,5\nFine;2,5\n", label_col=1)[0] == ("Good", "3,5")
    assert "instead" not in capsys.readouterr().err


def test_a_tar_archive_that_is_cut_anywhere_is_refused():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for n in range(4):
            (member := tarfile.TarInfo(f"{'ab'[n % 2]}/{n}.txt")).size = 4
            tar.addfile(member, io.BytesIO(b"Text"))
    assert len(read("a.tar", whole := data.getvalue())) == 4
    for content in [whole[:size] for size in range(0, 4097, 128)] + [whole[:2048] + b"x" + whole[2049:]]:
        with pytest.raises(UlmfitError, match="Check that it is whole"):
            read("a.tar", content)


def page(title, text, namespace=0):
    return f"<page><title>{title}</title><ns>{namespace}</ns><revision><text>{text}</text></revision></page>\n"


def dump(*pages):
    site = '<siteinfo><namespace key="6">Файл</namespace><namespace key="14">Категория</namespace></siteinfo>'
    return bz2.compress(f"<mediawiki>{site}\n{''.join(pages)}</mediawiki>".encode())


def test_a_dump_in_parts_gives_its_articles():
    Path("ru").mkdir()
    Path("ru/ruwiki-pages-articles1.xml-p1p4.bz2").write_bytes(
        dump(
            "<page><title>Пусто</title><ns>0</ns><revision><text/></revision></page>",
            page("Пруд", "[[файл:Пруд|мини|Вид]]\n'''Пруд''' — [[водоём]].{{нет АИ}}\n[[Категория:Вода|П]]"),
            page("Озерцо", "#ПЕРЕНАПРАВЛЕНИЕ [[Пруд]]"),
            page("Обсуждение:Пруд", "Спор", 1),
        )
    )
    Path("ru/ruwiki-pages-articles2.xml-p5p9.bz2").write_bytes(
        dump(page("Река", "Было</text></revision><revision><text>Стало"))
    )
    Path("ru/ruwiki-pages-articles-multistream-index1.txt-p1p4.bz2").write_bytes(bz2.compress(b"1:2:x"))
    Path("ru/ruwiki-md5sums.txt").write_text("0a1b")
    assert [text for text, _ in read("ru")] == [None, "Пруд\n\nПруд — водоём.", "Река\n\nСтало"]


@pytest.mark.full
@pytest.mark.parametrize("tok", ["spacy", "sentencepiece"])
def test_workers_do_not_change_a_dumps_corpus(tok, texts, small_shards, monkeypatch):
    monkeypatch.setattr("ulmfit_dist.readers.files.BLOCK", 20_000)
    monkeypatch.setattr(base, "BLOCK", 20_000)
    Path("wiki.xml.bz2").write_bytes(dump(*(page(n, "{{a|b}}" + text) for n, text in enumerate(texts[:300]))))
    plain = prepare_corpus([f"{n}\n\n{text}" for n, text in enumerate(texts[:300])], "plain", tok=tok, workers=1)
    assert prepare_corpus("wiki.xml.bz2", "c", tok=tok, workers=2).fingerprint == plain.fingerprint


@pytest.mark.full
@pytest.mark.realdata
@pytest.mark.parametrize("name, count", [("pages-articles1.xml-p10p30302", 106), ("tables.xml", 5)])
def test_real_dumps_give_prose(data, name, count):
    texts = [text for text, _ in read(data / f"wikidump/enwiki-{name}.bz2")]
    assert len(texts) == count and all(texts)
    markup = (
        r"\{\{|\}\}|\{\||\|\}|\|\||^[|!=]|\[\[|\]\]|</?[a-z]+\b|&[a-z]+;|''|(class|style|span|url) ?=|thumb\||Category:"
    )
    assert not re.findall(markup, "\n".join(texts), re.M)


class Pairs(Format):
    name = "pairs"
    suffixes = (".pairs",)

    def records(self, file):
        for number, line in enumerate(file.lines(), 1):
            yield Record(dict(zip(("mood", "text"), line.split("=>"))), file.where, number)


def test_a_format_from_outside(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})
    register_format(Pairs)
    Path("set").mkdir()
    for name in "set/train.pairs", "set/test.pairs", "a.txt":
        Path(name).write_text("pos=>Good film\nneg=>Dull, and long\n")
    assert prepare_corpus("set", "c", label_col="mood").valid.labels == ["pos", "neg"]
    assert read("a.txt", format="pairs", label_col="mood") == ROWS


def test_a_format_from_another_package():
    Path("mine-1.dist-info").mkdir()
    Path("mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    Path("mine-1.dist-info/entry_points.txt").write_text("[ulmfit_dist.formats]\nshout = mine:Shout\n")
    Path("mine.py").write_text(
        "from ulmfit_dist.readers.formats.base import Format, Record\n"
        "class Shout(Format):\n"
        "    name, suffixes = 'shout', ('.shout',)\n"
        "    def records(self, file): yield Record({'text': file.head.upper()}, file.where, 1)\n"
    )
    Path("a.shout").write_text("hello")
    script = "from ulmfit_dist.readers.sources import read_documents; print(next(read_documents('a.shout')).text)"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120).stdout == "HELLO\n"
    )
