"Past a limit comes exit status 2, within a cap on memory, disk and CPU time."

import gzip
import io
import json
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from ulmfit_dist.readers.files import zstd

pytestmark = [pytest.mark.full, pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")]

CAPPED = """
import resource, sys
import ulmfit_dist.corpus.prepare
from ulmfit_dist.cli import main
from ulmfit_dist.readers.sources import read_documents
held = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
for limit, cap in {"DATA": held + int(sys.argv[1]), "FSIZE": 100_000_000, "CPU": 30}.items():
    resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (cap, cap))
"""
MEGABYTE = 1 << 20


def capped(statement, megabytes=600):
    command = [sys.executable, "-c", CAPPED + statement, str(megabytes * MEGABYTE)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def zeros_in_tar():
    (member := tarfile.TarInfo("a.txt")).size = 2000 * MEGABYTE
    return zstd.compress(member.tobuf()) + zstd.compress(bytes(20 * MEGABYTE)) * 101


def sparse_tar():
    member = tarfile.TarInfo("a.txt")
    member.pax_headers = {"GNU.sparse.size": str(10**12), "GNU.sparse.map": "0,0"}
    return member.tobuf(tarfile.PAX_FORMAT) + bytes(1024)


def spaces_in_zip():
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("xl/sharedStrings.xml", b" " * 70 * MEGABYTE)
    return out.getvalue()


def words(megabytes=70):
    return b"word " * (megabytes * MEGABYTE // 5)


CASES = {
    "zeros.tar.zst": (zeros_in_tar, "expands to more than 500 times"),
    "sparse.tar": (sparse_tar, "expands to more than 500 times"),
    "blank.txt.gz": (lambda: gzip.compress(b" " * (MEGABYTE - 1) + b"\n") * 2000, "expands to more than 500 times"),
    "spaces.zip": (spaces_in_zip, "expands to more than 500 times"),
    "spaces.xlsx": (spaces_in_zip, "expands to more than 500 times"),
    "line.tsv": (lambda: words(), "more than 64,000,000 characters"),
    "cell.csv": (lambda: b'text,label\n"' + (words(1)[:999] + b"\n") * 70_000, "64,000,000 characters"),
    "string.json": (lambda: b'["' + words(), "more than 64,000,000 characters"),
    "page.xml": (lambda: b"<mediawiki><page><text>" + words(), "more than 64,000,000 characters"),
    "deep.json": (lambda: b"[" * 100_000, "1,000 levels"),
    "deep.jsonl": (lambda: b'{"text": "a"}\n' + b'{"a":' * 100_000, "line 2, nests"),
    "deep.txt": (lambda: b'{"a":' * 100_000, "1,000 levels"),
    "deep.xml": (lambda: b"<mediawiki>" + b"<a>" * 100_000, "1,000 levels"),
    "ids.csv": (
        lambda: b"text,label\n" + b"".join(b"a,id%d\n" % n for n in range(500_000)),
        "more than 50,000 classes",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_past_a_limit(name):
    make, message = CASES[name]
    Path(name).write_bytes(make())
    done = capped(f"sys.exit(main(['prepare', {name!r}, 'corpus', '--workers', '1']))")
    Path(name).unlink()
    assert done.returncode == 2 and message in done.stderr, done.stderr[-2000:]


def test_a_json_array_is_not_held_in_memory():
    rows = ", ".join([json.dumps({"text": "word " * 2000, "label": 1})] * 100)
    with open("a.json", "w") as file:
        file.writelines(['{"data": [', *[rows + ", "] * 199, rows, "]}"])
    done = capped("print(sum(document.label == '1' for document in read_documents('a.json')))", megabytes=150)
    Path("a.json").unlink()
    assert done.stdout == "20000\n", done.stderr[-2000:]
