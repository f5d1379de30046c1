"""What `compare` and `check` return."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import onnxparity
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.findings import Report, Trigger
from onnxparity.graph.unreached import unreached_constants
from onnxparity.pipeline import Comparison
from onnxparity.report import terminal
from onnxparity.report.saved import json_of
from onnxparity.sides.base import Side
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.tensors.values import Values
from onnxparity.trial import Pair

_MOST_UNREACHED = 3


@dataclass(kw_only=True, repr=False)
class Result(Report):
    """A report that can show itself: `print` gives the text that the command prints."""

    failing_input: Values | None = field(default=None, compare=False)
    """The input on which the findings show."""
    _files: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def to_json(self) -> str:
        return json_of(self, Report)

    def to_html(self) -> str:
        """A whole page, which needs no network."""
        from onnxparity.report import html

        return html.page(self)

    def _repr_html_(self) -> str:
        from onnxparity.report import html

        return html.fragment(self)

    def __str__(self) -> str:
        return terminal.render(self)

    __repr__ = __str__


def result_of(comparison: Comparison, diagnosis: Diagnosis) -> Result:
    samples, trial = comparison.samples, diagnosis.trial
    sides = [samples.as_given.reference, samples.as_given.candidate]
    comparison.coverage.regions_agreeing = diagnosis.replayed.agreeing if diagnosis.replayed else None
    notes = diagnosis.notes + (_unreached(samples.as_given) if diagnosis.agrees else []) + samples.notes
    return Result(
        verdict=diagnosis.verdict,
        summary=diagnosis.summary,
        findings=diagnosis.findings,
        outputs=diagnosis.outputs,
        notes=list(dict.fromkeys(notes)),
        coverage=comparison.coverage,
        reference=sides[0].name,
        candidate=sides[1].name,
        trigger=Trigger(diagnosis.trigger) if diagnosis.trigger and diagnosis.findings else None,
        versions=versions(sides),
        _files=tuple(file for side in sides for file in side.files),
        failing_input=trial.sample if trial and diagnosis.findings else None,
    )


def _unreached(pair: Pair) -> list[str]:
    """Notes on the constants in which two files differ, though they agreed on every input."""
    reference, candidate = pair.reference, pair.candidate
    if not (isinstance(reference, OnnxSide) and isinstance(candidate, OnnxSide)) or reference.graph is candidate.graph:
        return []
    notes = []
    for found in unreached_constants(reference.graph, candidate.graph, pair.outputs)[:_MOST_UNREACHED]:
        what = f'{"attribute" if found.is_attribute else "constant"} "{found.name}"' + (
            f" of {found.node}" if found.node else ""
        )
        place = (
            f" in {found.count:,} of {found.candidate.size:,} elements, first at {list(found.place)}"
            if found.place
            else ""
        )
        values = " against ".join(f"{array[found.place]!s}" for array in (found.reference, found.candidate))
        notes.append(f"The files differ in the {what}{place} ({values}), which no input that was tried brought out.")
    return notes


def versions(sides: Iterable[Side]) -> dict[str, str]:
    runtimes = {side.name: side.version() for side in sides}
    return {"onnxparity": onnxparity.__version__, "onnx": version("onnx")} | {
        name: text for name, text in runtimes.items() if text
    }
