"""The page, in headless Chromium."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import case, chain, normal, run
from playwright.sync_api import sync_playwright

from onnxparity import compare

CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = '<img src="x.png" onerror="document.title=1"></title></svg><script>document.title=1</script>&amp;{{7*7}}'

pytestmark = [pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"), pytest.mark.xdist_group("browser")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def opened(browser):
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    def open_page(name="page.html"):
        page.goto(Path(name).absolute().as_uri())
        return page

    yield open_page
    assert len(requests) == 1
    page.close()


def test_the_verdict_comes_first_and_the_regions_stand_side_by_side(opened):
    assert run(*case("onnxoptimizer_pad_maxpool")["args"], "--html", "page.html").code == 1
    page = opened()
    assert page.inner_text("body").startswith("DIFFERENT")
    left, right = page.locator(".region").all()
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert [figure.locator("rect.blamed").count() for figure in (left, right)] == [2, 1]
    fault = page.locator(".profile circle.fault").bounding_box()
    assert fault["y"] + fault["height"] < page.locator(".profile .allowance").bounding_box()["y"]
    assert page.locator(".profile .carried").get_attribute("points") and page.locator(".map rect").count() > 3


def test_names_stay_text_in_a_notebook_too(opened):
    sides = [chain(f"y = {op}(x)") for op in ("Abs", "Neg")]
    for side in sides:
        side.graph.name = side.graph.node[0].name = side.graph.node[0].output[0] = side.graph.output[0].name = MARKUP
    # A notebook has no policy of ours to fall back on.
    Path("page.html").write_text(f"<title>notebook</title>{compare(*sides)._repr_html_()}")
    page = opened()
    assert page.title() == "notebook" and page.locator("img, script").count() == 0
    assert MARKUP in page.inner_text("h1") and MARKUP in page.locator(".region title").last.text_content()


def test_sides_that_agree_get_the_chart_too(opened):
    case("clean_conv_bn_folded_renamed")
    compare("before.onnx", "after.onnx", html="page.html")
    page = opened()
    assert page.locator(".profile circle.own").count() > 5 and page.locator(".fault").count() == 0


def test_ten_thousand_nodes_make_a_small_page(opened):
    def long(op):
        body = " ".join(f"v{index + 1} = {op if index == 7000 else 'Neg'}(v{index})" for index in range(9998))
        return chain(f"v0 = Neg(x) {body} y = Neg(v9998)")

    compare(long("Neg"), long("Abs"), html="page.html")
    page = opened()
    assert page.locator("*").count() < 1500 and "v7001" in page.locator("circle.fault").text_content()


def test_the_map_shows_the_axis_that_matters():
    bias = np.zeros((6, 1, 1), np.float32)
    wrong = bias.copy()
    wrong[4] = 1
    sides = [chain("y = Add(x, b)", "2,6,5,5", b=each) for each in (bias, wrong)]
    error_map = compare(*sides, {"x": normal(2, 6, 5, 5)}).findings[0].picture.map
    assert error_map.axes[0] == 1 and [row.strip("0") != "" for row in error_map.rows] == [False] * 4 + [True, False]
