"""What keeps a fault from coming back: assert_parity, saved reports and --accept. And progress, which CI never sees."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import case, chain, normal, run, saved

from onnxparity import assert_parity, check, compare

INPUTS = {"x": normal(4, 8)}


def scaled(factor=2.0, ceiling=1e9, last="Tanh"):
    return chain(f"a = Min(x, top) b = Mul(a, k) c = Sin(b) y = {last}(c)", k=factor, top=ceiling)


def test_assert_parity_fails_with_the_diagnosis():
    assert assert_parity(scaled(), scaled()).verdict == "identical"
    with pytest.raises(AssertionError, match=r"(?s)^DIFFERENT.*weights-differ +Mul b"):
        assert_parity(scaled(), scaled(3.0), INPUTS, search="none")


def test_a_saved_report_shows_the_same_again():
    first = run(*case("fp16_epsilon_clamped")["args"], "--json", "report.json", "--html", "first.html")
    again = run("show", "report.json", "--html", "again.html")
    assert (again.code, again.out) == (1, first.out)
    # The JSON leaves out the command, which may hold the user's prompts.
    page, commands = re.subn(r"(?s)<p>To repeat this run:.*?</div>\s*", "", Path("first.html").read_text())
    assert commands == 1 and page == Path("again.html").read_text()
    table = run("dump", "before.onnx", "--json", "dump.json")
    assert run("show", "dump.json").out == table.out
    Path("wide.json").write_text(Path("report.json").read_text(), "utf-16")  # as PowerShell redirects it
    assert run("show", "wide.json").out == first.out


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not a report"), ('{"x": [1]}', "not a report"), ('{"schema": 2}', "later release"), (None, "cannot read")],
)
def test_what_is_no_report(text, message):
    if text:
        Path("report.json").write_text(text)
    outcome = run("show", "report.json")
    assert outcome.code == 2 and message in outcome.err


def test_known_findings_pass_and_new_ones_fail():
    Path("known.json").write_text(compare(scaled(), scaled(3.0), INPUTS).to_json())

    def against(candidate):
        return compare(scaled(), candidate, INPUTS, accept="known.json")

    same = against(scaled(3.0))
    assert same.ok and same.verdict == "different" and same.findings[0].accepted and same.coverage.variations
    assert [finding.accepted for finding in against(scaled(3.0, last="Erf")).findings] == [True, False]
    assert not against(scaled(4.0)).ok
    hidden = against(scaled(3.0, ceiling=5.0))
    assert not hidden.ok and hidden.trigger
    assert "did not show" in against(scaled()).notes[0]


def test_accept_on_the_command_line():
    arguments = case("onnxoptimizer_squeeze_negative_axes")["args"]
    assert run(*arguments, "--json", "known.json").code == 1
    outcome = run(*arguments, "--accept", "known.json", "--json", "now.json")
    assert outcome.code == 0 and "(accepted)" in outcome.out and run("show", "now.json").code == 0
    assert json.loads(Path("now.json").read_text())["verdict"] == "invalid"


def test_a_known_invalidity_hides_no_later_difference():
    invalid = scaled(ceiling=5.0)
    invalid.graph.name = ""
    Path("known.json").write_text(compare(scaled(), invalid, INPUTS).to_json())
    assert compare(scaled(), invalid, INPUTS, accept="known.json", search="none").ok
    assert compare(scaled(), invalid, INPUTS, accept="known.json").findings[0].cause == "weights-differ"


def test_a_finding_with_no_place_is_known_only_while_it_stays_as_small():
    for name, offset in (("known", 0.01), ("worse", 1)):
        np.savez(name, **INPUTS, y=offset - INPUTS["x"])
    long = saved(chain("a = Neg(x) b = Neg(a) c = Neg(b) d = Neg(c) y = Neg(d)"), "long.onnx")
    Path("known.json").write_text(compare(long, "known.npz").to_json())
    assert compare(long, "known.npz", accept="known.json").ok and not compare(long, "worse.npz", accept="known.json").ok


def test_check_goes_on_past_a_known_finding():
    frozen_and_mixing = chain("a = Reshape(x, sizes) y = Softmax<axis=0>(a)", "batch,length", sizes=[0, 8])
    first = check(frozen_and_mixing, INPUTS)
    Path("known.json").write_text(first.to_json())
    second = check(frozen_and_mixing, INPUTS, accept="known.json")
    assert (first.verdict, second.findings[0].cause, second.ok) == ("crashed", "batch-dependence", False)


def test_progress_shows_at_a_terminal_and_nowhere_else():
    Path("slow.py").write_text(
        "import time, numpy\n"
        "def load_data():\n"
        "    for _ in range(2):\n"
        "        yield {'x': numpy.ones((4, 8), 'f')}\n"
        "        time.sleep(0.7)\n"
    )
    arguments = ["compare", saved(scaled(), "a.onnx"), "a.onnx", "--inputs", "slow.py"]
    assert run(*arguments).err == ""
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-m", "onnxparity", *arguments], stderr=theirs, stdout=subprocess.PIPE, check=True)
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert b" s  " in shown and shown.endswith(b"\r\x1b[K")
