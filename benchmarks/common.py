"What the training benchmarks share: a fresh process for each measurement, a clock, and learners of one shape."

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("ULMFIT_DIST_DATA", REPOSITORY.parent / "shared" / "data"))


_temporary = cache(tempfile.TemporaryDirectory)


# glibc returns each large block to the kernel, and stock would spend over a third of its time on page faults
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(10**11)}


def work_folder(name: str) -> Path:
    "A temporary folder; or, so that a long benchmark can be interrupted, one that is kept in $ULMFIT_DIST_WORK."
    (folder := Path(os.environ.get("ULMFIT_DIST_WORK") or _temporary().name) / name).mkdir(parents=True, exist_ok=True)
    return folder


def once(file: Path, measure: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    "What `measure` gives, which `file` keeps."
    if not file.exists():
        file.write_text(json.dumps(measure(*arguments, **options)))
    return json.loads(file.read_text())


def isolated(
    file: str, *arguments: Any, procs: int = 1, env: dict[str, str] | None = None, under: Sequence[str] = ()
) -> Any:
    "The JSON that `measure(*arguments)` in `file` gives, in new processes of one thread each."
    launcher = ["-m", "fastai.launch", "--procs", str(procs)] if procs > 1 else []
    command = [*under, sys.executable, *launcher, file, json.dumps(arguments)]
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"} | (env or {})
    out = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=4 * 3600, check=True).stdout
    print(Path(file).stem, *arguments, line := out.strip().splitlines()[-1], file=sys.stderr)
    return json.loads(line)


def serve(measure: Any) -> None:
    "The other end of `isolated`."
    result = measure(*json.loads(sys.argv[1]))
    if os.environ.get("RANK", "0") == "0":
        print("\n" + json.dumps(result))


def clock() -> float:
    "Seconds: on the wall for a GPU, and of this process's own thread for a CPU, which other jobs cannot inflate."
    import torch

    if not torch.cuda.is_available():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def peak() -> int:
    "The most memory that this process has held: allocated on the GPU, or else resident."
    from ulmfit_dist.base.devices import local_device, peak_memory

    return peak_memory(local_device())


def silent(learn: Any) -> Any:
    learn.logger = lambda line: None
    return learn.remove_cb(learn.progress)


def stock_lm_dls(corpus: Any, bs: int = 64, seq_len: int = 72) -> Any:
    "fastai's own loaders over the ids of `corpus`, already in memory."
    from fastai.text.all import DataLoaders, LMDataLoader, TensorText, default_device

    splits = ([TensorText(ids.astype("int64")) for ids in split] for split in (corpus.train, corpus.valid))
    loaders = [LMDataLoader(ids, bs=bs, seq_len=seq_len, shuffle=not i) for i, ids in enumerate(splits)]
    dls = DataLoaders(*loaders, device=default_device())
    dls.vocab = corpus.vocab
    return dls


def stock_lm(dls: Any, size: str, **kwargs: Any) -> Any:
    from fastai.text.all import AWD_LSTM, Perplexity, accuracy, awd_lstm_lm_config, language_model_learner

    from ulmfit_dist.models.lstm_defaults import SIZES

    config, metrics = awd_lstm_lm_config | SIZES[size], [accuracy, Perplexity()]
    return language_model_learner(dls, AWD_LSTM, config, pretrained=False, metrics=metrics, **kwargs)


def zipf_corpus(folder: Path, vocab: int, tokens: int, valid_tokens: int = 4608) -> Any:
    "Generated words with Zipf's frequencies, for measurements that do not depend on what the text says."
    import numpy as np

    from ulmfit_dist.corpus.prepare import prepare_corpus
    from ulmfit_dist.corpus.tokenizers.kinds import SPECIALS, from_fastai

    words = [
        "w" + "".join("abcdefghij"[int(digit)] + "klmno"[i] for i, digit in enumerate(str(n))) for n in range(vocab - 9)
    ]
    rng, chances = np.random.default_rng(0), 1 / np.arange(1, len(words) + 1)

    def texts(n_tokens: int) -> Iterator[str]:
        ids = rng.choice(len(words), n_tokens // 288 * 287, p=chances / chances.sum()).reshape(-1, 287)
        return (" ".join(words[i] for i in row) for row in ids)

    return prepare_corpus(texts(tokens), folder, valid=texts(valid_tokens), like=from_fastai([*SPECIALS, *words]))


def imdb() -> dict[str, list[tuple[str, str]]]:
    "The (text, label) pairs of `train`, `test` and `unsup`."
    found: dict[str, list[tuple[str, str]]] = {"train": [], "test": [], "unsup": []}
    with tarfile.open(DATA / "imdb" / "aclImdb.tar.gz") as archive:
        for member in archive:
            if member.isfile() and len(parts := member.name.split("/")) == 4:
                text = archive.extractfile(member).read().decode()
                found["unsup" if parts[2] == "unsup" else parts[1]].append((text, parts[2]))
    return found


def wikitext() -> Any:
    "The corpus of WikiText-2's standard tokens."
    from ulmfit_dist.corpus.prepare import prepare_corpus

    train, valid = (DATA / "wikitext-2" / f"{split}.txt.gz" for split in ("train", "valid"))
    return prepare_corpus(train, work_folder("corpora") / "wikitext", valid=valid, tok="whitespace")


def release_folder(release: str) -> Path:
    "A folder with the package as it was in the commit `release`."
    folder = work_folder(f"release-{release}")
    if not (folder / "ulmfit_dist").exists():
        files = subprocess.check_output(["git", "archive", release, "ulmfit_dist"], cwd=REPOSITORY, timeout=60)
        subprocess.run(["tar", "x"], input=files, cwd=folder, check=True, timeout=60)
    return folder


def command(*arguments: object, release: str | None = None) -> dict[str, Any]:
    "Run `ulmfit-dist`, or that of an earlier `release`, on one thread. Gives its JSON and the seconds that it took."
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
    if release:
        env["PYTHONPATH"] = str(release_folder(release))
    before = os.times()
    line = [sys.executable, "-P", "-m", "ulmfit_dist.cli", *map(str, arguments)]
    out = subprocess.run(line, env=env, stdout=subprocess.PIPE, text=True, timeout=8 * 3600, check=True).stdout
    after = os.times()
    processor = after.children_user + after.children_system - before.children_user - before.children_system
    return json.loads(out.splitlines()[-1]) | {"wall": after.elapsed - before.elapsed, "processor": processor}
