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
from harness import cli

from ulmfit_dist.all import Predictor, predict_texts
from ulmfit_dist.predict.explain import without, words_in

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


def test_the_standard_input(trained):
    command = [sys.executable, "-m", "ulmfit_dist.cli", "predict", trained(), "-"]
    done = subprocess.run(command, input="sunny mild\n\nfoggy damp\n", capture_output=True, text=True, timeout=200)
    assert [json.loads(line)["label"] for line in done.stdout.splitlines()] == ["sun", None, "fog"], done.stderr


@pytest.mark.parametrize("model", ["lstm", "bert"])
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


def test_threads_share_a_predictor(trained, tables):
    predictor, texts = Predictor(trained()), list(pd.read_csv(tables / "test.csv").body)
    parts = [texts[i::6] for i in range(6)] * 3
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(predictor.predict, parts)) == [predictor.predict(part) for part in parts]
