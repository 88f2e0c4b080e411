import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from harness import Job, python

from ulmfit_dist.all import Corpus, UlmfitError, docstrings, fit_ulmfit, load_bundle, predict_texts, prepare_corpus
from ulmfit_dist.cli import main
from ulmfit_dist.resume.history import read_metrics


@pytest.fixture
def run(capsys):
    "Run a command in this process, and give its output, or its errors if it should fail."

    def command(line, status=0):
        capsys.readouterr()
        assert main(shlex.split(line)) == status, capsys.readouterr().err
        out, said = capsys.readouterr()
        assert not status or out == ""
        return said if status else out

    frame = docstrings()
    frame.to_csv("texts.csv", index=False)
    frame[::50].assign(id=1, text=[None, *frame.text[50::50]]).to_csv("new.csv", index=False)
    return command


@pytest.mark.full
def test_from_text_to_predictions(run):
    run("prepare texts.csv text --tok sentencepiece --max-vocab 500 --workers 1")
    done = python(
        "-m", "ulmfit_dist.cli", *"lm text lm --size tiny --epochs 2 --procs 2 --fast --muon --save-every 9".split()
    )
    result = json.loads(done.stdout)
    assert result.pop("bits_per_byte") > 0 and result.pop("word_perplexity") > result["perplexity"]
    assert result == {"bundle": "lm/bundle", **read_metrics("lm")[1]} and "tokens/s" in done.stderr
    assert {"epoch", "train_loss", "valid_loss", "perplexity"} <= read_metrics("lm")[0].keys()
    run("prepare texts.csv labelled --like lm/bundle --text-col text --label-col label --workers 1")
    command = "classify labelled classifier --from lm/bundle --epochs 4 --schedule slanted --micro-bs 8 --patience 3"
    result = run(command)
    assert json.loads(result)["accuracy"] > 0.5 and run(command) == result and len(read_metrics("classifier")) == 4
    missing, *lines = map(json.loads, run("predict classifier/bundle new.csv --text-col text").splitlines())
    expected = list(predict_texts("classifier", list(docstrings().text[50::50]), bs=1))
    assert missing["label"] is None and [line["label"] for line in lines] == [line["label"] for line in expected]
    assert run("generate lm 'Return the' --tokens 5 --seed 1").startswith("Return the")
    assert "unigram" in run("inspect lm") and "unigram" in run("inspect text").lower()
    assert json.loads(run("inspect classifier/bundle --json"))["classes"] == ["asyncio", "email", "logging"]
    assert json.loads(run("inspect classifier --json"))["stages"][0]["scores"]["confusion"]
    assert json.loads(run("predict lm/bundle new.csv").splitlines()[1])["log_probability"] < 0
    assert "is a language model" in run("predict lm/bundle new.csv --top 2", 2)
    assert "--epochs is 2 there and 1 here" in run("lm text lm --size tiny --epochs 1 --fast --muon", 2)


@pytest.mark.parametrize(
    "line, message",
    [
        ("prepare nothing.csv out", "nothing.csv"),
        ("prepare texts.csv out --text-col Review", "no column 'Review'"),
        ("prepare empty.txt out", "empty"),
        ("lm nothing run", "There is no corpus at nothing"),
        ("lm few run --bs 64", "too few for batches of 64 rows"),
        ("lm few run --size huge", "size cannot be 'huge'"),
        ("lm few run --epochs 0", "epochs must be"),
        ("lm few run --procs 0", "procs must be"),
        ("lm few run --max-memory lots --size tiny", "amount of memory"),
        ("lm few run --from ./nothing", "There is no bundle at nothing"),
        ("lm few texts.csv --size tiny", "texts.csv"),
        ("classify few run", "has no labels"),
        ("fit few.txt run", "has no labels"),
        ("fit texts.csv run --pretrain few.txt --from x", "Pass one of them"),
        ("predict few texts.csv", "not a finished bundle"),
        ("inspect .", "is not a corpus, a bundle or a run"),
    ],
)
def test_a_mistake_gets_one_message(run, line, message):
    Path("empty.txt").touch()
    Path("few.txt").write_text("".join(f"Line number {i} is here.\n" for i in range(6)))
    run("prepare few.txt few --workers 1")
    assert message in run(line, 2).splitlines()[-1]


