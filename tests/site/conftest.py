import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import ROOT

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PHONE = {"width": 390, "height": 800}


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="session")
def site():
    assert (ROOT / "_docs/index.html").exists(), "Run make docs."
    return ROOT / "_docs"


@pytest.fixture(scope="module")
def browse():
    "Gives a context manager for a tab of Chromium that reads a folder. Its `missing` lists what was asked in vain."
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    @contextmanager
    def tab_on(folder, phone=False):
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            tab = browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}", viewport=PHONE if phone else None)
            tab.set_default_timeout(90_000)
            tab.missing = []
            tab.on("response", lambda got: got.status < 400 or "favicon" in got.url or tab.missing.append(got.url))
            try:
                yield tab
            finally:
                tab.close()
                server.shutdown()

    with sync_playwright() as playwright:
        only_here = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[only_here])
        yield tab_on
        browser.close()
