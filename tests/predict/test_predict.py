"Predictions that line up with their rows."

import csv
import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from harness import cli, contents

from ulmfit_dist.all import Predictor, predict_texts
from ulmfit_dist.base.errors import UlmfitError
from ulmfit_dist.predict.classify import without, words_in
from ulmfit_dist.predict.postprocess import Postprocessor

KEPT = ["007", "=1+1", "-3.5", "@home", "", 'a "b", c']


@pytest.fixture
def rows():
    frame = pd.DataFrame({"id": KEPT, "label": "x", "body": ["sunny mild", "", "zzqx", "damp", " ", "gusty day"]})
    frame.to_csv("rows.csv", index=False)
    return frame


def test_one_result_for_each_row(trained, rows):
    lines = [json.loads(line) for line in cli(f"predict {trained()} rows.csv --keep label --top 2").splitlines()]
    assert [line["label"] is None for line in lines] == [False, True, False, False, True, False]
    assert [line.get("no_known_word", False) for line in lines] == [False, False, True, False, False, False]
    assert lines[0]["input_label"] == "x" and lines[0]["top"][0]["label"] == lines[0]["label"] == "sun"
    for given in rows, rows.body, list(rows.body), Path("rows.csv"):
        assert [one["label"] for one in predict_texts(trained(), given)] == [line["label"] for line in lines]
    assert {one["label"] for one in Predictor(trained()).predict(rows, min_probability=1.0)} == {None}


def test_kept_cells_come_back_and_never_as_formulas(trained, rows):
    for ending in "csv", "jsonl", "parquet":
        cli(f"predict {trained()} rows.csv --keep id --top 2 --explain --out out.{ending}")
    assert list(pd.read_parquet("out.parquet").id.fillna("")) == KEPT
    assert [json.loads(line)["id"] or "" for line in Path("out.jsonl").read_text().splitlines()] == KEPT
    with open("out.csv", newline="", encoding="utf-8") as file:
        assert [row["id"] for row in csv.DictReader(file)] == ["007", "'=1+1", "-3.5", "'@home", "", 'a "b", c']
    assert "source itself" in cli(f"predict {trained()} rows.csv --out rows.csv", 2)


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.parquet", "out.npy"])
def test_only_unchanged_results_are_replaced(trained, rows, name):
    line = f"embed {trained()} rows.csv {name}" if name == "out.npy" else f"predict {trained()} rows.csv --out {name}"
    cli(line)
    cli(line)
    edited = Path(name).read_bytes() + b"\n"
    Path(name).write_bytes(edited)
    assert "left alone" in cli(line, 2) and Path(name).read_bytes() == edited


def test_no_table_that_is_read_or_is_the_users_is_replaced(trained, rows, monkeypatch):
    Path("train.csv").write_text("text,label,probability\nsunny,sun,1\n")
    cli(f"predict {trained()} rows.csv --keep body --out inbox/may.csv")
    before = contents(".")
    assert "left alone" in cli(f"predict {trained()} rows.csv --out train.csv", 2)
    with pytest.raises(UlmfitError, match="left alone"):
        Predictor(trained()).predict(rows, out="rows.csv")
    assert "part of it" in cli(f"predict {trained()} inbox --out inbox/may.csv", 2)
    with open("inbox/may.csv") as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert "source itself" in cli(f"predict {trained()} - --out inbox/may.csv", 2)
    assert contents(".") == before


LONG = "the day was sunny and mild"


@pytest.mark.parametrize(
    "lines, options, texts",
    [
        (["Thanks", LONG, LONG + " too"], {}, ["Thanks", LONG, LONG + " too"]),
        (["Thanks", "ok", "ok"], {}, ["Thanks", "ok", "ok"]),
        (["Feedback", LONG], {"header": True}, [LONG]),
        (["body", "sunny", "body", "foggy"], {}, ["sunny", "body", "foggy"]),
        (["a,Thanks", f"b,{LONG}"], {"text_col": 1}, ["Thanks", LONG]),
        (["a,", f"b,{LONG}", "c,question"], {"text_col": 1}, [None, LONG, "question"]),
        (["Key,Feedback", f"1,{LONG}"], {"text_col": 1}, [LONG]),
        (["body,id", "sunny,1", "body,id", "Total,2"], {}, ["sunny", "Total"]),
    ],
)
def test_whatever_may_be_a_text_gets_a_result(trained, lines, options, texts):
    Path("p.csv").write_text("\n".join(lines) + "\n")
    predictor = Predictor(trained())
    assert predictor.predict(Path("p.csv"), **options) == predictor.predict(texts)


def test_small_values_keep_their_digits():
    values = np.array([2.5e-8, -1.234567e-4, 900_000.5], np.float32)
    assert Postprocessor("regression", ["a", "b", "c"]).result(values)["label"] == [2.5e-8, -1.23457e-4, 900_000.5]


@pytest.mark.full
def test_the_standard_input(trained):
    command = [sys.executable, "-m", "ulmfit_dist.cli", "predict", trained(), "-"]
    done = subprocess.run(command, input="sunny mild\n\nfoggy damp\n", capture_output=True, text=True, timeout=200)
    assert [json.loads(line)["label"] for line in done.stdout.splitlines()] == ["sun", None, "fog"], done.stderr


@pytest.mark.parametrize("model", ["lstm", "bert"])
@pytest.mark.full
def test_a_vector_for_each_row(trained, models, rows, model):
    run = trained(**({} if model == "lstm" else {"start_from": models[model]}))
    cli(f"embed {run} rows.csv v.npy")
    vectors = np.load("v.npy")
    assert list(vectors.any(1)) == [True, False, True, True, False, True]
    assert np.allclose(vectors[3], Predictor(run).embed("damp")[0], atol=1e-5)


def test_explaining_words_matter_more_than_random_ones(trained, tables):
    predictor, rng = Predictor(trained()), random.Random(0)
    texts = list(pd.read_csv(tables / "test.csv").body[:60])
    assert predictor.explain("the day was FOGGY")[0]["word"] == "FOGGY"
    before = predictor.probabilities(texts)

    def fall(choose):
        after = predictor.probabilities([without(text, [choose(text)]) for text in texts])
        return (before - after)[np.arange(len(texts)), before.argmax(1)].mean()

    assert fall(lambda text: predictor.explain(text)[0]["word"]) > 2 * fall(lambda text: rng.choice(words_in(text))) > 0


@pytest.mark.full
def test_threads_share_a_predictor(trained, tables):
    predictor, texts = Predictor(trained()), list(pd.read_csv(tables / "test.csv").body)
    parts = [texts[i::6] for i in range(6)] * 3
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(predictor.predict, parts)) == [predictor.predict(part) for part in parts]
