import bz2
import csv
import gzip
import io
import json
import lzma
import shutil

import pandas as pd
import pyarrow as pa
import pytest

from ulmfit_dist.base.errors import UlmfitError
from ulmfit_dist.corpus.prepare import prepare_corpus
from ulmfit_dist.readers.files import zstd
from ulmfit_dist.readers.sources import read_documents

ROWS = [
    ("Très bien, vraiment; oui", "pos"),
    ('He said "no"\nand left', "neg"),
    ("NA", "pos"),
    (None, "neg"),
    ("null", "neg"),
    ("A line\x85that goes on", "pos"),
    ("comment", "pos"),
]
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def table(delimiter=",", header=("text", "label"), **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *ROWS] if header else ROWS)
    return out.getvalue()


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [document[:2] for document in read_documents(folder / name, **options)]


def write_tree(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"The text of\n{name}\n")
    return root


JSONL = "".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) + "\n" for text, label in ROWS)
SAVED = {
    "clean.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table().encode("utf-16"),
    "utf32.csv": table().encode("utf-32"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "cr.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(";"),
    "sep-line.csv": "sep=;\n" + table(";"),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "case.csv": table(header=(" TEXT", "Label ")),
    "title.csv": "Reviews, 2024\nExported on Monday,\n\n" + table(),
    "blank-rows.csv": table().replace("pos\n", "pos\n\n,\n  \n"),
    "empty-columns.csv": table()
    .replace("pos\n", "pos,,\n")
    .replace("neg\n", "neg,,\n")
    .replace("label\n", "label,,\n"),
    "header-again.csv": table().replace("NA,", "text,label\nNA,"),
    "clean.jsonl": JSONL,
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "unnamed": JSONL,
    "array.json": json.dumps([{"Text": text, "Label": label} for text, label in ROWS], indent=2),
    **{f"packed.csv.{suffix}": compress(table().encode()) for suffix, compress in COMPRESSORS.items()},
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_variants_give_the_same_rows(name, tmp_path):
    assert read(tmp_path, name, SAVED[name]) == ROWS


def test_sources_in_memory_and_parquet(tmp_path):
    frame = pd.DataFrame(ROWS, columns=["text", "label"])
    frame.to_parquet(tmp_path / "a.parquet")
    records = frame.to_dict("records")
    for source in frame, pa.table(frame), frame.to_dict("list"), records, iter(records), ROWS, tmp_path / "a.parquet":
        assert [document[:2] for document in read_documents(source)] == ROWS
    assert [document.text for document in read_documents(frame["text"])] == [text for text, _ in ROWS]


def test_tables_without_a_header(tmp_path):
    for options in {"label_col": 1}, {"text_col": "0", "label_col": "1", "header": False}:
        assert read(tmp_path, "a.csv", table(header=None), **options) == ROWS
    assert read(tmp_path, "a.csv", "Our reviews\n\n" + table(header=None), label_col=1) == ROWS
    assert read(tmp_path, "a.csv", table(header=("Words", "Mood")), text_col=0, label_col=1) == ROWS
    assert read(tmp_path, "a.csv", "text\nWell, well\nFine; good, really\n") == [
        ("Well, well", None),
        ("Fine; good, really", None),
    ]
    assert read(tmp_path, "a.tsv", 'text\tlabel\n"Heat" is good\t1\n"Dull\t0\n') == [
        ('"Heat" is good', "1"),
        ('"Dull', "0"),
    ]


def test_labels_do_not_depend_on_how_accents_are_stored():
    assert {document.label for document in read_documents([["a", "caf\xe9"], ["b", " cafe\u0301"]])} == {"caf\xe9"}


def test_several_text_columns_are_joined_as_fastai_does():
    from fastai.text.core import _join_texts

    frame = pd.DataFrame({"title": ["Dull", "Fun"], "body": ["I slept.", "I laughed."]})
    assert [d.text for d in read_documents(frame, text_col="title,body")] == list(_join_texts(frame, mark_fields=True))


@pytest.mark.parametrize(
    "name, content, options, message",
    [
        ("a.csv", "text\nok\ncafé\n".encode("cp1252"), {}, r"a\.csv, line 3, .*--encoding"),
        ("a.txt", b"fine\n" * 300_000 + b"caf\xe9\n", {}, r"line 300001, .*--encoding"),
        ("a.csv", "id,label\n1,up\n2,down\n", {}, "the ids in 'id', but no text"),
        ("a.csv", "Tweet_ID;Label\na7;up\nb9;down\n", {}, "the ids in 'Tweet_ID', but no text"),
        ("a.txt", "ok", {"encoding": "utf-9"}, "not 'utf-9'. Check --encoding"),
        ("a.txt", bytes(range(4)) * 9 + bytes(9), {}, "does not look like text"),
        ("a.csv", table().encode("utf-16-be"), {}, "--encoding, such as utf-16-le"),
        ("a.txt", "ok", {"format": "line"}, "Did you mean 'lines'"),
        ("a.csv", "id,Words,Label\n1,Good film,1\n", {}, "Its columns are: id, Words, Label. Pass --text-col Words"),
        ("a.csv", table(), {"label_col": "stars"}, "no column 'stars'"),
        ("a.csv", "text,text\na,b\n", {}, "2 columns called 'text'"),
        ("a.csv", table() + "one, two,pos\n", {}, "line 10, has 3 cells"),
        ("a.csv", table() + '"never closed,pos\nmore,neg\n', {}, "line 10: a quoted cell"),
        ("a.jsonl", JSONL + '{"text": "cut sh', {}, "line 8, is not valid JSON"),
        ("a.jsonl", '{"text": ["a", "b"]}', {}, "a list where text should be"),
        ("a.parquet", "not Parquet at all", {}, "as Parquet"),
        ("a.zip", "not a zip", {}, "Could not read"),
        *[
            (f"a.{suffix}", compress(JSONL.encode())[:-9], {}, "Check that it is whole")
            for suffix, compress in COMPRESSORS.items()
        ],
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_the_cause(name, content, options, message, tmp_path):
    with pytest.raises(UlmfitError, match=message):
        read(tmp_path, name, content, **options)


@pytest.mark.full
@pytest.mark.parametrize(
    "encoding, text", [("cp1252", "café “x”"), ("cp1251", "привет"), ("cp949", "한국어"), ("utf-8", "한국어")]
)
def test_characters_survive_the_ends_of_blocks(encoding, text, tmp_path):
    assert (
        read(tmp_path, "a.txt", f"{text}\r\n".encode(encoding) * 200_000, encoding=encoding) == [(text, None)] * 200_000
    )


@pytest.mark.parametrize(
    "content, expected",
    [
        ("One.\n\n Two\u2028more. \r\nThree", ["One.", "Two\u2028more.", "Three"]),
        ("It was a\ndark night.\n\n\nRain fell in\ntorrents.\n", ["It was a\ndark night.", "Rain fell in\ntorrents."]),
        (
            " \n = A = \n \n x \n = G ; A = \n y \n \n = B = \n \n z",
            ["= A = \n \n x \n = G ; A = \n y", "= B = \n \n z"],
        ),
        ('<doc id="1">\nA\n\nx\n</doc>\n<doc id="2">\nB\n\n</doc>\n', ["A\n\nx", "B"]),
    ],
)
def test_text_formats_are_detected(content, expected, tmp_path):
    assert [text for text, _ in read(tmp_path, "a.txt", content)] == expected


@pytest.mark.parametrize("format", ["paragraphs", "files", "csv"])  # A long line is read in parts instead
def test_a_document_over_the_limit_is_refused(format, tmp_path, monkeypatch):
    monkeypatch.setattr("ulmfit_dist.corpus.documents.MAX_DOCUMENT", 1000)
    with pytest.raises(UlmfitError, match="more than 1,000 characters"):
        read(tmp_path, "a.txt", "word " * 300, format=format)


IMDB = [
    "train/neg/1.txt",
    "train/pos/2.txt",
    "train/pos/3.txt",
    "train/unsup/4.txt",
    "test/neg/5.txt",
    "test/pos/6.txt",
]
CLUTTER = ["README", "imdb.vocab", "imdbEr.txt", "train/urls_pos.txt", "train/labeledBow.feat", "train/pos/.DS_Store"]


def test_imdbs_layout(tmp_path):
    source = write_tree(tmp_path / "imdb", IMDB + CLUTTER)
    corpus = prepare_corpus(source, tmp_path / "corpus")
    assert (corpus.train.labels, corpus.valid.labels) == (["neg", "pos", "pos", None], ["neg", "pos"])
    assert (corpus.train.labelled.tolist(), corpus.train.targets.tolist()) == ([0, 1, 2], [0, 1, 1, -1])
    for kind in "zip", "tar", "gztar", "xztar":
        archive = shutil.make_archive(tmp_path / kind, kind, tmp_path, "imdb")
        assert prepare_corpus(archive, tmp_path / f"from-{kind}").fingerprint == corpus.fingerprint

    def documents(**options):
        corpus = prepare_corpus(source, tmp_path / "corpus", **options)
        return {*corpus.train.hashes, *corpus.valid.hashes}

    train, test = set(corpus.train.hashes), set(corpus.valid.hashes)
    assert documents(valid_pct=0.5) == train
    assert documents(valid_pct=0.5, folders=["train", "test"]) == train | test
    assert documents(folders=["train/pos"]) == set(corpus.train.hashes[1:3])
    with pytest.raises(UlmfitError, match="Its folders are: test/neg, test/pos, train/neg"):
        documents(folders="train/good")


def test_a_corpus_inside_its_source_is_not_read(tmp_path):
    write_tree(tmp_path, ["a.txt", "b.txt"])
    first = prepare_corpus(tmp_path, tmp_path / "corpus", valid_pct=0)
    assert len(prepare_corpus(tmp_path, tmp_path / "corpus", valid_pct=0, min_freq=1).train) == len(first.train) == 2


def test_lists_of_sources(tmp_path):
    (tmp_path / "a.txt").write_text("One\nTwo\n")
    frame = pd.DataFrame({"text": ["Three"], "label": [1]})
    found = read_documents([str(tmp_path / "a.txt"), frame, ["Four"]], label_col=False)
    assert [document[:2] for document in found] == [(text, None) for text in ["One", "Two", "Three", "Four"]]
    assert [d.text for d in read_documents(["tests", "are short texts", "."])] == ["tests", "are short texts", "."]
    for source in "missing.txt", ["missing.txt", "lost.csv"], [str(tmp_path / "a.txt"), "A text"]:
        with pytest.raises(UlmfitError, match="There is no file or folder"):
            list(read_documents(source))


@pytest.mark.realdata
@pytest.mark.parametrize(
    "name, count",
    [
        ("wikitext-2/train.txt.gz", 600),
        ("wikitext-2/valid.txt.gz", 60),
        ("wikitext-2/test.txt.gz", 60),
        ("enwiki.jsonl.gz", 35),
        ("kowiki", 1862),
        ("swedish/sv_all.txt.gz", 17264),
        ("swedish/argumentation-sentences_train.jsonl", 3450),
        ("swedish/argumentation-sentences_dev.jsonl", 750),
        ("swedish/argumentation-sentences_test.jsonl", 1065),
        ("banking77/train.csv", 10003),
        ("banking77/test.csv", 3080),
        ("trec/TREC.test", 500),
        *[(f"languages/{lang}.txt", 1000) for lang in ("de", "ru", "zh", "ko")],
        pytest.param("imdb/aclImdb.tar.gz", 100_000, marks=pytest.mark.slow),
    ],
)
def test_real_sets_have_their_published_counts(data, name, count):
    assert sum(document.text is not None for document in read_documents(data / name)) == count


@pytest.mark.realdata
def test_real_wikipedia_has_a_document_for_each_tag(data):
    raw = [path.read_bytes() for path in (data / "enwiki/AA").iterdir()]
    tags = sum(
        (content if content.startswith(b"<doc") else gzip.decompress(content)).count(b"</doc>") for content in raw
    )
    assert sum(1 for _ in read_documents(data / "enwiki")) == tags


@pytest.mark.realdata
def test_real_labelled_sets(data, tmp_path):
    with pytest.raises(UlmfitError, match="TREC.train, line 66, .*--encoding"):
        list(read_documents(data / "trec/TREC.train"))

    def trec(name):
        lines = read_documents(data / "trec" / name, encoding="latin-1")
        return ((line.text.partition(" ")[2], line.text.partition(":")[0]) for line in lines)

    questions = prepare_corpus(trec("TREC.train"), tmp_path / "trec", valid=trec("TREC.test"))
    banking = prepare_corpus(data / "banking77", tmp_path / "banking")
    assert [(len(c.train), len(c.valid), len(c.classes)) for c in (questions, banking)] == [
        (5452, 500, 6),
        (10003, 3080, 77),
    ]
