"The scripts in examples/, each on two processes."

import gzip
import io
import json
import runpy
import sys
import tarfile
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from harness import ROOT, cli, on_ranks, python, rank

from ulmfit_dist.all import BlockDataset, Corpus, docstrings

pytestmark = pytest.mark.full


def example(name, *arguments, procs=2, timeout=1500):
    launcher = ["-m", "fastai.launch", "--procs", procs] if procs else []
    out = python(*launcher, ROOT / "examples" / f"{name}.py", *arguments, timeout=timeout).stdout
    return json.loads(out[out.rindex('{"') :].splitlines()[0])


def test_stock_script():
    for i, (text, label) in enumerate(docstrings().values):
        Path("texts", label).mkdir(parents=True, exist_ok=True)
        Path("texts", label, f"{i}.txt").write_text(text, encoding="utf-8")
    result = example("stock_imdb", "texts", "--seq-len", 36, "--bs", 8, "--epochs", 2)
    assert result["lm_valid_loss"] < 5.5 and result["accuracy"] > 0.5


@pytest.mark.slow
@pytest.mark.realdata
@pytest.mark.parametrize("seq_len", [36, 72])
@pytest.mark.parametrize("procs", [1, 2, 3])
def test_stock_script_on_imdb_from_a_cold_cache(data, procs, seq_len):
    with tarfile.open(data / "imdb" / "aclImdb.tar.gz") as archive:
        for member in archive:
            _, *folders, name = member.name.split("/")
            if folders[:1] == ["test"] and member.isfile() and int(name.split("_")[0]) < 100:
                Path("imdb", folders[1]).mkdir(parents=True, exist_ok=True)
                Path("imdb", folders[1], name).write_bytes(archive.extractfile(member).read())
            elif folders[:1] == ["train"]:
                break
    result = example("stock_imdb", "imdb", "--seq-len", seq_len, "--bs", 6 // procs, procs=procs)
    print(result)
    assert result["lm_valid_loss"] < 5.6 and result["valid_loss"] < 1


def test_plain_ddp():
    docstrings().to_csv("texts.csv", index=False)
    result = example("plain_ddp", "texts.csv", "corpus", procs=None)
    assert result["evaluated"] == len(Corpus("corpus").valid) and result["accuracy"] > 0.6


def test_gpt2_from_scratch():
    docstrings(["asyncio", "email", "logging", "unittest", "xml", "multiprocessing"], 400).to_csv("texts.csv")
    result = example("gpt2_from_scratch", "texts.csv", "run", "--vocab", 400, "--width", 48, "--epochs", 3)
    assert result["valid_loss"] < result["unigram_loss"] - 0.5


@pytest.mark.slow
@pytest.mark.realdata
@pytest.mark.timeout(1800)
def test_gpt2_from_scratch_in_korean(data):
    result = example("gpt2_from_scratch", data / "kowiki", "run")
    print(result)
    assert result["valid_loss"] < result["unigram_loss"] - 1.5


def transformers_loss(name, corpus):
    "The mean loss that `transformers` computes over the validation blocks."
    from transformers import AutoModelForCausalLM

    model, blocks = AutoModelForCausalLM.from_pretrained(name).eval(), list(BlockDataset(corpus, 128, "valid"))
    with torch.no_grad():
        return float(model(**torch.utils.data.default_collate(blocks)).loss)


def check_fine_tuning(model, bs, lr):
    options = ["--model", model]
    result = example("gpt2_finetune", "train.txt", "valid.txt", "run", *options, "--bs", bs, "--lr", lr, "--epochs", 30)
    corpus = Corpus("run/corpus")
    print(result, expected := transformers_loss(model, corpus))
    assert len(BlockDataset(corpus, 128)) % bs % 2 == 1, "The last batch should not divide between two ranks."
    assert result["before"] == pytest.approx(expected, abs=1e-4)
    assert len(result["by_epoch"]) < 30 and result["by_epoch"][-1] > min(result["by_epoch"])
    assert result["after"] == pytest.approx(min(result["by_epoch"]), abs=1e-5) and result["after"] < result["before"]
    assert transformers_loss("run/bundle", corpus) == pytest.approx(result["after"], abs=1e-4)
    print(through_trainer := example("hf_trainer", "train.txt", "valid.txt", "trainer", *options, "--bs", 2))
    assert through_trainer["after"] < through_trainer["before"] == pytest.approx(expected, abs=0.2)


def cut_to_blocks(text, tokenizer, n_blocks):
    "The start of `text` as one line that fills `n_blocks` blocks, the last of them partly."
    return tokenizer.decode(tokenizer(" ".join(text.split()[: n_blocks * 128]))["input_ids"][: n_blocks * 128 - 50])


def test_fine_tuning_a_local_gpt2(tiny_gpt2):
    from transformers import AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(tiny_gpt2), list(docstrings().text)
    Path("train.txt").write_text(cut_to_blocks(" ".join(texts[:200]), tokenizer, 7), encoding="utf-8")
    Path("valid.txt").write_text(cut_to_blocks(" ".join(texts[200:]), tokenizer, 5), encoding="utf-8")
    check_fine_tuning(str(tiny_gpt2), bs=4, lr=3e-2)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.realdata
def test_fine_tuning_distilgpt2(data):
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    for split, n_blocks in ("train", 19), ("valid", 7):
        with gzip.open(data / "wikitext-2" / f"{split}.txt.gz", "rt", encoding="utf-8") as file:
            text = file.read(100_000).replace("=", "")
        Path(f"{split}.txt").write_text(cut_to_blocks(text, tokenizer, n_blocks), encoding="utf-8")
    check_fine_tuning("distilbert/distilgpt2", bs=4, lr=2e-4)


def test_the_summarizer_gains_from_its_encoder_and_agrees_on_two_processes():
    "A title is the first two words of its text."
    texts = list(docstrings().text)
    Path("articles").mkdir()
    for n, text in enumerate(texts[::2]):
        Path("articles", f"{n}.txt").write_text(f"{' '.join(text.split()[:2])}\n\n{text}", encoding="utf-8")
    cli("prepare articles corpus --workers 1")
    cli("lm corpus lm --size tiny --epochs 4")

    def loss(run, *flags):
        sys.argv = ["summarizer.py", "articles", "lm", run, "--epochs", "1", *flags]
        with redirect_stdout(printed := io.StringIO()):
            runpy.run_path(str(ROOT / "examples/summarizer.py"), run_name="__main__")
        return rank() == 0 and json.loads(printed.getvalue().splitlines()[-1])["valid_loss"]

    one, two, random = (
        on_ranks(1, loss, "one")[0],
        on_ranks(2, loss, "two")[0],
        on_ranks(1, loss, "random", "--random")[0],
    )
    assert two == pytest.approx(one, rel=1e-3) and one < random
