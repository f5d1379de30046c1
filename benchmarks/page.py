"""How quick the page's graph is at 10,000 nodes, in headless Chromium. It needs `chromium` on PATH."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from onnxparity.findings import Overview, RegionFigures, Report, Vertex
from onnxparity.report import html

NODES, ROUNDS = 10_000, 7
SHAPES = {"one chain": 1, "100 chains": 100, "one row": NODES - 2}
SEARCH = "const field = document.getElementById('search'); field.value = '{}'; field.dispatchEvent(new Event('input'))"
PRESS = "document.getElementById('{}').click()"
# The first frame draws, and the message arrives once it is painted.
TIMED = """async () => {{
  const start = performance.now();
  {};
  await new Promise((done) => requestAnimationFrame(() => {{
    const channel = new MessageChannel();
    channel.port1.onmessage = done;
    channel.port2.postMessage(0);
  }}));
  return performance.now() - start;
}}"""


def report(width):
    """One node feeds `width` chains, and one gathers them. Each node is a region, and one in the middle differs."""
    last = NODES - 1
    reads = [[], *([max(0, place - width)] for place in range(1, last)), list(range(last - width, last))]
    nodes = [Vertex(f"/model/layers.{place}/Add", "Add", read, place) for place, read in enumerate(reads)]
    regions = [RegionFigures(1e-3, 1e-6, place != 5050, f"Add {node.name}") for place, node in enumerate(nodes)]
    return Report(verdict="different", summary="", overview=Overview("candidate", nodes, regions))


def median(page, *actions):
    return statistics.median(page.evaluate(TIMED.format(action)) for action in actions * ROUNDS)


def measure(browser, path, width):
    made = report(width)
    start = time.perf_counter()
    path.write_text(html.page(made), encoding="utf-8")
    times = {"write": 1000 * (time.perf_counter() - start)}
    page = browser.new_page()
    page.goto(path.as_uri())
    times["open"] = page.evaluate("new Promise(requestAnimationFrame).then(() => performance.now())")
    page.locator("#view").scroll_into_view_if_needed()
    times["search"] = median(page, SEARCH.format("layers"), SEARCH.format("layers.5050/"))
    times["zoom"] = median(page, PRESS.format("zoom-in"), PRESS.format("zoom-out"))
    page.evaluate(";".join([PRESS.format("zoom-out")] * 10))
    times["pan, zoomed out"] = median(page, PRESS.format("left"), PRESS.format("right"))
    boxes = page.locator(".vertex").count()
    page.close()
    told = "; ".join(f"{name} {milliseconds:.0f} ms" for name, milliseconds in times.items())
    return f"{path.stat().st_size / 1e6:.1f} MB; {told}, with {boxes:,} boxes drawn"


def main():
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, width in SHAPES.items():
            print(f"{name}: {measure(browser, Path(folder, 'page.html'), width)}", flush=True)


if __name__ == "__main__":
    main()
