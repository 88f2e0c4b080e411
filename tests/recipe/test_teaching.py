"`fit` with few labels: its plan, its teacher, its folds and its baselines."

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import cli, cli_until, free_port, gap, on_ranks, python, weather
from safetensors.torch import load_file

from ulmfit_dist.all import Corpus, fit_ulmfit, load_bundle, predict_texts
from ulmfit_dist.corpus.identity import hash_of

TAUGHT = "fit few.csv {} --unlabelled t.csv --teacher {} --epochs 2 --lr 3e-3 --save-every 9 --workers 0"
QUICK = dict(epochs=2, workers=0)


@pytest.fixture
def auto(models, monkeypatch):
    "`--teacher auto` finds a small model of our own."
    monkeypatch.setattr("ulmfit_dist.fewshot.teacher_plan.SHORT", models["sentence"][3:])


def common_words_of(start):
    vocab = json.loads(Path(start[3:], "tokenizer.json").read_text())["model"]["vocab"]
    return [word for word in vocab if re.fullmatch("[a-z]{6,}", word)]


def notes(run, mark):
    blocks = [load_file(file) for file in Path(run, "teacher/outputs").glob(f"{mark}-*")]
    rows = {key: row for block in blocks for key, row in zip(block["keys"].tolist(), block["rows"])}
    return torch.stack([rows[key] for key in sorted(rows)])


@pytest.mark.full
def test_a_taught_run_is_the_same_after_kills_and_close_on_two_processes(models):
    weather(40, seed=1), weather(46, name="few.csv")
    line = TAUGHT.format("{}", models["sentence"])
    result = json.loads(cli(line.format("run")))
    assert load_bundle("run").kind == "classifier" and load_bundle(result["teacher"]["bundle"]).kind == "sequence"
    assert result["accuracy"] > 0.7 and result["teacher"]["accuracy"] > 0.6 and not Path("run/finetune").exists()
    for file in "teacher/trial/curves.json", "lesson.safetensors", "curves.json", "fold1/curves.json":
        cli_until(f"killed/{file}", line.format("killed"))
    max(Path("killed/teacher/outputs").iterdir(), key=os.path.getsize).write_bytes(b"")
    assert json.loads(cli(line.format("killed")))["valid_loss"] == result["valid_loss"]
    assert cli("predict killed t.csv") == cli("predict run t.csv")
    shared = json.loads(on_ranks(2, lambda: cli(line.format("shared")))[0])
    marks = [{file.name.split("-")[0] for file in Path(run, "teacher/outputs").iterdir()} for run in ("run", "shared")]
    (frozen,) = set.intersection(*marks)
    assert gap(notes("shared", frozen), notes("run", frozen)) < 1e-5 and shared["accuracy"] > 0.7
    # Sooner or later, rounding tips a max-pool or a ReLU, and the two students go their own ways
    curves = (json.loads(Path(run, "curves.json").read_text())["points"][:10] for run in ("run", "shared"))
    assert gap(*([loss for _, loss, _ in points] for points in curves)) < 1e-4
    assert "--teacher" in cli(TAUGHT.format("run", "none"), 2)


@pytest.mark.full
def test_with_no_flags_all_labels_train_and_folds_give_the_score(auto, models, capsys):
    marks = common_words_of(models["sentence"])[:30]  # The teacher's, so that one use puts each in a vocabulary
    rows = [(f"{text} {mark}", label) for mark, (text, label) in zip(marks, weather(30))]
    result = fit_ulmfit(rows, "run", **QUICK)
    said = capsys.readouterr().err
    assert said.index("The plan:") < said.index("Epoch") and "on 30 labels" in said and "(size tiny)" in said
    assert Path("run/teacher/trial").is_dir()  # It holds out a third of the labels, which then give no score
    assert (result["scored_by"], result["documents"], result["commonest"]) == ("cross-validation", 20, 0.5)
    assert result["interval"][0] < result["accuracy"] <= result["interval"][1] and result["tfidf"] > 0.8
    assert set(marks) <= set(load_bundle("run").vocab)
    for i, held in enumerate(json.loads(Path("run/scores.json").read_text())["held"]):
        assert set(marks) - set(load_bundle(f"run/fold{i}").vocab) == {marks[row] for row in held}
    review = json.loads(cli("inspect run --json"))["stages"][-1]
    assert review["scores"]["accuracy"] == pytest.approx(result["accuracy"]) and review["scores"]["documents"] == 20
    assert "TF-IDF gets" in Path("run/report.html").read_text()
    fit_ulmfit(rows, "unscored", valid_pct=0, **QUICK)
    assert Path("unscored/bundle/model.safetensors").read_bytes() == Path("run/bundle/model.safetensors").read_bytes()
    assert "temperature" in load_bundle("run").head and "temperature" not in load_bundle("unscored").head


