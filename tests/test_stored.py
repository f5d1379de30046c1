"""What a release has stored opens whole in every later one. `stored/N` holds files of format N, and never changes."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, case, run

from onnxparity.cli.commands import app
from onnxparity.findings import RULES
from onnxparity.report.saved import json_of, read_report
from onnxparity.report.statement import SENTENCES

FORMATS = sorted((ROOT / "tests/stored").iterdir())
REPORTS = [path for folder in FORMATS for path in sorted(folder.glob("*.json"))]


def holds(now, then):
    """A later release may add keys."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_report_loses_nothing_and_shows(path):
    report = read_report(path)
    assert holds(json.loads(json_of(report, type(report))), json.loads(path.read_text()))
    shown = run("show", path)
    assert shown.code in (0, 1) and shown.out


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_sweep_goes_on_and_a_finding_is_still_known(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    sides, half_done = ("before.onnx", "after.onnx"), Path("rows.jsonl").read_text()
    text = run("sweep", *sides, "--inputs", "data.py", "--jsonl", "rows.jsonl").text
    old, new = (list(map(json.loads, rows.splitlines())) for rows in (half_done, Path("rows.jsonl").read_text()))
    assert "4 different" in text and f"{len(old)} samples of an earlier run could not be taken over" in text
    assert [row["name"] for row in new[: len(old)]] == [row["name"] for row in old] and len(new) == 4
    assert all(row["rules"] == RULES for row in new)
    assert run("compare", *sides, "--accept", "compare.json").code == 0


def accepts(arguments, report):
    return not app([*arguments, "--accept", str(report)], standalone_mode=False)


def reword(monkeypatch):
    for kind in SENTENCES:
        monkeypatch.setitem(SENTENCES, kind, lambda **facts: "In other words.")


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/stored/*/cases/*.json")), ids=lambda path: path.stem)
def test_the_findings_of_a_case_are_known_in_any_wording(path, monkeypatch):
    arguments = case(path.stem)["args"]
    app([*arguments, "--json", "today.json"], standalone_mode=False)
    reword(monkeypatch)
    assert accepts(arguments, path) and accepts(arguments, "today.json")


@pytest.mark.quick
def test_a_stored_report_accepts_no_other_fault():
    arguments = case("onnxscript_epsilon_dropped")["args"]
    assert not accepts(arguments, ROOT / "tests/stored/1/cases/onnxscript_fold_softmax_opset11.json")
    arguments = case("onnxoptimizer_squeeze_negative_axes")["args"]
    assert not accepts(arguments, ROOT / "tests/stored/1/cases/onnxscript_same_pad_dilation.json")


@pytest.mark.parametrize("name", ["traced_loop_count", "train_mode_dropout"])
@pytest.mark.slow
def test_a_fault_has_one_key_on_every_input(name):
    arguments = case(name)["args"]
    app([*arguments, "--json", "today.json"], standalone_mode=False)
    assert accepts(arguments, "today.json")


def test_a_range_that_clips_is_still_known_under_its_new_cause():
    shutil.copytree(ROOT / "tests/stored/1/clipping", ".", dirs_exist_ok=True)
    arguments = ["compare", "before.onnx", "after.onnx", "--inputs", "inputs.npz"]
    assert "calibration" in run(*arguments).text and accepts(arguments, "report.json")
