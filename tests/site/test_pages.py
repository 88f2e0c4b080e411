"The built docs and our reports, in headless Chromium."

import re
from urllib.parse import unquote, urlparse

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from harness import ROOT, cli, small_classifier, steps, weather
from PIL import Image

import ulmfit_dist.all as public

pytestmark = pytest.mark.site
OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"
PLOTS = "[...document.querySelectorAll('main .cell img')].map(plot => [plot.getAttribute('src'), plot.clientWidth])"


def test_no_page_has_a_broken_link_or_a_traceback(site):
    pages = {file: BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser") for file in site.rglob("*.html")}
    ids = {file: {tag["id"] for tag in page.select("[id]")} for file, page in pages.items()}
    assert len(pages) == len(list((ROOT / "nbs").rglob("*.ipynb"))), "Run make docs."
    for file, page in pages.items():
        assert "Traceback (most recent" not in page.text, file
        assert not re.search(r"\]\([\w/.]+\.(html|ipynb)", page.text), f"{file} shows the Markdown of a link"
        links = (urlparse(tag.get("href") or tag.get("src") or "") for tag in page.select("[href], [src]"))
        for link in (link for link in links if not link.scheme and not link.netloc):
            target = (file.parent / unquote(link.path)).resolve() if link.path else file
            assert target.exists(), f"{file} links to {link.geturl()}"
            assert not link.fragment or target not in ids or link.fragment in ids[target], (file, link.geturl())


def test_every_public_name_is_two_clicks_away_and_has_an_example(site, browse):
    with browse(site) as tab:
        tab.goto("/index.html")
        tab.click("main a:text-is('Python reference')")
        tab.wait_for_url("**/reference.html")
        headings = tab.locator("main h3").all_inner_texts()
        examples = "\n".join(tab.locator("main pre").all_inner_texts())
    for name in public.__all__:
        assert name in headings and re.search(rf"\b{name}[(:)]|(=|except ){name}\b", examples), name


def test_the_manual_fits_a_phone(site, browse):
    pages = [*site.glob("*.html"), *site.glob("tutorials/*.html"), site / "api/learner.html"]
    with browse(site, phone=True) as tab:
        for page in pages:
            tab.goto(f"/{page.relative_to(site).as_posix()}")
            assert tab.evaluate(OVERFLOW) == 0, page
            for source, shown in tab.evaluate(PLOTS):
                with Image.open(page.parent / source) as plot:
                    pixels_an_inch = shown / (plot.width / plot.info["dpi"][0])
                assert pixels_an_inch > 70, f"A plot's text is too small in {page}"  # 10 points in about 10 pixels
        assert tab.missing == []


THEIR_ERRORS = {
    "/usr/bin/python3: No module named fastai.launch": "dropped its launcher",
    "RuntimeError: stack expects each tensor to be equal size, but got [72] at entry 0 and [31] at entry 5": "collate",
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.03 GiB. GPU 0 has a total capacity of 2.94 GiB "
    "of which 512.00 MiB is free.": "micro_bs",
    "size mismatch for encoder.weight: copying a param with shape torch.Size([60000, 400]) from checkpoint, the shape "
    "in current model is torch.Size([7080, 400]).": "matches rows by token",
    "RuntimeError: CUDA error: no kernel image is available for execution on the device": "doctor",
    "RuntimeError: Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the "
    "'spawn' start method": "inside the launched function",
    "ValueError: Expected more than 1 value per channel when training, got input size "
    "torch.Size([1, 1200])": "clas_dls",
    "NameError: name 'ProcessPoolExecutor' is not defined": "fastcore",
}


def our_errors():
    "Real messages, each with part of its remedy."
    weather(40)
    cli("prepare t.csv c --workers 1")
    cli("lm c run --size tiny --epochs 1")
    return {
        cli("lm c run --size tiny --epochs 1 --bs 9", 2): "Go back to the earlier settings",
        cli("predict run t.csv", 2): "Run classify",
        cli("prepare t.csv d --text-col Review", 2): "Its columns are",
        cli("fit t.csv r --pretrain t.csv --from run", 2): "Pass one of them",
        cli("evaluate run t.csv --out scores.pdf", 2): "Name a file that ends in",
    }


def test_a_pasted_error_finds_its_remedy(site, browse):
    errors = THEIR_ERRORS | our_errors()
    with browse(site) as tab:
        for line, remedy in errors.items():
            tab.goto("/index.html")
            tab.click("#quarto-search button")
            tab.fill(".aa-Input", line.strip())
            tab.wait_for_selector(".search-result-link")
            first = tab.locator(".search-result-link").all_inner_texts()[:3]
            assert any(remedy in result for result in first), (line, first)


def test_a_report_opens_and_keeps_text_as_text(browse):
    frame = public.docstrings(per_library=60).replace({"label": {"email": "<i>e$mail</i>"}})
    frame["text"] = "<script>document.body.remove()</script> <video src=x> " + frame.text
    public.fit_ulmfit(frame, "run<u>", size="tiny", lm_epochs=1, epochs=1, valid_pct=0.3, workers=1)
    cli(["inspect", "run<u>"])
    with browse("run<u>") as tab:
        tab.goto("/report.html")
        assert tab.missing == [] and tab.locator("script, video, i, u").count() == 0
        assert tab.locator("img").count() == tab.locator("img[src^='data:']").count() == 2
        text = tab.inner_text("body")
    assert all(part in text for part in ("<i>e$mail</i>", "unigram", "Generated text", "Worst mistakes", "script"))


def test_an_evaluation_of_77_classes_fits_a_phone(browse, tmp_path):
    texts = public.docstrings().text
    frame = pd.DataFrame({"text": texts, "label": [f"a_rather_long_name_of_class_{i % 77}" for i in texts.index]})
    steps(learn := small_classifier(public.prepare_corpus(frame, "c", workers=1)), 2)
    public.evaluate_bundle(public.bundle_from(learn), frame.assign(text=texts + " Anew."), "scores.html")
    with browse(tmp_path, phone=True) as tab:
        tab.goto("/scores.html")
        assert tab.evaluate(OVERFLOW) == 0 and tab.locator(".matrix tr").count() == 78
        corner = tab.locator(".matrix tr:last-child td:last-child")
        corner.scroll_into_view_if_needed()
        name = tab.locator(".matrix tr:last-child th").bounding_box()
        assert 0 <= name["x"] < name["x"] + name["width"] < corner.bounding_box()["x"] < 390
