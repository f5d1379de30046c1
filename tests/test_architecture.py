"""What the architecture page claims of the code, and what `--verbose` tells."""

import logging
import re
import sys
from dataclasses import FrozenInstanceError
from pathlib import Path

import pytest
from helpers import ROOT, chain, model, normal, only_finding

import onnxparity
from onnxparity import compare
from onnxparity.causes.registry import HYPOTHESES
from onnxparity.commands.example import write_example
from onnxparity.report.saved import read_report
from onnxparity.sides.opening import open_sides
from onnxparity.sides.workspace import Workspace

pytestmark = pytest.mark.quick

SOURCE = ROOT / "src/onnxparity"
X = {"x": normal(4, 8)}


def test_a_failing_pair_of_files_calls_into_few_files_and_none_about_other_sides():
    write_example(Path("example"))
    called = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name != "<module>":
            called.add(Path(frame.f_code.co_filename))

    arguments = [f"example/{name}" for name in ("before.onnx", "after.onnx", "inputs.npz")]
    compare(*arguments)  # so that all is imported
    sys.setprofile(note)
    try:
        assert "Fix, verified" in str(compare(*arguments))
    finally:
        sys.setprofile(None)
    package = Path(onnxparity.__file__).parent
    ours = {path.relative_to(package).as_posix() for path in called if package in path.parents}
    assert 30 < len(ours) <= 70
    assert not [name for name in ours if re.search("formats|foreign|pytorch|python|pretrained|serving|recording", name)]


def test_a_side_cannot_be_changed():
    with Workspace(60, 1 << 30) as workspace, pytest.raises(FrozenInstanceError):
        open_sides(workspace, chain("y = Tanh(x)"))[0].inputs = {}


def test_the_page_names_only_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert named and not [name for name in named if not ((SOURCE / name).exists() or (ROOT / name).exists())]


def test_each_cause_is_in_the_manual():
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "docs/causes.md").read_text(), re.MULTILINE)
    assert {each.cause for each in HYPOTHESES} == set(listed)


def test_keys_do_not_change(tmp_path):
    """Users' stored reports hold them."""
    scaled = [chain("h = Mul(x, k) y = Tanh(h)", k=factor) for factor in (2.0, 3.0)]
    results = [compare(chain("y = Tanh(x)"), chain("y = Erf(x)"), X), compare(*scaled, X)]
    assert [result.findings[0].key for result in results] == ["1e8aff46b4187707", "a0712ed266833e24"]
    (tmp_path / "report.json").write_text(results[1].to_json())
    assert read_report(tmp_path / "report.json").findings[0].evidence == results[1].findings[0].evidence


def test_the_log_has_the_decisions_the_experiments_and_the_runtimes_errors(caplog):
    reference = model("(float[4,8] x) => (float[4,8] y) { y = Gather<axis=1>(x, i) }", i=list(range(8)))
    candidate = model("(float[4,8] x) => (float[4,8] y) { y = Gather<axis=1>(x, i) }", i=list(range(1, 9)))
    with caplog.at_level(logging.DEBUG, "onnxparity"):
        only_finding(compare(reference, candidate, X), "weights-differ", "crashed")
    for told in ("sample 1: crashed", "weights-differ at y: confirmed", "raised in run"):
        assert told in caplog.text
