"Pushing and fetching through the real `huggingface_hub`, against a stand-in for the Hub on this machine."

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from harness import python, small_lm

from ulmfit_dist.all import bundle_from

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def answer(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def do_POST(self):
        body, address = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}/me/lm"
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.answer(
                {"files": [dict(path=f["path"], uploadMode="regular", shouldIgnore=False) for f in files]}
            )
        if "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files.update({file["path"]: base64.b64decode(file["content"]) for file in files})
        self.answer({"url": address, "commitUrl": f"{address}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_GET(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        if "/me/lm" not in path:
            return self.answer({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        if name := re.search(r"/resolve/\w+/(.*)", path):
            return self.answer(files[name[1]], ETag=hashlib.sha1(files[name[1]]).hexdigest(), X_Repo_Commit=COMMIT)
        if "/tree/" in path:
            listing = [
                dict(path=name, size=len(data), oid=hashlib.sha1(data).hexdigest()) for name, data in files.items()
            ]
            return self.answer([{"type": "file", **entry} for entry in listing])
        self.answer({"id": "me/lm", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


SCRIPT = """
import sys, pytest, torch
from ulmfit_dist.all import *
push_bundle("bundle", "me/lm")
learn = clas_learner(clas_dls(sys.argv[1]), start_from="me/lm")
assert torch.equal(learn.model[0].module.encoder.weight, load_bundle("bundle").encoder["encoder.weight"])
with pytest.raises(UlmfitError, match="me/other is not a path here, and could not be had from the Hub"):
    load_bundle("me/other")
"""


def test_a_pushed_bundle_starts_a_classifier(hub, corpus):
    bundle_from(small_lm(corpus)).save("bundle")
    env = dict(HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=str(Path("cache").absolute()))
    python("-c", SCRIPT, corpus.path, env=env | dict(HF_TOKEN="stand-in", HF_HUB_DISABLE_XET="1", HF_HUB_OFFLINE="0"))
    assert hub.files["model.safetensors"] == Path("bundle/model.safetensors").read_bytes()
    assert b"library_name: ulmfit_dist" in hub.files["README.md"] and "tokenizer/vocab.json" in hub.files
