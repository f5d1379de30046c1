"""The page, in headless Chromium."""

import base64
import io
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import case, chain, model, normal, quantized, run, saved, to_float16, wait_until
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from onnxparity import compare
from onnxparity.findings import Overview, Precision, Quality, Range, RegionFigures, Requirement, Vertex, WorstSample

CHROMIUM = shutil.which("chromium")
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = '<img src="x.png" onerror="document.title=1"></title></svg><script>document.title=1</script>&amp;{{7*7}}'
HOSTILE = f"<!--<script>'{MARKUP}"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH"),
    pytest.mark.xdist_group("browser"),
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def opened(browser):
    """Opens a file, which must make no request, raise no error and break no rule of its policy."""
    pages, requests, errors = [], [], []

    def open_page(name="page.html", *, scripts=True, width=1280, **options):
        page = browser.new_page(java_script_enabled=scripts, viewport={"width": width, "height": 720}, **options)
        pages.append(page)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        page.goto(Path(name).absolute().as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert len(requests) == len(pages) and not errors


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """Of a chain of 60 nodes, in which the 30th and the 50th differ. The 30th and the next have hostile names."""
    sides = []
    for op in ("Neg", "Abs"):
        body = " ".join(f"v{index + 1} = {op if index in (30, 50) else 'Neg'}(v{index})" for index in range(1, 59))
        sides.append(chain(f"v1 = Neg(x) {body} y = Neg(v59)"))
        for index, node in enumerate(sides[-1].graph.node):
            node.name = f"{HOSTILE}{index}" if index in (30, 31) else f"layer{index}"
    return compare(*sides, {"x": normal(4, 8)}, html=tmp_path_factory.mktemp("page") / "page.html")


def write(result, **changes):
    Path("page.html").write_text(replace(result, **changes).to_html(), encoding="utf-8")


def quality():
    jpeg = io.BytesIO()
    Image.new("RGB", (48, 32), "teal").save(jpeg, "JPEG")
    worst = [WorstSample(HOSTILE, 0.31, (281, 285), base64.b64encode(jpeg.getvalue()).decode()), WorstSample("b", None)]
    missed = [Requirement("top1", ">=", 0.99)]
    return Quality("classify", 40, {"top1": 0.925}, "y", False, {"top1": 40}, requirements=missed, worst=worst)


def vertex(page, place):
    return page.locator(f'.vertex[data-place="{place}"]')


def panel(page):
    return dict(zip(*(page.locator(f"#panel {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True))


def settled(page, place):
    """A node's box on the screen, once the page has redrawn."""
    page.evaluate("new Promise(requestAnimationFrame)")
    return vertex(page, place).locator("rect").bounding_box()


def middle(box):
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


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
    assert "v7001" in page.locator(".vertex.differs").text_content()
    page.fill("#search", "v9990")
    expect(page.locator(".vertex.chosen")).to_contain_text("v9990")


@pytest.mark.parametrize("width", [1, 100, 9998])
def test_only_what_is_in_view_is_drawn(opened, result, width):
    """One node feeds `width` chains, and one gathers them."""
    reads = [[], *([max(0, place - width)] for place in range(1, 9999)), list(range(9999 - width, 9999))]
    nodes = [Vertex(f"n{place}", "Add", read, 0) for place, read in enumerate(reads)]
    write(result, overview=Overview("candidate", nodes, [RegionFigures(1, 1e-6, False, "all")]))
    page = opened()
    assert panel(page)["The region's nodes"].endswith("and 9,970 more")
    page.fill("#search", "n")
    assert page.inner_text("#matches") == "1 of 10,000"
    page.fill("#search", "n5050")
    page.hover("#view")
    page.keyboard.down("Control")
    page.mouse.wheel(0, 5000)
    expect(page.locator("#view text")).to_have_count(0)
    assert 20 < page.locator(".vertex").count() < 2000 and vertex(page, 5050).count() == 1
    assert 20 < page.locator("#view .edge").get_attribute("d").count("M") < 2000


def test_the_map_shows_the_axis_that_matters():
    bias = np.zeros((6, 1, 1), np.float32)
    wrong = bias.copy()
    wrong[4] = 1
    sides = [chain("y = Add(x, b)", "2,6,5,5", b=each) for each in (bias, wrong)]
    error_map = compare(*sides, {"x": normal(2, 6, 5, 5)}).findings[0].picture.map
    assert error_map.axes[0] == 1 and [row.strip("0") != "" for row in error_map.rows] == [False] * 4 + [True, False]


def test_the_graph_opens_on_the_first_difference_and_a_click_gives_a_regions_figures(opened, result):
    write(result)
    page = opened()
    region = result.overview.regions[result.overview.nodes[30].region]
    assert middle(settled(page, 30)) == pytest.approx(middle(page.locator("#view").bounding_box()), abs=1)
    assert page.locator(".vertex.differs").get_attribute("data-place") == "30"
    told = panel(page)
    assert told["Its region"] == "differs" and told["Counterpart"] == region.counterpart
    assert (float(told["Own relative error"]), float(told["Allowance"])) == (region.error, region.allowance)
    assert f"{HOSTILE}30" in told["The region's nodes"]

    vertex(page, 32).click()
    assert (panel(page)["Node"], panel(page)["Its region"]) == ("Neg layer32", "agrees")
    for name in (f"{HOSTILE}30", "layer50", f"{HOSTILE}30"):
        page.click("#difference")
        assert panel(page)["Node"].endswith(name)
    page.click("#strip", position={"x": 2, "y": 8})
    assert panel(page)["Node"] == "Neg layer0"


def test_search_counts_the_matches_and_steps_through_them(opened, result):
    write(result)
    page = opened()
    page.fill("#search", "LAYER5")
    assert (page.inner_text("#matches"), panel(page)["Node"]) == ("1 of 11", "Neg layer5")
    page.click("#previous")
    assert (page.inner_text("#matches"), panel(page)["Node"]) == ("11 of 11", "Neg layer59")
    expect(page.locator(".vertex.chosen.match")).to_contain_text("layer59")
    page.click("#next")
    page.press("#search", "Enter")
    assert page.inner_text("#matches") == "2 of 11" and panel(page)["Node"].endswith("layer50")
    page.fill("#search", ".*")
    assert page.inner_text("#matches") == "no match" and page.is_disabled("#next")

    page.fill("#search", HOSTILE)
    page.click("#next")
    assert (page.inner_text("#matches"), panel(page)["Node"]) == ("2 of 2", f"Neg {HOSTILE}31")
    expect(vertex(page, 31).locator("title")).to_have_text(f"Neg {HOSTILE}31")
    assert page.title().startswith("DIFFERENT") and page.locator("img").count() == 0


def test_the_buttons_the_wheel_and_dragging_zoom_and_pan(opened, result):
    write(result)
    page = opened()
    width = settled(page, 31)["width"]
    page.click("#zoom-in")
    assert settled(page, 31)["width"] > 1.2 * width
    page.click("#zoom-out")
    page.locator("#view").scroll_into_view_if_needed()
    assert settled(page, 31)["width"] == pytest.approx(width, abs=0.1)

    x, y = middle(settled(page, 31))
    page.mouse.move(x, y)
    page.keyboard.down("Control")
    page.mouse.wheel(0, 400)
    page.keyboard.up("Control")
    expect(page.locator("#view text")).to_have_count(0)
    assert settled(page, 31)["width"] < width / 2 and middle(settled(page, 31)) == pytest.approx((x, y), abs=1)

    page.mouse.down()
    page.mouse.move(x, y + 100, steps=4)
    page.mouse.up()
    assert middle(settled(page, 31)) == pytest.approx((x, y + 100), abs=1) and panel(page)["Node"].endswith("30")
    page.click("#down")
    assert settled(page, 31)["y"] < settled(page, 32)["y"] < page.locator("#view").bounding_box()["y"] + 260


def test_quality_leads_and_reads_with_scripts_off(opened, result):
    write(result, quality=quality())
    page = opened(scripts=False)
    text = page.inner_text("body")
    told = ["DIFFERENT", "top-1 kept on 37 of 40", "1. ", "Missed: top1>=0.99", "error 31.0%", "class 281 became 285"]
    places = [text.index(each) for each in (*told, "no number", "The error along", "needs scripts")]
    assert places == sorted(places) and page.is_hidden("#graph")
    assert (
        HOSTILE in page.locator(".sample").first.inner_text() and HOSTILE in page.locator(".finding").first.inner_text()
    )
    assert page.locator("img").evaluate("picture => picture.naturalWidth") == 48


def test_a_notebook_gets_quality_and_no_script(result):
    fragment = replace(result, quality=quality())._repr_html_()
    assert "top-1 kept on 37 of 40" in fragment and "<script" not in fragment and "<button" not in fragment


def test_the_policy_lets_no_other_script_run(browser, result):
    page = browser.new_page()
    page.set_content(result.to_html().replace("</body>", "<script>document.title = 'ran'</script></body>"))
    assert page.is_visible("#graph") and page.title().startswith("DIFFERENT")
    page.close()


def test_bad_ranges_come_first_and_any_range_is_drawn(opened, result):
    ranges = [Range(f"t{index}", (0, 6), (0, 3), 0, 128, 256, False) for index in range(496)]
    ranges[400:400] = [
        Range(HOSTILE, (0, 1), (0, 4), 0.42, 256, 256, True),
        Range("mask", (-3.4e38, 0), (-9, 0), 0, 1, 256, True),
        Range("flat", (0, 0), (0, 0), 0, 1, 256, True),
        Range("vast", (-1.7e308, 1.7e308), (float("-inf"), float("nan")), 1e-6, 1, 256, True),
    ]
    write(result, precision=Precision("quantized", [], [], ranges))
    page = opened(scripts=False)
    rows = page.locator(".range:visible")
    assert rows.count() == 10 and rows.locator("code").all_inner_texts()[:5] == [HOSTILE, "mask", "flat", "vast", "t0"]
    assert page.locator(".range .bad").count() == 4
    assert "42.0%" in rows.first.inner_text() and "256 of 256" in rows.first.inner_text()
    assert "-3.4e+38 to 0" in rows.nth(1).inner_text() and "<0.1%" in rows.nth(3).inner_text()
    widths = [bar.bounding_box()["width"] for bar in rows.locator("rect").all()[:8]]
    assert widths[1] == pytest.approx(4 * widths[0], rel=0.1) and widths[2] > 50 * widths[3]
    assert all(2 < width < 250 for width in widths)
    page.click("summary")
    assert rows.count() == 500


def test_a_hostile_stored_report_stays_harmless(opened, result):
    report = json.loads(replace(result, quality=quality()).to_json())
    for sample, thumbnail in zip(report["quality"]["worst"], ('/9j/" onerror="document.title=1', MARKUP), strict=True):
        sample["thumbnail"] = thumbnail
    nodes = report["overview"]["nodes"]
    nodes[28] |= {"reads": [-1, 28, 29, 10**30], "region": -1, "name": "lone \ud800", "op": HOSTILE}
    nodes[29]["region"] = 10**30
    report["overview"]["regions"][nodes[30]["region"]] |= {"error": float("nan"), "counterpart": HOSTILE}
    report["profile"][0] |= {"error": -1, "allowance": float("inf"), "carried": float("nan")}
    Path("report.json").write_text(json.dumps(report))
    assert run("show", "report.json", "--html", "page.html").code == 1
    page = opened()
    assert panel(page)["Counterpart"] == HOSTILE and page.locator(".vertex.unknown").count() == 2
    page.fill("#search", "lone")
    assert panel(page) == {"Node": f"{HOSTILE} lone \\ud800", "Its region": "was not replayed"}
    assert page.title().startswith("DIFFERENT") and page.locator("img").count() == 0


def test_a_report_from_before_quality_and_the_graph_gives_a_page(opened, result):
    report = json.loads(result.to_json())
    del report["quality"], report["overview"]
    report["precision"] = {"kind": "quantized", "outputs": [], "shares": []}
    Path("report.json").write_text(json.dumps(report))
    assert run("show", "report.json", "--html", "page.html").code == 1
    page = opened()
    assert page.locator(".finding").count() == 2 and page.locator("#graph, .quality, .ranges").count() == 0


@pytest.fixture
def miscalibrated():
    """Runs the command on ten samples, of which the last is the loudest."""
    network = model("(float[n,8] x) => (float[n,5] logits) { a = Relu(x) logits = MatMul(a, w) }", w=normal(8, 5))
    Path("data").mkdir()
    for index in range(10):
        np.savez(f"data/{index}.npz", x=normal(1, 8, seed=index) * (9 + index))
    sides = saved(network, "m.onnx"), saved(quantized(network, normal(64, 8) / 9), "it's int8.onnx")
    options = "--inputs", Path("data").absolute(), "--html", "page.html", "--json", "r.json", "--header", "Key: hunter2"
    return run("compare", *sides, *options), json.loads(Path("r.json").read_text())


@pytest.mark.parametrize("width", [1280, 390])
def test_a_finding_is_on_the_first_screen_and_it_and_its_node_lead_to_each_other(opened, miscalibrated, width):
    page, finding = opened(width=width), miscalibrated[1]["findings"][0]
    assert finding["cause"] == "calibration" and page.locator(".finding").first.bounding_box()["y"] < 400
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert all(cell.bounding_box()["height"] < 35 for cell in page.locator(".outputs td").all())
    assert page.locator(".profile text").first.bounding_box()["height"] > 10
    label = f"{finding['candidate_ops'][0]} {finding['candidate_nodes'][0]}"
    assert panel(page)["Node"] == label and "not replayed" not in page.inner_text("#panel")
    page.fill("#search", "MatMul logits")
    assert panel(page)["Node"] == "MatMul logits"
    page.click("text=Show it in the graph")
    expect(page.locator(".vertex.chosen.differs").first).to_be_in_viewport()
    page.click("#panel a")
    expect(page.locator(".finding h2").first).to_be_in_viewport()


def test_the_page_the_terminal_and_the_json_give_the_same_figures(opened, miscalibrated):
    (outcome, report), page = miscalibrated, opened(permissions=["clipboard-read", "clipboard-write"])
    gap, quality = report["outputs"][0], report["quality"]
    _, _, largest, share = page.locator(".outputs td").all_inner_texts()
    assert largest == f"{gap['max_error']:.2g}" == f"{report['precision']['outputs'][0]['max_error']:.2g}"
    assert float(share[:-1]) == pytest.approx(100 * gap["error_to_spread"], rel=0.05)
    assert gap["error_to_spread"] == pytest.approx(quality["metrics"]["error_to_spread"])
    for told in (f"largest error {largest}", f"{share} of", page.inner_text(".lead"), report["summary"]):
        assert told in outcome.text and told in page.inner_text("body")
    assert f"6 of 10 samples. In all, {quality['changed_samples']} get another class" in page.inner_text(".quality")
    assert all(len(name) == len("0.npz") for name in page.locator(".sample code").all_inner_texts())

    page.locator(".copyable button").last.click()
    expect(page.locator(".copyable button").last).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert shlex.split(command)[:4] == ["onnxparity", "compare", "m.onnx", "it's int8.onnx"]
    assert "hunter2" not in Path("page.html").read_text() and report["command_line"] is None


def test_the_wheel_scrolls_the_page_and_keys_move_the_graph(opened, result):
    write(result)
    page = opened()
    page.hover("#view")
    before, top = settled(page, 31), page.evaluate("scrollY")
    page.mouse.wheel(0, -50)
    wait_until(lambda: page.evaluate("scrollY") < top)
    start = settled(page, 31)
    assert start["width"] == before["width"]
    for key in ("+", "ArrowUp", "ArrowDown"):
        page.press("#view", key)
    assert settled(page, 31)["width"] > start["width"]
    page.press("#view", "0")
    assert settled(page, 31)["width"] == pytest.approx(start["width"])


def test_a_crash_is_plotted_off_the_axis(opened):
    text = "(float[4,8] x) => (float[4,8] y) { a = Tanh(x) y = Gather<axis=1>(a, i) }"
    compare(*(model(text, i=list(range(start, start + 8))) for start in (0, 1)), {"x": normal(4, 8)}, html="page.html")
    page = opened()
    line = page.locator(".profile svg text", has_text="no number").bounding_box()
    assert middle(page.locator("circle.fault").bounding_box())[1] == pytest.approx(middle(line)[1], abs=4)


def test_a_pass_has_no_red_and_the_page_follows_a_dark_theme_but_prints_light(opened, result):
    write(result, verdict="equivalent", findings=[], quality=quality())
    page = opened(color_scheme="dark")

    def colour(selector, part="color"):
        return list(
            map(int, re.findall(r"\d+", page.locator(selector).first.evaluate(f"e => getComputedStyle(e).{part}")))
        )

    assert (
        "but the outputs survive that" in page.inner_text(".profile")
        and max(colour(".onnxparity", "backgroundColor")) < 40
    )
    assert all(2 * green > red for red, green, _ in (colour(".alarm"), colour("circle.fault", "fill")))
    page.emulate_media(media="print")
    assert min(colour(".onnxparity", "backgroundColor")) == 255 and page.is_hidden(".tools")


@pytest.mark.parametrize("width", [1280, 390])
def test_a_ranking_has_its_table_and_its_plot(opened, width):
    network, wrong = (chain("y = MatMul(x, w)", w=normal(8, 8) * k) for k in (1, 1.5))
    names = saved(network, "m.onnx"), saved(to_float16(network), "<i>half.onnx"), saved(wrong, "wrong.onnx"), "no.onnx"
    outcome = run("rank", *names, "--html", "page.html")
    page = opened(width=width)
    rows = [" ".join(each.split()[1:]) for each in page.locator(".ranking tr").all_inner_texts()[1:]]
    assert len(rows) == 4 and all(row in outcome.text for row in rows) and "<i>half.onnx" in page.inner_text(".best")
    heights = [page.locator(f".dot.{kind}").bounding_box()["y"] for kind in ("bad", "good", "reference")]
    assert heights == sorted(heights) and page.evaluate("document.documentElement.scrollWidth") == width
