"""Each of the user's scripts imports its own neighbours."""

import importlib
import sys
from pathlib import Path

import pytest
from helpers import chain, run, saved

from onnxparity import compare

SIDES = chain("y = Relu(x)"), chain("y = Abs(x)")
LOADER = "import numpy\n{}\ndef load_data():\n    {}\n    yield {{'x': numpy.full((4, 8), utils.VALUE, 'f')}}"
ON_THE_PATH = "import pathlib, sys\nsys.path.append(str(pathlib.Path(__file__).parent / 'lib'))\nimport utils"


def project(folder, value, loader=None, helper="utils.py"):
    Path(folder, helper).parent.mkdir(parents=True)
    Path(folder, helper).write_text(f"VALUE = {value}")
    Path(folder, "data.py").write_text(loader or LOADER.format("import utils", ""))
    return f"{folder}/data.py"


@pytest.mark.parametrize(
    ("loader", "helper"),
    [
        (None, "utils.py"),
        (None, "utils/__init__.py"),
        (LOADER.format("", "import utils"), "utils.py"),
        (LOADER.format("from parts import utils", ""), "parts/utils.py"),
        (LOADER.format(ON_THE_PATH, ""), "lib/utils.py"),
    ],
)
def test_two_calls_in_one_process(loader, helper):
    path = list(sys.path)
    assert compare(*SIDES, project("first", 1, loader, helper), search="none").ok
    assert compare(*SIDES, project("second", -1, loader, helper), search="none").verdict == "different"
    assert sys.path == path and "utils" not in sys.modules


def test_two_scripts_in_one_run_and_their_caller(monkeypatch):
    for folder, value in (("caller", 5), ("measure", 7)):
        project(folder, value)
    monkeypatch.syspath_prepend("caller")
    callers = importlib.import_module("utils")
    Path("measure/own.py").write_text("def own(*values):\n    import utils\n    return utils.VALUE")
    result = compare(*SIDES, project("data", -1), metric="measure/own.py:own", search="none")
    assert sys.modules.pop("utils") is callers
    assert result.verdict == "different" and result.quality.metrics["own"] == 7


def test_two_pairs_of_a_sweep():
    sides = ",".join(saved(side, f"{number}.onnx") for number, side in enumerate(SIDES))
    lines = [f"{sides},{project('first', 1)}", f"{sides},{project('second', -1)}"]
    Path("pairs.csv").write_text("\n".join(["reference,candidate,inputs", *lines]))
    assert "1 different" in run("sweep", "--pairs", "pairs.csv", "--search", "none").text
