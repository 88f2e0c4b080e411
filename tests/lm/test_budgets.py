"`lm --steps`, `--time` and `--tok whitespace`, as commands."

import json
import re
from pathlib import Path

import pytest
from harness import cli, cli_until, contents, on_ranks

from ulmfit_dist.all import Corpus, evaluate_bundle, generate, load_bundle
from ulmfit_dist.cli import main


def weights(run):
    return Path(run, "bundle/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--time soon", "with its unit"),
        ("--time 8", "with its unit"),
        ("--time 0m", "with its unit"),
        ("--time 1s", "too short"),
        ("--time 5m --steps 10", "Pass one of them"),
        ("--steps 0", "steps must be"),
    ],
)
def test_a_budget_that_cannot_work_is_refused_before_any_work(corpus, flags, message):
    assert message in cli(f"lm {corpus.path} r {flags}", 2) and not Path("r").exists()


@pytest.mark.full
def test_a_timed_run_is_defined_by_its_steps(corpus, capsys):
    assert main(["lm", str(corpus.path), "timed", "--time", "12s"]) == 0
    said = capsys.readouterr().err
    assert said.index("Expect about") < said.index("epoch")
    flags = re.search(r"pass (.*) in place of --time", said)[1]
    cli(f"lm {corpus.path} counted {flags}")
    assert weights("counted") == weights("timed")
    before = contents("timed")
    for budget in "--time 12s", flags, "":
        cli(f"lm {corpus.path} timed {budget}")
    assert "--time is 12 seconds there and 9 here" in cli(f"lm {corpus.path} timed --time 9s", 2)
    assert contents("timed") == before


@pytest.mark.full
def test_a_timed_run_resumes_exactly_and_takes_more_time(corpus):
    line = f"lm {corpus.path} r --size tiny --save-every 5 --time"
    cli_until("r/curves.json", f"{line} 8s")
    (recipe,) = json.loads(Path("r/run.json").read_text())["stages"]["."]["recipes"][corpus.fingerprint]
    assert json.loads(cli(f"{line} 8s"))["step"] == recipe["steps"]
    cli(f"lm {corpus.path} unbroken --size tiny --steps {recipe['steps']}")
    assert weights("r") == weights("unbroken")
    longer = json.loads(cli(f"{line} 16s"))
    assert longer["fit"] == 1 and longer["step"] > recipe["steps"] and json.loads(cli(f"{line} 16s")) == longer


@pytest.mark.full
def test_two_processes_agree_on_a_time(corpus):
    first, second = on_ranks(2, lambda: cli(f"lm {corpus.path} r --time 12s"))
    assert json.loads(first)["step"] >= 10 and not second


@pytest.mark.full
def test_more_steps_are_nearly_as_good_as_asking_for_them_at_first(corpus):
    def perplexity(run, budget):
        return json.loads(cli(f"lm {corpus.path} {run} --size tiny {budget}"))["perplexity"]

    short, extended = perplexity("r", "--steps 100"), perplexity("r", "--steps 300")
    assert extended < 0.9 * short and extended < 1.06 * perplexity("at_once", "--steps 300")
    assert "--epochs is" in cli(f"lm {corpus.path} r --size tiny --epochs 1", 2)
    assert perplexity("r", "--epochs 5") < extended


@pytest.mark.full
def test_a_transformer_takes_steps_and_a_time(bpe_corpus, tiny_gpt2):
    line = f"lm {bpe_corpus.path} {{}} --from hf:{tiny_gpt2} --seq-len 32"
    timed = json.loads(cli(line.format("timed") + " --time 12s"))
    assert json.loads(cli(line.format("counted") + f" --steps {timed['step']}"))["perplexity"] == timed["perplexity"]
    assert timed["perplexity"] < evaluate_bundle("timed", ["zq " * 50])["perplexity"]


def test_fastais_schedule_counts_epochs(corpus):
    assert "counts whole epochs" in cli(f"lm {corpus.path} r --schedule one-cycle --steps 5", 2)


def test_whitespace_keeps_the_tokens_as_they_are():
    article = " \n = Title {} = \n \n It isn't <unk> @-@ HUGE !!!! \n \n"
    text = "".join(map(article.format, "ABC"))
    Path("t.txt").write_text(text)
    cli("prepare t.txt c --tok whitespace --valid-pct 0 --workers 1")
    corpus = Corpus("c")
    assert corpus.train.n_tokens == len(text.split()) + text.count("\n")
    assert corpus.tokenizer.decode(corpus.train[0]).strip() == "= Title <unk> =\n\nIt isn't <unk> @-@ HUGE !!!!"
    cli("lm c r --steps 60")
    assert evaluate_bundle("r", "t.txt")["tokens"] == corpus.train.n_tokens
    assert generate(load_bundle("r"), "@-@", 2, temperature=0) == "@-@ HUGE !!!!"


@pytest.mark.full
@pytest.mark.realdata
def test_wikitext_has_its_published_tokens(data):
    cli(f"prepare {data}/wikitext-2/train.txt.gz c --valid {data}/wikitext-2/valid.txt.gz --tok whitespace")
    corpus = Corpus("c")
    assert (corpus.train.n_tokens, corpus.valid.n_tokens, (corpus.counts > 0).sum()) == (2_088_628, 217_646, 33_278)
