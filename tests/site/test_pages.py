"The built docs and our reports, in headless Chromium."

import json
import re
from pathlib import Path
from urllib.parse import unquote, urlparse

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from harness import ROOT, cli, small_classifier, steps, weather
from PIL import Image

import ulmfit_dist.all as public
from ulmfit_dist.base.options.groups import Forecast, Reading, Training
from ulmfit_dist.cli.commands import make_parser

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
        headings = [text.strip() for text in tab.locator("#TOC a").all_text_contents()]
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
    "IndexError": "its own split",
    'File "/x/fastai/text/data.py", line 97, in create_item if seq>=self.n: raise IndexError': "its own split",
    "RuntimeError: Input tensor at index 3 has invalid shape [15, 72, 400], but expected [16, 72, 400]": "DataParallel",
    "RuntimeError: Input tensor at index 3 has invalid shape [2, 2, 16, 128, 64], "
    "but expected [2, 4, 16, 128, 64]": "GPT-2",
    "CUDA out of memory": "clas_learner",
    "/usr/bin/python3: No module named fastai.launch": "dropped its launcher",
    "RuntimeError: stack expects each tensor to be equal size, but got [72] at entry 0 and [31] at entry 5": "stack",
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
    Path("edited.npy").write_text("Mine")
    cli("prepare t.csv c --workers 1")
    cli("lm c run --size tiny --epochs 1")
    return {
        cli("lm c run --size tiny --epochs 1 --bs 9", 2): "holds another run",
        cli("prepare t.csv d --text-col Review", 2): "Its columns are",
        cli("fit t.csv r", 2): "--teacher cannot be had",
        cli("embed run t.csv edited.npy", 2): "is not as ulmfit_dist wrote",
    }


def first_found(tab, query):
    tab.goto("/index.html")
    tab.click("#quarto-search button")
    tab.fill(".aa-Input", query.strip())
    return tab.wait_for_selector(".search-result-link")


def test_a_pasted_error_finds_its_own_entry_first(site, browse):
    page = BeautifulSoup((site / "error_messages.html").read_text(encoding="utf-8"), "html.parser")
    with browse(site) as tab:
        for line, remedy in (THEIR_ERRORS | our_errors()).items():
            link = urlparse(first_found(tab, line).get_attribute("href"))
            assert link.path.endswith("error_messages.html") and link.fragment, (line, link)
            assert remedy in page.find(id=unquote(link.fragment)).text, (line, link)


QUESTIONS = {
    "multi GPU": "many_gpus",
    "multiple GPUs": "many_gpus",
    "small GPU": "small_card",
    "gradient accumulation": "small_card",
    "generate text": "language_models",
    "text generation": "language_models",
    "perplexity": "language_models",
    "how to train a language model": "language_models",
    "deploy": "serving",
    "serve a classifier": "serving",
    "install": "installing",
    "installation": "installing",
    "self-training": "own_language",
    "colab": "restarts",
}


@pytest.mark.parametrize("phone", [False, True])
def test_a_question_finds_the_page_that_answers_it_first(site, browse, phone):
    with browse(site, phone) as tab:
        found = {query: Path(urlparse(first_found(tab, query).get_attribute("href")).path).stem for query in QUESTIONS}
    assert found == QUESTIONS


def test_each_remedy_has_a_line_to_copy_and_a_link(site):
    page = BeautifulSoup((site / "error_messages.html").read_text(encoding="utf-8"), "html.parser")
    entries = page.select("main section.level2")
    assert len(entries) > 20
    for entry in entries:
        assert entry.select("pre.sourceCode") and entry.select("p a[href*='.html']"), entry.h2.text
    assert "gpt2.html" in str(next(entry for entry in entries if "invalid shape" in entry.h2.text))


@pytest.mark.parametrize("phone", [False, True])
def test_the_first_screen_says_what_this_is_and_links_to_the_four_parts(site, browse, phone):
    parts = "distributedlmdataloader", "prepare_corpus", "accumulategradients", "encoderhandoff"
    targets = ["many_gpus.html", "small_card.html", *(f"reference.html#{part}" for part in parts)]
    with browse(site, phone) as tab:
        if not phone:
            tab.set_viewport_size({"width": 1366, "height": 900})
        tab.goto("/index.html")
        shown = [tab.locator(f"main a[href$='{target}']").first for target in targets]
        shown += [tab.locator("main p", has_text=words).first for words in ("language model", "memory")]
        commands = ["pip install", "make test"] + ([] if phone else ["distrib_ctx", "fastai.launch"])
        shown += [tab.locator("main pre", has_text=command).first for command in commands]
        for element in shown:
            box = element.bounding_box()
            assert box["y"] + box["height"] <= tab.viewport_size["height"], element.inner_text()


