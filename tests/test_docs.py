"""The commands and programs in the README and the docs run, and print what the page shows."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import upstream
from helpers import ROOT, blocks, run

from onnxparity.options import CommandOptions

PAGES = [
    page
    for page in sorted((ROOT / "docs").glob("*.md"))
    if page.stem not in ("architecture", "benchmarks") and "console" in dict(blocks(page))
]
BUGS = {"fixing": upstream.relies_on("onnxoptimizer_pad_maxpool", "onnxoptimizer")}


def squeezed(text):
    """Without line breaks, and without the measured figures, whose digits depend on the CPU."""
    return re.sub(r"\d[\d.]*(e-\d+|%)|\d+\.\d+", "#", " ".join(text.split()))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each relative link."""
    targets = [target.partition("#") for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_options_page_has_every_flag():
    flags = {flag for each in fields(CommandOptions) for flag in each.metadata["option"].flags}
    table = (ROOT / "docs/options.md").read_text().partition("## Coming from Polygraphy")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \| ", table, re.MULTILINE))
    assert set(re.findall(r"`(-[\w-]+)", first_cells)) == flags | {"--inputs", "--pairs", "--with", "--limit"}


def test_the_index_of_the_readme_links_every_page():
    index = (ROOT / "README.md").read_text().partition("## Documentation")[2]
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"](docs/{page.name})" not in index] == []


def test_every_relative_link_resolves():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_example_prints_what_the_first_page_explains():
    shown = blocks(ROOT / "docs/report.md")[0][1].partition("inputs.npz\n")[2]
    outcome = run("example")
    assert outcome.code == 0 and "Fix, verified" in shown and squeezed(shown) in squeezed(outcome.text)


def test_the_cause_and_the_format_of_the_contributing_page_each_take_one_new_file():
    shutil.copytree(ROOT / "src", "src")
    shutil.copytree(ROOT / "tests", "tests", ignore=shutil.ignore_patterns("stored", "cases"))
    shutil.copy(ROOT / "pyproject.toml", ".")
    written = []
    for _, text in filter(lambda block: block[0] == "python", blocks(ROOT / "CONTRIBUTING.md")):
        written.append(path := Path(re.match(r"# (\S+\.py)\n", text)[1]))
        assert not path.exists()
        path.write_text(text)
    assert [path.parent.name for path in written] == ["causes", "tests", "formats", "tests"]
    command = [sys.executable, "-m", "pytest", "-n0", *written[1::2]]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(Path("src").absolute())}, capture_output=True)
    assert b"2 passed" in done.stdout, done.stdout.decode()


@pytest.mark.parametrize("page", [pytest.param(page, id=page.stem, marks=BUGS.get(page.stem, ())) for page in PAGES])
def test_page(page):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, text in blocks(page):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            Path(named[1]).write_text(text)
        elif language == "python":
            subprocess.run([sys.executable, "-c", text], check=True)
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text * (language == "console"), re.MULTILINE):
            done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
            assert done.returncode == shown.startswith(("DIFFERENT", "INVALID")), done.stdout + done.stderr
            assert all(squeezed(line) in squeezed(done.stdout) for line in shown.splitlines()), done.stdout
