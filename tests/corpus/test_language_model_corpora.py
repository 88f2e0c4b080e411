"Text for language models as people have it: pages, stories, one long line, conversations and marked-up files."

from pathlib import Path

import numpy as np
import pytest

from ulmfit_dist.all import UlmfitError, docstrings, prepare_corpus
from ulmfit_dist.readers.sources import read_documents

LINES = [" ".join(text.split()) for text in dict.fromkeys(docstrings().text)][:60]
PAGES = ["\n".join(LINES[start : start + 3]) for start in range(0, 60, 3)]


def read(source, **options):
    return [document.text for document in read_documents(source, **options)]


@pytest.mark.parametrize("between", ["\n\n", "\n<|endoftext|>\n", "<|endoftext|>", "\n\n<|endoftext|>\n\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_pages_and_stories_are_documents(between, newline):
    Path("t.txt").write_text(between.join(PAGES) + between, encoding="utf-8", newline=newline)
    assert read("t.txt") == PAGES
    Path("t.txt").write_text("\n".join(LINES[:30]) + "\n\n" + "\n".join(LINES[30:]), encoding="utf-8")
    assert read("t.txt") == LINES


@pytest.mark.parametrize("on_disk", [False, True])
def test_one_long_text_loses_nothing_and_its_end_validates(on_disk, monkeypatch):
    monkeypatch.setattr("ulmfit_dist.readers.files.LONGEST_LINE", 200_000)
    monkeypatch.setattr("ulmfit_dist.corpus.documents.MAX_DOCUMENT", 300_000 if on_disk else 10**7)
    words = [f"w{n % 1000}" for n in range(400_000)] + ["last"]
    Path("text8").write_text(" ".join(words))
    corpus = prepare_corpus("text8" if on_disk else [" ".join(words)], "c", tok="whitespace", workers=0)
    tokens = [corpus.vocab[n] for n in np.concatenate([corpus.train.ids, corpus.valid.ids])]
    assert [token for token in tokens if token != "xxeos"] == [*words[:-1], "xxunk"]
    assert 0.05 < corpus.valid.n_tokens / len(words) < 0.15


TURNS = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "No."}]
RECORDS = [
    ({"messages": TURNS}, "user: Rain?\nassistant: No."),
    (
        {"id": 1, "conversations": [{"from": "human", "value": "Rain?"}, {"from": "gpt", "value": "No."}]},
        "user: Rain?\nassistant: No.",
    ),
    ({"prompt": TURNS[:1], "completion": TURNS[1:]}, "user: Rain?\nassistant: No."),
    ({"prompt": "Rain?", "completion": " No."}, "Rain? No."),
    ({"Completion": "No.", "Prompt": "Rain?"}, "Rain?\n\nNo."),
    ({"instruction": "Answer.", "input": "Rain?", "output": "No."}, "Answer.\n\nRain?\n\nNo."),
    ({"instruction": "Rain?", "input": "", "output": "No."}, "Rain?\n\nNo."),
    ({"instruction": "Rain?", "output": "No.", "text": "As it is"}, "As it is"),
]


@pytest.mark.parametrize("record, text", RECORDS)
def test_conversations_and_instructions_keep_all_their_parts(record, text):
    assert read([record]) == [text]


MARKED_UP = {
    "a.srt": "1\n00:00:01,000 --> 00:00:02,000\nIt is late.\n",
    "a.vtt": "WEBVTT\n\n00:01.000 --> 00:02.000\nIt is late.\n",
    "a.conllu": "# text = It is\n1\tIt\tit\tPRON\t_\t_\t2\tnsubj\t_\t_\n2\tis\tbe\tAUX\t_\t_\t0\troot\t_\t_\n",
    "a.txt": ">sp|P0 a protein\n" + "ACDEFGHIKL" * 6 + "\nACD\n",
}


@pytest.mark.parametrize("name", MARKED_UP)
def test_marked_up_text_is_refused_unless_it_is_asked_for_as_lines(name):
    Path(name).write_text(MARKED_UP[name])
    with pytest.raises(UlmfitError, match="--format lines.*register_format"):
        read(name)
    assert read(name, format="lines") == list(filter(None, MARKED_UP[name].split("\n")))


def test_characters_and_the_tokenizers_that_keep_indentation(capsys):
    code = [f"def f{n}():\n    return '雨{n}'" for n in range(9)]
    for tok in "char", "bpe", "spacy":
        corpus = prepare_corpus(code, tok, tok=tok, min_freq=1, valid_pct=0, workers=0)
        assert ("--tok bpe" in capsys.readouterr().err) == (tok == "spacy")
        assert tok == "spacy" or [corpus.tokenizer.decode(ids) for ids in corpus.train] == code
        assert tok != "char" or corpus.train.lengths.tolist() == [len(text) + 1 for text in code]
