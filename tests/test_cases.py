"""The command on the corpus of real faults."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import upstream
from helpers import CASES

from onnxparity import UsageError
from onnxparity.cli.commands import app
from onnxparity.findings import EXIT_CODES


def names(finding, wanted):
    named = [finding["reference_nodes"], finding["candidate_nodes"]]
    return any(set(nodes) & set(wanted) for nodes in named) and max(map(len, named)) <= len(wanted) + 3


def devices_of(case):
    """The fixtures that a case's sides need."""
    return [name for name in ("webgpu", "arm") if re.search(f"={name}", " ".join(case["args"]))]


def marked(path):
    """A file that differs from itself on another runtime shows a bug of one of them."""
    case, name = json.loads(path.read_text()), path.parent.name
    files = [side.partition("@")[0] for side in case["args"][1:3]]
    is_a_runtimes = files == ["model.onnx"] * 2 and "causes" in case["expect"] and "web" not in name  # which is pinned
    marks = [upstream.relies_on(name)] if is_a_runtimes else []
    needs_node = any(side.endswith("@web") for side in case["args"])
    # Each of these starts PyTorch afresh, which takes seconds. The families' own tests are not slow.
    needs_torch = any(
        ".py:" in side or "@onnx2" in side or (path.parent / side / "config.json").exists()
        for side in case["args"][1:3]
    )
    is_slow = needs_node or needs_torch or "--app" in case["args"] or bool(devices_of(case))
    marks += [pytest.mark.device] if devices_of(case) else []
    return pytest.param(path, id=name, marks=[*marks, pytest.mark.slow] if is_slow else marks)


@pytest.mark.parametrize("path", [marked(path) for path in sorted(CASES.rglob("case.json"))])
def test_case(path, request, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for `python` in --app
    case = json.loads(path.read_text())
    if any(side.endswith("@web") for side in case["args"]):
        request.getfixturevalue("web")
    for device in devices_of(case):
        request.getfixturevalue(device)
    if flag := case.get("unless_cpu_has"):
        cpu = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
        if "avx2" not in cpu or flag in cpu:
            pytest.skip(f"shows only on an x86 CPU without {flag}")
    shutil.copytree(path.parent, ".", dirs_exist_ok=True)
    expect = case["expect"]
    try:
        code = app([*case["args"], "--json", "report.json"], standalone_mode=False) or 0
    except UsageError as refusal:
        assert re.search(expect.get("or_refuses", "^$"), str(refusal), re.IGNORECASE), refusal
        return
    report = json.loads(Path("report.json").read_bytes())
    findings = [group["finding"] for group in report["groups"]] if "groups" in report else report["findings"]

    assert report["verdict"] in expect["verdicts"], report
    assert code == EXIT_CODES[report["verdict"]]
    assert bool(findings) == (code == 1)
    if "causes" in expect:
        assert findings[0]["cause"] in expect["causes"], findings
    if "nodes" in expect:
        assert names(findings[0], expect["nodes"]) and len(findings) <= 2, findings
    if "file" in expect:
        assert findings[0]["file"] == expect["file"]
    if "each_of" in expect:
        assert len(findings) == len(expect["each_of"])
        assert all(map(names, findings, expect["each_of"])), findings
    assert len(findings) <= expect.get("findings", len(findings))
    for name, (low, high) in expect.get("metrics", {}).items():
        assert low <= report["quality"]["metrics"][name] <= high
    if "mentions" in expect:
        told = " ".join(
            [findings[0]["summary"], *findings[0]["details"], (findings[0]["fix"] or {}).get("summary", "")]
        )
        assert any(re.search(pattern, told, re.IGNORECASE) for pattern in expect["mentions"]), findings
    if "module" in expect:
        assert f"{findings[0]['module']}.".startswith(f"{expect['module']}."), findings
    if "passes" in expect:
        assert set(findings[0]["passes"]) & set(expect["passes"]) and len(findings[0]["passes"]) <= 3