def test_on_a_phone_the_reference_lists_its_contents_and_a_wide_table_keeps_its_row_names(site, browse):
    with browse(site, phone=True) as tab:
        tab.goto("/reference.html")
        assert all(tab.locator(f"main nav a:text-is('{name}')").is_visible() for name in public.__all__)
        tab.goto("/benchmarks.html")
        table = max(tab.locator("main table").all(), key=lambda table: table.evaluate("t => t.scrollWidth"))
        assert table.evaluate("t => { t.scrollLeft = 1000; return t.scrollLeft }") > 20
        assert table.locator("td").first.bounding_box()["x"] == pytest.approx(table.bounding_box()["x"], abs=1)
        assert "gradient" in table.evaluate("t => getComputedStyle(t).backgroundImage")


def test_a_reference_entry_gives_its_purpose_then_its_signature_then_an_example_with_output(site):
    page = BeautifulSoup((site / "reference.html").read_text(encoding="utf-8"), "html.parser")
    for name in public.__all__:
        entry = page.find(id=name.lower())
        signature = entry.select_one("pre")
        assert signature.text.startswith(name) and signature.find_previous("p") in entry.select("p"), name
        example = entry.select_one(".cell:has(pre.python)")
        assert example.select(".cell-output") if example else name == "push_bundle" or "The example of" in entry.text


@pytest.mark.parametrize("phone", [False, True])
def test_search_finds_a_name_and_its_link_lands_below_the_top_bar(site, browse, phone):
    queries = {"lm_learner": "lm_learner", "Predictor": "predictor", "pad_collate": "pad_collate", "IndexError": ""}
    with browse(site, phone) as tab:
        for query, anchor in queries.items():
            link = urlparse(first_found(tab, query).get_attribute("href"))
            assert not anchor or (Path(link.path).name, link.fragment) == ("reference.html", anchor)
            tab.goto(f"/{Path(link.path).name}#{link.fragment}")
            tab.wait_for_timeout(1000)  # The bar slides, and the page scrolls smoothly
            bar = tab.locator("#quarto-header").bounding_box()
            heading = tab.locator(f"[id='{unquote(link.fragment)}'] > h2").bounding_box()
            assert bar["y"] + bar["height"] <= heading["y"] + 1 < 400, query


def test_users_are_not_led_to_the_contributors_pages(site):
    assert not [one["href"] for one in json.loads((site / "search.json").read_text()) if one["href"].startswith("api/")]
    for file in *site.glob("*.html"), *site.glob("tutorials/*.html"):
        page = BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser")
        assert not page.select("a[href*='api/']"), file
    serving = BeautifulSoup((site / "serving.html").read_text(encoding="utf-8"), "html.parser")
    assert serving.select("main a[href$='reference.html#predictor']")


def test_the_reference_shows_values_and_flags_as_the_package_takes_them(site):
    page = BeautifulSoup((site / "reference.html").read_text(encoding="utf-8"), "html.parser").main
    commands = make_parser()._subparsers._group_actions[0].choices.values()
    flags = {flag for command in commands for flag in command._option_string_actions}
    assert "–" not in page.text and set(re.findall(r"--[a-z][a-z-]*", page.text)) <= flags
    rows = [[cell.text for cell in row.select("td")] for row in page.select("tbody tr")]
    for group in Reading, Training, Forecast:
        for name, option in group.declared().items():
            for meaning in (meaning for argument, _, meaning in rows if argument == name):
                named = [word for word in re.findall(r"[\w-]+", meaning) if word.lower() in option.rule.choices]
                assert all(map(option.rule.holds, named)), (name, meaning)


CLIPPED = "[...document.querySelectorAll('body > :has(> .list)')].filter(b => b.scrollWidth > b.clientWidth).length"


def check_on_a_phone(tab):
    assert tab.missing == [] and tab.evaluate(OVERFLOW) == 0 and tab.evaluate(CLIPPED) == 0
    for image in tab.locator("img").all():
        assert image.get_attribute("src").startswith("data:") and len(image.get_attribute("alt").split()) > 3
        assert image.bounding_box()["width"] / 3.6 > 90  # Pixels an inch


