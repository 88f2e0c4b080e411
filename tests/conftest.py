import gc
import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("ULMFIT_DIST_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


def pytest_configure():
    folders = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def pytest_collection_finish():
    gc.freeze()  # The imports leave so many objects that each full collection would spend half a second on them


@pytest.fixture(scope="session")
def data():
    "The folder of real corpora, for tests marked `realdata`."
    if not DATA.is_dir():
        pytest.skip("$ULMFIT_DIST_DATA names no folder of corpora")
    return DATA


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    "Docstrings of the standard library, labelled by package."
    from ulmfit_dist.all import docstrings, prepare_corpus

    return prepare_corpus(docstrings(), tmp_path_factory.mktemp("corpus") / "docstrings", valid_pct=0.15, workers=1)


@pytest.fixture(autouse=True)
def _one_cpu_thread_in_a_scratch_folder(tmp_path, monkeypatch):
    "Tests compare bits, which depend on the thread count and the device; those marked `cuda` name theirs."
    import torch
    from fastcore.basics import defaults

    torch.set_num_threads(1)
    monkeypatch.setattr(defaults, "use_cuda", False, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_hub(request, monkeypatch, tmp_path):
    "Only slow tests download. The others name a teacher of their own or none, since `--teacher auto` stops them."
    if not request.node.get_closest_marker("slow"):
        for name in "SHORT", "LONG", "MULTILINGUAL":
            monkeypatch.setattr(f"ulmfit_dist.fewshot.teacher_plan.{name}", "./no/teacher")
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # For subprocesses
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "no-cache"))


@pytest.fixture(scope="session")
def bpe_corpus(tmp_path_factory):
    from ulmfit_dist.all import docstrings, prepare_corpus

    return prepare_corpus(docstrings(), tmp_path_factory.mktemp("corpus") / "bpe", tok="bpe", max_vocab=400, workers=1)


@pytest.fixture(scope="session")
def tiny_gpt2(bpe_corpus, tmp_path_factory):
    "The folder of an untrained GPT-2 and its tokenizer, as `save_pretrained` writes them."
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    from ulmfit_dist.hf.tokenizers import to_transformers

    folder, end = tmp_path_factory.mktemp("gpt2"), bpe_corpus.tokenizer.eos_id
    shape = dict(n_embd=16, n_layer=2, n_head=2, n_positions=128, bos_token_id=end, eos_token_id=end)
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(vocab_size=len(bpe_corpus.vocab), **shape)).save_pretrained(folder)
    to_transformers(bpe_corpus.tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory, tiny_gpt2):
    "'hf:FOLDER' for a bert, a roberta, a sentence encoder and a gpt2."
    from transformers_made import make_models

    return make_models(tmp_path_factory.mktemp("transformers")) | {"gpt2": f"hf:{tiny_gpt2}"}
