"""Older releases of what onnxparity stands on. `.ci/oldest` runs the quick tests at the lower bounds too."""

import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from helpers import ROOT, chain, normal, only_finding, python_with, repro, saved

from onnxparity import UsageError, compare
from onnxparity.commands.example import write_example

PYTHON38 = os.environ.get("ONNXPARITY_TEST_PYTHON38")
X = {"x": normal(4, 8)}


def fault_of_the_example(runtime):
    write_example(Path())
    result = compare(f"before.onnx@{runtime}", f"after.onnx@{runtime}", "inputs.npz")
    return only_finding(result, "graph-rewrite").reference_nodes


@pytest.mark.quick
def test_the_example_shows_its_fault():
    assert fault_of_the_example("ort") == ["pad", "pool"]


@pytest.mark.slow
def test_the_example_on_the_last_onnx_runtime_that_makes_the_same_mistake():
    python = python_with(Path("other").absolute(), "onnxruntime==1.31.1", "numpy<2.3")
    assert fault_of_the_example(f"ort:python={python}") == ["pad", "pool"]


def test_each_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {re.match(r"\w+", each)[0].lower() for each in project["dependencies"]}
    source = "\n".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    imported = set(re.findall(r"^(?:from (?=\S+ import )|import )(\w+)", source, re.MULTILINE))
    known, of_extras = packages_distributions(), ("ai_edge_litert", "grpc", "keras", "ncnn", "torch", "transformers")
    for name in imported - sys.stdlib_module_names - {"onnxparity", *of_extras}:
        assert declared & {each.lower().replace("-", "_") for each in known[name]}, name


@pytest.mark.quick
@pytest.mark.skipif(not PYTHON38, reason="ONNXPARITY_TEST_PYTHON38 names no Python 3.8; `.ci/oldest` makes one")
def test_workers_on_python_38():
    assert subprocess.check_output([PYTHON38, "-V"]).startswith(b"Python 3.8.")
    sides = saved(chain("t = Sin(x) y = Neg(t)"), "a.onnx"), saved(chain("t = Cos(x) y = Neg(t)"), "b.onnx")
    for runtime in ("ort", "reference"):
        result = compare(*(f"{side}@{runtime}:python={PYTHON38}" for side in sides), X, repro=runtime)
        assert only_finding(result, "graph-rewrite").candidate_nodes == ["t"] and repro(runtime) == 1

    Path("m.py").write_text("import numpy\nbuild = lambda: lambda x: -numpy.sin(x)\nbroken = lambda: lambda x: x.nope")
    assert compare(sides[0], f"m.py@torch:python={PYTHON38}", X).ok
    with pytest.raises(UsageError, match="no attribute 'nope'"):
        compare(sides[0], f"m.py:broken@torch:python={PYTHON38}", X)
    Path("raises.py").write_text("1 / 0")
    with pytest.raises(UsageError, match=r"(?s)line 1.*ZeroDivisionError"):
        compare(sides[0], f"raises.py@torch:python={PYTHON38}", X)


def test_a_failure_is_skipped_only_if_its_upstream_bug_is_gone(pytester):
    pytester.makepyfile("""
        import pytest, upstream
        from helpers import chain, saved

        @pytest.mark.parametrize("op", ["Sin", "Cos"])
        @upstream.relies_on_a_difference("a.onnx", "b.onnx")
        def test(op):
            saved(chain("y = Sin(x)"), "a.onnx"), saved(chain(f"y = {op}(x)"), "b.onnx")
            assert False
    """)
    pytester.runpytest("-v", "-p", "upstream").stdout.fnmatch_lines(["*Sin* SKIPPED*", "*Cos* FAILED*"])