@pytest.mark.full
def test_on_two_processes_a_mistake_is_said_once_and_raised_on_both(corpus):
    done = python("-m", "ulmfit_dist.cli", "lm", corpus.path, "run", "--procs", 2, "--bs", 10**6, check=False)
    assert done.returncode == 2 and re.fullmatch(r"(Warning: .*\n)*.* too few for batches .*\n", done.stderr)
    assert len(set(done.stderr.splitlines())) == len(done.stderr.splitlines())
    errors = Job(2, lambda: fit_ulmfit(docstrings(), "run", text_col="Review")).outcomes(60)
    assert all(isinstance(error, UlmfitError) and "no column 'Review'" in str(error) for error in errors)


@pytest.mark.full
def test_the_whole_recipe_in_both_directions_resumes(run):
    docstrings(["xml", "json"], 80).text.to_csv("general.csv", index=False)
    Path("more.txt").write_text("\n".join(docstrings(["unittest"], 50).text), encoding="utf-8")
    line = "fit texts.csv {} --pretrain general.csv --unlabelled more.txt --bidirectional --size tiny --workers 1"
    line += " --pretrain-epochs 1 --lm-epochs 1 --epochs 5 --bs 16"
    result = json.loads(run(line.format("run")))
    assert result["accuracy"] > 0.4 and load_bundle("run", backwards=True).backwards
    text = ["Close the socket."]
    probability = next(predict_texts("run", text))["probability"]
    assert probability != next(predict_texts("run/backward", text))["probability"]
    stamp = Path("run/finetune/bundle/model.safetensors").stat().st_mtime_ns
    weights = load_bundle("run/backward").weights
    shutil.rmtree("run/backward/checkpoints")  # As if the run had died before its last stage saved anything
    assert json.loads(run(line.format("run")))["accuracy"] == result["accuracy"]
    assert all(torch.equal(tensor, weights[name]) for name, tensor in load_bundle("run/backward").weights.items())
    assert Path("run/finetune/bundle/model.safetensors").stat().st_mtime_ns == stamp


@pytest.mark.full
def test_self_training_guesses_only_for_unlabelled_text():
    frame = docstrings().sample(frac=1, random_state=0)
    options = dict(unlabelled=list(frame.text[45:]), valid=frame[45:105], size="tiny", lm_epochs=2, epochs=3, workers=1)
    result = fit_ulmfit(frame[:45], "run", self_training=1, **options)
    text, pairs = Corpus("run/corpora/text"), json.loads(Path("run/guesses.json").read_text())["pairs"]
    guessed = {tuple(text.train[row]) for row, _ in pairs}
    assert len(pairs) > 200 and not guessed & {tuple(ids) for ids in text.tokenizer.encode(frame.text[:105])}
    assert len(read_metrics("run/round0")) == 3 and fit_ulmfit(frame[:45], "run", self_training=1, **options) == result


@pytest.mark.full
def test_doctor(run):
    found = json.loads(run("doctor --size small --vocab 30000 --json"))
    assert found["all_reduce"].startswith("works") and list(found["memory_by_micro_bs"]) == ["1", "8", "64"]


@pytest.mark.full
def test_text_that_the_terminal_cannot_encode_is_escaped():
    prepare_corpus([("Ein Satz.", "grün"), ("Noch einer.", "groß")], "한국어", valid_pct=0, workers=1)
    done = python("-m", "ulmfit_dist.cli", "inspect", "한국어", env={"PYTHONIOENCODING": "ascii"})
    assert "\\ud55c" in done.stdout
