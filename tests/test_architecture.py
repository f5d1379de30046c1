"""What the architecture page claims of the code, and what `--verbose` tells."""

import logging
import re

import pytest
from helpers import ROOT, chain, model, normal, only_finding

from onnxparity import compare
from onnxparity.causes.registry import HYPOTHESES
from onnxparity.report.saved import read_report

pytestmark = pytest.mark.quick

SOURCE = ROOT / "src/onnxparity"
X = {"x": normal(4, 8)}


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
    for told in ("sample 1: crashed", "training-mode at y: no", "weights-differ at y: confirmed", "raised in run"):
        assert told in caplog.text
