"""From a raw Wikipedia dump to tokens, beside WikiExtractor followed by fastai; and our memory at ten times the size.

The dump is copies of the 106 real articles. Repeated words suit our memory of words and spaCy's alike, so speed is
measured on one copy, with spaCy loaded for both. Times are CPU seconds, of a process and its workers. WikiExtractor
expands no templates here, as we do not. It is not a requirement: install it anywhere, and name its command in
$WIKIEXTRACTOR if that is not on the PATH.
"""

import bz2
import json
import os
import subprocess
import tempfile
from pathlib import Path

from common import DATA
from prepare_memory import OURS, measure
from prepare_pieces import cpu_seconds

from ulmfit_dist.corpus.prepare import prepare_corpus
from ulmfit_dist.corpus.readers import read_documents
from ulmfit_dist.corpus.store import Corpus
from ulmfit_dist.corpus.tokenizers.stock import fastai_text

DUMP = DATA / "wikidump/enwiki-pages-articles1.xml-p10p30302.bz2"


def write_copies(path: Path, copies: int) -> None:
    "A dump that has each page so many times, in streams of its own as Wikimedia's multistream dumps do."
    start, tag, rest = bz2.decompress(DUMP.read_bytes()).partition(b"<page>")
    pages = bz2.compress(tag + rest.rpartition(b"</mediawiki>")[0])
    path.write_bytes(bz2.compress(start) + pages * copies + bz2.compress(b"</mediawiki>"))


def extract(folder: Path, workers: int) -> None:
    command = [os.environ.get("WIKIEXTRACTOR", "wikiextractor"), "--json", "--no-templates", "--quiet"]
    subprocess.run([*command, "--processes", str(workers), "-o", folder, DUMP], check=True, timeout=3600)


def extracted(folder: Path) -> list[str]:
    lines = (line for file in sorted(folder.rglob("wiki_*")) for line in file.read_bytes().splitlines())
    return [f"{page['title']}\n\n{page['text']}" for page in map(json.loads, lines)]


def run(workers: int = 1, copies: int = 4) -> dict:
    core = fastai_text()
    core.SpacyTokenizer()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        ours = cpu_seconds(lambda: prepare_corpus(DUMP, scratch / "ours", workers=workers))
        extracting = cpu_seconds(extract, scratch / "text", workers)
        texts = extracted(scratch / "text")
        tokenizing = cpu_seconds(lambda: core.tokenize_texts(texts, n_workers=workers))
        figures = {
            "workers": workers,
            "megabytes": round(len(bz2.decompress(DUMP.read_bytes())) / 1e6, 1),
            "ours_cpu_seconds": round(ours, 2),
            "wikiextractor_cpu_seconds": round(extracting, 2),
            "fastai_cpu_seconds": round(tokenizing, 2),
            "speedup": round((extracting + tokenizing) / ours, 1),
            "our_characters": sum(len(document.text) for document in read_documents(DUMP)),
            "their_characters": sum(map(len, texts)),
        }
        for name, count in ("tenth", copies), ("whole", 10 * copies):
            write_copies(source := scratch / f"{name}.xml.bz2", count)
            peak = measure(OURS.format(source=str(source), target=str(scratch / name), workers=workers))
            corpus = Corpus(scratch / name)
            figures[name] = {
                "articles": len(corpus.train) + len(corpus.valid),
                "peak_megabytes": peak["peak_megabytes"],
            }
    return figures | {"growth": round(figures["whole"]["peak_megabytes"] / figures["tenth"]["peak_megabytes"], 2)}