@pytest.mark.parametrize("valid_pct", [0.3, None], ids=["validation", "folds"])
def test_a_runs_report_shows_the_users_own_text_as_text(browse, valid_pct):
    frame = public.docstrings(per_library=40).replace({"label": {"email": "<i>e$mail</i>"}})
    frame["text"] = "<script>document.body.remove()</script> <video src=x> " + frame.text
    frame.to_csv("t.csv", index=False)
    public.fit_ulmfit("t.csv", "run<u>", size="tiny", lm_epochs=1, epochs=1, valid_pct=valid_pct, workers=1)
    cli(["inspect", "run<u>"])
    with browse("run<u>", phone=True) as tab:
        tab.goto("/report.html")
        check_on_a_phone(tab)
        assert tab.locator("script, video, i, u").count() == 0 and tab.locator("img").count() == 6
        opening = tab.locator(".verdict")
        assert opening.bounding_box()["y"] < 200 and re.search(
            "best baseline.*probabilities", opening.inner_text(), re.S
        )
        assert ("models of the cross-validation" in tab.inner_text("body")) == (valid_pct is None)
        assert tab.locator("img[alt*='accuracy by step, ending at 0.']").count() == 1
        text, mistakes = tab.inner_text("body"), tab.locator("ol li").all_inner_texts()
    assert all(part in text for part in ("<i>e$mail</i>", "unigram", "Generated text", "left out")) and mistakes
    for mistake in mistakes:
        line = int(re.search(r"t\.csv, line (\d+)", mistake)[1])
        assert mistake.startswith(frame.text[line - 2][:300].strip())


def test_an_evaluation_of_77_classes_fits_a_phone(browse, tmp_path):
    texts = public.docstrings().text
    frame = pd.DataFrame({"text": texts, "label": [f"a_rather_long_name_of_class_{i % 77}" for i in texts.index]})
    steps(learn := small_classifier(public.prepare_corpus(frame, "c", workers=1)), 2)
    public.evaluate_bundle(public.bundle_from(learn), frame.assign(text=texts + " Anew."), "scores.html")
    with browse(tmp_path, phone=True) as tab:
        tab.goto("/scores.html")
        check_on_a_phone(tab)
        assert tab.locator(".matrix tr").count() == 78 and "the best baseline" in tab.inner_text("body")
        assert re.search(r"25 of \d+ are shown", tab.inner_text("body")) and ", row " in tab.inner_text("ol")
        corner = tab.locator(".matrix tr:last-child td:last-child")
        corner.scroll_into_view_if_needed()
        name = tab.locator(".matrix tr:last-child th").bounding_box()
        assert 0 <= name["x"] < name["x"] + name["width"] < corner.bounding_box()["x"] < 390


@pytest.mark.parametrize("phone", [False, True])
def test_an_evaluation_opens_with_its_verdict_names_its_columns_and_gives_counts(browse, tmp_path, phone):
    frame = public.docstrings(["email", "logging"]).replace({"label": {"email": "0", "logging": "1"}})
    steps(learn := small_classifier(public.prepare_corpus(frame, "c", workers=1)), 2)
    result = public.evaluate_bundle(public.bundle_from(learn), frame.assign(text=frame.text + " Anew."), "scores.html")
    with browse(tmp_path, phone) as tab:
        tab.goto("/scores.html")
        check_on_a_phone(tab)
        assert tab.locator("h1 + .verdict p").all_inner_texts() == [result["verdict"], result["trust"]]
        assert tab.locator(".matrix tr:first-child th").all_inner_texts()[1:] == ["0", "1"]
        assert tab.locator(".matrix tr + tr th").all_inner_texts() == ["0", "1"]
        text = tab.inner_text("body")
    for row in result["classes"]:
        assert f"({round(row['recall'] * row['n'])} of {row['n']})" in text
    assert f"100.0% ({len(frame)} of {len(frame)})" in text and "wrong labels" not in text


@pytest.mark.parametrize("phone", [False, True])
def test_a_language_models_reports_show_its_scores_and_its_writing(browse, tmp_path, phone):
    public.docstrings().to_csv("t.csv", index=False)
    cli("prepare t.csv c --workers 1")
    cli("lm c run --size tiny --epochs 2")
    cli("inspect run")
    cli("evaluate run t.csv --out scores.html")
    with browse(tmp_path, phone) as tab:
        for page, n_curves in ("/run/report.html", 3), ("/scores.html", 0):
            tab.goto(page)
            check_on_a_phone(tab)
            assert re.search(r"\d bits per byte.*perplexity per word", tab.inner_text("h1 + .verdict"))
            assert tab.locator("img").count() == n_curves and tab.locator("blockquote").count() == 3