@pytest.mark.full
def test_a_validation_document_trains_neither_model_and_columns_may_differ(auto):
    valid = [(f"{text} secret", label) for text, label in weather(90, seed=2)]
    more = [{"body": text} for text, _ in weather(20, seed=3) + valid]
    train, held = ([{"title": text, "label": label} for text, label in rows] for rows in (weather(20), valid))
    result = fit_ulmfit(train, "run", valid=held, unlabelled=more, text_col="title", **QUICK)
    read = Corpus("run/corpora/text")
    assert hash_of(more[0]["body"]) in read.train.hashes and "secret" not in read.vocab
    assert (result["scored_by"], result["documents"]) == ("validation", 90) and not Path("run/fold0").exists()
    Path("u.csv").write_text("id,remark,note\n1,sunny day,mild\n2,foggy day,damp\n")
    assert "--unlabelled-col" in cli("fit t.csv other --text-col text --unlabelled u.csv --teacher none --workers 0", 2)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["multi", "regression"])
def test_other_kinds_of_label_are_taught(auto, kind):
    rows = [(text, [label, "all"] if kind == "multi" else 2.0 * (label == "up") - 0.5) for text, label in weather(40)]
    result = fit_ulmfit(rows, "run", label_kind=kind, valid=weather_like(rows), epochs=6, workers=0)
    up, down = (found["label"] for found in predict_texts("run", ["sunny mild clear sunny", "foggy bleak damp foggy"]))
    assert result["teacher"]["bytes"] and (
        (up, down) == (["all", "up"], ["all", "down"]) if kind == "multi" else up > down + 1
    )


def weather_like(rows):
    return [(f"{text} {word}", label) for text, label in rows for word in ("day day", "the the")]


@pytest.mark.full
def test_other_teachers_and_one_that_cannot_be_had(models):
    weather(20, seed=1), weather(20, name="few.csv")
    line = TAUGHT + " --lm-epochs 1 --valid-pct 0.2"
    first = json.loads(cli(line.format("first", models["gpt2"])))
    assert first["teacher"]["way"] == "fine-tuned" and Path("first/finetune/bundle").is_dir()
    assert json.loads(cli(line.format("second", "first")))["teacher"]["way"] == "as given"
    assert "--teacher cannot be had" in cli(line.format("third", "hf:./nowhere"), 2)


def test_without_its_teacher_fit_stops_before_any_work():
    weather(20)
    line = "fit t.csv run --lm-epochs 0 --epochs 1 --valid-pct 0 --workers 0"
    assert "--teacher none" in cli(line, 2) and not Path("run/corpora").exists()
    assert "teacher" not in json.loads(cli(f"{line} --teacher none"))


@pytest.mark.full
def test_a_run_keeps_its_teachers_revision(models):
    repository = Path("cache/models--sentence-transformers--all-MiniLM-L6-v2")
    shutil.copytree(models["sentence"][3:], repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    env = dict(HF_HUB_CACHE=os.path.abspath("cache"), HF_HUB_OFFLINE="1", HF_ENDPOINT=f"http://127.0.0.1:{free_port()}")
    weather(4)
    command = "-m", "ulmfit_dist.cli", *"fit t.csv run --epochs 1 --workers 0".split()
    assert "all-MiniLM-L6-v2 (90 MB), which is downloaded" in python(*command, env=env).stderr
    assert json.loads(Path("run/run.json").read_text())["plan"]["teacher"]["models"][0][1] == "a" * 40
    (repository / "snapshots" / ("a" * 40)).rename(repository / "snapshots" / ("b" * 40))
    (repository / "refs/main").write_text("b" * 40)
    done = python(*command, env=env, check=False)
    assert done.returncode == 2 and f"--revision {'a' * 40}" in done.stderr


@pytest.mark.full
def test_balance_finds_the_rare_class(capsys):
    rng = np.random.default_rng(0)
    rows = [("plain day", "common")] * 300 + [
        ("storm day", rng.choice(["common", "rare"], p=[0.8, 0.2])) for _ in range(80)
    ]
    rows = [(f"{text} {n}", str(label)) for n, (text, label) in enumerate(rows)]
    found, new = {}, ["plain day 987", "storm day 987"]  # Not 999, which fastai's rules spell as a repetition
    for balance in False, True:
        fit_ulmfit(rows, f"r{balance}", teacher="none", lm_epochs=0, balance=balance, epochs=8, workers=0)
        found[balance] = [one["label"] for one in predict_texts(f"r{balance}", new)]
        assert ("--balance gives up some accuracy" in capsys.readouterr().err) == balance
    assert found == {False: ["common", "common"], True: ["common", "rare"]}
    Path("n.csv").write_text("text,label\n" + "".join(f"day {n},{n / 7}\n" for n in range(30)))
    assert "--balance" in cli("fit n.csv n --balance --teacher none --workers 0", 2)


@pytest.mark.full
def test_text_without_spaces_gets_subwords():
    words = {"up": ["晴天", "温暖", "明亮"], "down": ["大雾", "寒冷", "潮湿"]}
    rng = np.random.default_rng(0)
    rows = [("".join(rng.choice([*words[label], "今天", "非常"], 8)), label) for label in [*words] * 60]
    result = fit_ulmfit(rows, "run", teacher="none", lm_epochs=0, valid_pct=0.2, workers=0)
    assert (
        load_bundle("run").tokenizer.spec["kind"] == "sentencepiece" and min(result["accuracy"], result["tfidf"]) > 0.8
    )
