"""The files of a reproduction."""

import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import jinja2
import numpy as np
import onnx

from onnxparity import system
from onnxparity.findings import Finding, Role
from onnxparity.limits import BUILD_TIMEOUT
from onnxparity.repro.symptom import Sighting
from onnxparity.sides.parts import Call
from onnxparity.tensors.files import member_name, write_arrays
from onnxparity.tensors.values import DType, Values, is_text, precise
from onnxparity.version import __version__
from onnxparity.wording import printable

_VALUES_SHOWN = 6
Wiring = Mapping[str, tuple[str, DType]]


@dataclass
class Reproduction:
    calls: dict[Role, Call]
    inputs: Values
    sighting: Sighting
    timeout: float
    models: dict[Role, onnx.ModelProto] = field(default_factory=dict)
    stored: Values = field(default_factory=dict)
    """Arrays that the calls read, other than the inputs."""
    remarks: list[str] = field(default_factory=list)

    def write(self, folder: Path, finding: Finding) -> None:
        folder.mkdir()
        for role, model in self.models.items():
            (folder / f"{role}.onnx").write_bytes(model.SerializeToString())
        write_arrays(folder / "inputs.npz", self.inputs)
        tolerance = self.sighting.tolerance
        if stored := self.stored | ({} if tolerance is None else {"tolerance": tolerance}):
            write_arrays(folder / "expected.npz", stored)
        context = vars(self) | {
            "symptom": self.sighting.symptom,
            "stores": bool(stored),
            "finding": finding,
            "apart": self.sighting.symptom.kind == "fails" or any(call.python for call in self.calls.values()),
            "is_remote": any(call.host for call in self.calls.values()),
            "values": _worst_values(self.sighting),
            "versions": [
                *(f"{role}: {call.version}" for role, call in self.calls.items()),
                f"onnx {onnx.__version__}, numpy {np.__version__}, onnxparity {__version__}",
                f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
            ],
        }
        for name in ("repro.py", "report.md"):
            (folder / name).write_text(_templates().get_template(f"{name}.jinja").render(context), encoding="utf-8")

    def shows_the_fault(self, folder: Path) -> bool:
        """Run the script that was written."""
        command = [sys.executable, "-B", str(folder / "repro.py")]
        environment = os.environ | dict(each for call in self.calls.values() for each in call.environment.items())
        # Into a file, since a pipe stays open for as long as anything that the user's code forked.
        with tempfile.TemporaryFile() as printed:
            nothing = subprocess.DEVNULL
            script = system.Child(command, stdin=nothing, stdout=printed, stderr=nothing, env=environment)
            script.deadline = time.monotonic() + BUILD_TIMEOUT
            try:
                code = script.wait()
            except TimeoutError:
                return False
            finally:
                script.stop()
            printed.seek(0)
            return code == 1 and b"The fault is there." in printed.read()


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    # Names from a model reach the script only as literals, and the report only in indented blocks, where all is text.
    templates.filters |= {"literal": repr, "block": _block, "graph": lambda model: _outline(model.graph)}
    return templates


def _block(lines: list[str]) -> str:
    return "\n".join(f"    {printable(line)}" for line in lines)


def _outline(graph: onnx.GraphProto) -> list[str]:
    return onnx.printer.to_text(_without_data(graph)).splitlines()


def _without_data(graph: onnx.GraphProto) -> onnx.GraphProto:
    outline = onnx.GraphProto(name=graph.name, node=graph.node, input=graph.input, output=graph.output)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= 8:
            outline.initializer.append(tensor)
        else:
            outline.value_info.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for attribute in (attribute for node in outline.node for attribute in node.attribute):
        for items in (attribute.floats, attribute.ints, attribute.strings):
            del items[16:]
    return outline


def _worst_values(sighting: Sighting) -> list[str]:
    if not sighting.results:
        return []
    expected, actual = sighting.results.values()
    if expected.shape != actual.shape:
        return [f"expected shape {list(expected.shape)}", f"actual shape   {list(actual.shape)}"]
    with np.errstate(invalid="ignore"):
        error = expected != actual if is_text(expected.dtype) else np.abs(precise(actual) - precise(expected))
    same = (expected == actual) | ((expected != expected) & (actual != actual))
    error = np.where(same, 0, np.nan_to_num(error, nan=np.inf)).reshape(-1)
    rows = [f"{'index':<20}{'expected':<18}actual"]
    for flat in np.argsort(-error, kind="stable")[: min(_VALUES_SHOWN, np.count_nonzero(error))]:
        index = np.unravel_index(flat, expected.shape)
        rows.append(f"{[*map(int, index)]!s:<19} {expected[index]!s:<17} {actual[index]!s}")
    return rows


def feeds_text(wiring: Wiring, inputs: Values) -> str:
    def item(key: str, dtype: DType) -> str:
        wanted = "object" if is_text(dtype) else None if dtype == inputs[key].dtype else repr(dtype.name)
        return f"inputs[{member_name(key)!r}]" + (f".astype({wanted})" if wanted else "")

    return "{" + ", ".join(f"{name!r}: {item(*source)}" for name, source in wiring.items()) + "}"
