"""What the architecture page claims of the code, and what `--verbose` tells."""

import ast
import logging
from typing import get_args

import pytest
from helpers import ROOT, chain, model, normal, only_finding

from onnxparity import compare
from onnxparity.causes.registry import CAUSES
from onnxparity.findings import Cause
from onnxparity.report.saved import read_report

pytestmark = pytest.mark.quick

SOURCE = ROOT / "src/onnxparity"
X = {"x": normal(4, 8)}


def nodes_in(paths, kind):
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kind)]


def test_each_line_of_the_registry_is_one_file_and_each_cause_has_a_line():
    homes = [{test.__module__ for test in (each.in_trial, each.in_region, each.in_the_end) if test} for each in CAUSES]
    assert all(len(home) == 1 for home in homes) and len(set().union(*homes)) == len(CAUSES)
    assert {each.cause for each in CAUSES} == set(get_args(Cause))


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
