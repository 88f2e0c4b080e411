"A teacher through the real `huggingface_hub`, from a mirror on this machine that fails now and then."

import hashlib
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from harness import python

pytestmark = pytest.mark.full

SCRIPT = """
import shutil
from pathlib import Path
from fastcore.test import test_eq, test_fail
from ulmfit_dist.hf.pretrained import settings_of_start
from ulmfit_dist.hf.revisions import at_revision, fetch

down, expected = Path("down"), dict(pooling="mean", prompt="query: ", max_len=30)
for file in "modules.json", "config_sentence_transformers.json", "tokenizer_config.json", "model.safetensors":
    shutil.rmtree("cache", ignore_errors=True)
    down.write_text(file)
    test_fail(lambda: at_revision("some/encoder", "a" * 40), contains=f"Could not load {file}")
    down.write_text("")
    test_eq(settings_of_start(at_revision("some/encoder", "a" * 40)), expected)

Path("hidden").write_text("sentence_bert_config.json")
shutil.rmtree("cache")
fetch("some/encoder")
down.write_text("all")  # The cache knows what the model has, and what it lacks
test_eq(settings_of_start("hf:some/encoder"), expected | {"max_len": None})
"""


def test_an_error_is_no_missing_file_and_a_cut_download_is_finished(models):
    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            file = Path(models["sentence"][3:], name)
            status = 200 if file.is_file() and name != Path("hidden").read_text() else 404
            if name and Path("down").read_text() in (name, "all"):
                status = 403  # A 503 would be retried for half a minute
            data = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            if status == 200:
                self.send_header("X-Repo-Commit", "a" * 40)
                self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    Path("hidden").touch()
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = dict(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HUB_CACHE=os.path.abspath("cache"))
        try:
            python("-c", SCRIPT, env=env | dict(HF_HUB_OFFLINE="0", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1"))
        finally:
            server.shutdown()
