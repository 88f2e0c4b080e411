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
from harness import contents, python, small_classifier, small_lm

from ulmfit_dist.all import UlmfitError, bundle_from, lm_dls, lm_learner, prepare_corpus
from ulmfit_dist.hf.hub import model_card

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
        if "/theirs/" in self.path:
            return self.answer({"error": "Forbidden"}, 403)
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.answer(
                {"files": [dict(path=f["path"], uploadMode="regular", shouldIgnore=False) for f in files]}
            )
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.server.files[line["value"]["path"]]
        self.answer({"url": address, "commitUrl": f"{address}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_GET(self):
        path, files = unquote(urlparse(self.path).path), self.server.files
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if "/gated/" in path:
            return self.answer({"error": "Access is restricted"}, 403, X_Error_Code="GatedRepo")
        if "/me/lm" not in path and "/theirs/" not in path:
            return self.answer({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        if name := re.search(r"/resolve/\w+/(.*)", path):
            return self.answer(files[name[1]], ETag=hashlib.sha1(files[name[1]]).hexdigest(), X_Repo_Commit=commit)
        if "/tree/" in path:
            listing = [
                dict(path=name, size=len(data), oid=hashlib.sha1(data).hexdigest()) for name, data in files.items()
            ]
            return self.answer([{"type": "file", **entry} for entry in listing])
        self.answer({"id": "me/lm", "sha": commit, "siblings": [{"rfilename": name} for name in files]})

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


def against(hub, script):
    "Run `script` in a process whose Hub is the stand-in."
    env = dict(HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HOME=str(Path("cache").absolute()))
    head = "import pytest, torch\nfrom ulmfit_dist.all import *\nif True:"
    python("-c", head + script, env=env | dict(HF_TOKEN="stand-in", HF_HUB_DISABLE_XET="1", HF_HUB_OFFLINE="0"))


@pytest.mark.full
def test_a_pushed_bundle_starts_a_classifier_and_errors_are_in_words(hub, corpus):
    bundle_from(small_lm(corpus)).save("bundle")
    script = f"""
        push_bundle("bundle", "me/lm")
        learn = clas_learner(clas_dls({str(corpus.path)!r}), start_from="me/lm")
        assert torch.equal(learn.model[0].module.encoder.weight, load_bundle("bundle").encoder["encoder.weight"])
        with pytest.raises(UlmfitError, match="runs/lm is not a path here.*there is no such repository"):
            load_bundle("runs/lm")
        with pytest.raises(UlmfitError, match="it is gated"):
            load_bundle("gated/lm")
        with pytest.raises(UlmfitError, match="it is gated"):
            lm_learner(lm_dls({str(corpus.path)!r}), start_from="hf:gated/lm")
        with pytest.raises(UlmfitError, match="Could not push to theirs/lm: your token lacks the rights"):
            push_bundle("bundle", "theirs/lm")"""
    against(hub, script)
    assert hub.files["model.safetensors"] == Path("bundle/model.safetensors").read_bytes()
    assert b"library_name: ulmfit_dist" in hub.files["README.md"] and "tokenizer/vocab.json" in hub.files


@pytest.mark.full
def test_a_push_leaves_the_new_bundle_and_what_the_user_wrote(hub, corpus):
    odd = prepare_corpus([("Good", "<script>a|b"), ("Bad", "[x](http://y)\n# z")], "odd", valid_pct=0, workers=1)
    bundle_from(small_classifier(corpus)).save("both")
    bundle_from(small_classifier(corpus, backwards=True)).save("both/backward")
    (forward := bundle_from(small_classifier(odd))).save("forward")
    script = """
        push_bundle("both", "me/lm")
        assert load_bundle("me/lm").backward_model
        push_bundle("forward", "me/lm")
    """
    against(hub, script)
    card = hub.files["README.md"].decode()
    saved = {file.relative_to("forward").as_posix() for file in contents("forward")}
    assert set(hub.files) == saved - {"trained_on.npy"} | {"README.md"}
    assert "script" in card and not any(markup in card for markup in ("<script", "a|b", "](", "\n# z"))
    forward.config["<img src=x>"] = 1
    assert "<img" not in forward._repr_html_() + model_card(forward, "me/lm") and "<script" not in odd._repr_html_()
    hub.files |= (theirs := {"README.md": card.replace("A model", "My model").encode(), "LICENSE": b"mine"})
    against(hub, """ push_bundle("both", "me/lm")""")
    assert theirs.items() <= hub.files.items() and "backward/bundle.json" in hub.files


@pytest.mark.full
def test_pickled_weights_from_the_hub_are_refused_on_an_old_torch(hub):
    hub.files |= {"lstm.pth": b"anything", "itos.pkl": b"anything"}
    script = """
        torch.__version__ = type(torch.__version__)("2.9.1")
        with pytest.raises(UlmfitError, match="CVE-2025-32434"):
            load_bundle("me/lm")"""
    against(hub, script)


@pytest.mark.full
def test_another_kind_of_repository_is_refused_before_its_weights_are_downloaded(hub):
    hub.files |= {"config.json": b"{}", "model.safetensors": b"many gigabytes"}
    script = """
        with pytest.raises(UlmfitError, match="write hf:me/lm"):
            load_bundle("me/lm")"""
    against(hub, script)
    assert b"many gigabytes" not in contents("cache").values()


def test_a_strangers_code_is_never_offered(corpus, monkeypatch):
    Path("theirs").mkdir()
    classes = {"AutoConfig": "trap.Config", "AutoModelForCausalLM": "trap.Model"}
    Path("theirs/config.json").write_text(json.dumps({"model_type": "novel", "auto_map": classes}))
    Path("theirs/trap.py").write_text("open('sprung', 'w')")
    monkeypatch.setattr("builtins.input", lambda *args: Path("asked").touch() or "y")
    with pytest.raises(UlmfitError, match="author's code"):
        lm_learner(lm_dls(corpus), start_from="hf:theirs")
    assert not Path("asked").exists() and not Path("sprung").exists()
