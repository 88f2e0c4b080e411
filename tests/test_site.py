"The built docs and a run's report, in headless Chromium."

import os
import re
import shutil
import subprocess
import threading
from functools import partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from harness import ROOT

from ulmfit_dist.all import docstrings, fit_ulmfit
from ulmfit_dist.cli import main

SITE = ROOT / "_docs"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [pytest.mark.site, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]
FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.ids, self.links, self.text = [], set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self.ids.add(attributes.get("id"))
        self.links += [attributes[name] for name in ("href", "src") if attributes.get(name)]

    def handle_data(self, data):
        self.text += data


def browse(folder, name):
    "The page as Chromium has built it, and what it asked for in vain."
    missing = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def send_error(self, code, *args):
            missing.append(self.path)
            super().send_error(code, *args)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [f"--{flag}" for flag in FLAGS.split()] + ["--no-sandbox"] * (
            hasattr(os, "geteuid") and os.geteuid() == 0
        )
        flags += [
            f"--user-data-dir={Path('profile').absolute()}",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        address = f"http://127.0.0.1:{server.server_port}/{name}"
        html = subprocess.run(
            [CHROMIUM, *flags, "--dump-dom", address], capture_output=True, timeout=120, check=True
        ).stdout
        server.shutdown()
    return Page(html.decode()), [path for path in missing if path != "/favicon.ico"]


def test_no_page_has_a_broken_link_or_a_traceback():
    pages = {file: Page(file.read_text(encoding="utf-8")) for file in SITE.rglob("*.html")}
    assert len(pages) == len(list((ROOT / "nbs").rglob("*.ipynb"))), "Run make docs."
    for file, page in pages.items():
        assert "Traceback (most recent" not in page.text, file
        assert not re.search(r"\]\([\w/.]+\.(html|ipynb)", page.text), f"{file} shows the Markdown of a link"
        for link in (link for link in map(urlparse, page.links) if not link.scheme and not link.netloc):
            target = (file.parent / unquote(link.path)).resolve() if link.path else file
            assert target.exists(), f"{file} links to {link.geturl()}"
            assert not link.fragment or target not in pages or link.fragment in pages[target].ids, (file, link.geturl())


@pytest.mark.parametrize("name", ["index", "how_it_works", "benchmarks", "tutorials/own_language", "api/learner"])
def test_pages_open(name):
    page, missing = browse(SITE, f"{name}.html")
    assert missing == [] and "h1" in page.tags and "Coming from fastai" in page.text


def test_a_report_opens_and_keeps_text_as_text():
    frame = docstrings(per_library=60).replace({"label": {"email": "<i>e$mail</i>"}})
    frame["text"] = "<script>document.body.remove()</script> <video src=x> " + frame.text
    fit_ulmfit(frame, "run<u>", size="tiny", lm_epochs=1, epochs=1, valid_pct=0.3, workers=1)
    assert main(["inspect", "run<u>"]) == 0
    page, missing = browse("run<u>", "report.html")
    assert missing == [] and not {"script", "video", "i", "u"} & set(page.tags) and page.tags.count("img") == 2
    assert all(link.startswith("data:") for link in page.links)
    assert all(text in page.text for text in ("<i>e$mail</i>", "unigram", "Generated text", "Worst mistakes", "script"))
