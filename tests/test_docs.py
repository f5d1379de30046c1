"""The commands and programs in the README and the docs run, and print what the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, blocks, run

PAGES = [
    page
    for page in sorted((ROOT / "docs").glob("*.md"))
    if page.stem not in ("architecture", "benchmarks") and blocks(page)
]


def squeezed(text):
    """Without line breaks, and without the measured figures, whose digits depend on the CPU."""
    return re.sub(r"\d[\d.]*(e-\d+|%)|\d+\.\d+", "#", " ".join(text.split()))


def test_the_readme_shows_what_the_example_prints():
    shown = next(text for language, text in blocks(ROOT / "README.md") if language == "text")
    outcome = run("example")
    assert outcome.code == 0 and squeezed(shown) in squeezed(outcome.text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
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
