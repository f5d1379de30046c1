"""What `compare` and `check` return."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

from onnxparity.causes.problem import Diagnosis
from onnxparity.findings import RULES, Report, Trigger
from onnxparity.graph.unreached import note_on, unreached_constants
from onnxparity.pipeline.comparison import Comparison
from onnxparity.report import terminal
from onnxparity.report.saved import json_of, without_users_data
from onnxparity.report.statement import NodeName
from onnxparity.sides.side import Side
from onnxparity.tensors.values import Values
from onnxparity.version import __version__
from onnxparity.wording import listing

_MOST_UNREACHED = 3


@dataclass(kw_only=True, repr=False)
class Result(Report):
    """A report that can show itself: `print` gives the text that the command prints."""

    failing_input: Values | None = field(default=None, compare=False)
    """The input on which the findings show."""
    _prompts: Sequence[str] = field(default=(), compare=False)

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def to_json(self) -> str:
        """The report without the user's pictures, prompts and generated texts, since people commit it."""
        return json_of(without_users_data(self, self._prompts), Report)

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
    """Put a diagnosis into words."""
    samples, trial = comparison.samples, diagnosis.trial
    one_model, is_interrupted = comparison.plan.command == "check", diagnosis.unfinished == "interrupted"
    sides = samples.as_given.sides
    comparison.coverage.regions_agreeing = diagnosis.replayed.agreeing if diagnosis.replayed else None
    if diagnosis.agrees and (pair := comparison.hearing.reduced):
        comparison.coverage.proved = pair.proof.operations - len(pair.proof.open), pair.proof.operations
    if diagnosis.agrees and 0 < comparison.ledger.audits < comparison.coverage.samples:
        comparison.coverage.audited = comparison.ledger.audits
    notes = diagnosis.notes + (_other_constants(comparison) if diagnosis.agrees else []) + samples.notes
    has_later_graph = any(side.fragments and side.fragments.later for side in sides)
    notes += [FIRST_STEP_ONLY] * (diagnosis.agrees and has_later_graph and comparison.coverage.steps == 1)
    return Result(
        verdict=diagnosis.verdict,
        summary=diagnosis.summary(one_model=one_model),
        findings=[each.finding(one_model=one_model) for each in diagnosis.explanations],
        outputs=diagnosis.outputs,
        notes=list(dict.fromkeys(notes)),
        coverage=comparison.coverage,
        command="check" if one_model else "compare",
        reference=None if one_model else sides[0].name,
        candidate=sides[1].name,
        trigger=Trigger(diagnosis.trigger) if diagnosis.trigger and diagnosis.explanations else None,
        versions=versions(() if is_interrupted else sides),  # whose workers would have to start again
        unfinished=diagnosis.unfinished,
        rules=RULES,
        _prompts=samples.request.prompts.texts if samples.request.prompts else (),
        failing_input=trial.sample if trial and diagnosis.explanations else None,
    )


def _other_constants(comparison: Comparison) -> list[str]:
    """Notes on the constants in which two files differ, though they agreed on every input."""
    pair, reduced = comparison.samples.as_given, comparison.hearing.reduced
    reference, candidate = (side.fragments for side in pair.sides)
    if not (reference and candidate) or reference.graph is candidate.graph or comparison.is_proved:
        return []
    found = unreached_constants(reference.graph, candidate.graph, pair.outputs)
    if not found and reduced and (edits := reduced.proof.edits):
        return [not_rounded([(each.name, each.node) for each in edits])]
    return list(map(note_on, found[:_MOST_UNREACHED]))


def versions(sides: Iterable[Side]) -> dict[str, str]:
    runtimes = {side.name: side.version() for side in sides}
    known = {name: text for name, text in runtimes.items() if text}
    return {"onnxparity": __version__, "onnx": version("onnx")} | known


# What the report says

FIRST_STEP_ONLY = "The graph for the later steps of decoding was not run: `compare` with --prompt tests it."


def not_rounded(edits: Sequence[tuple[str, NodeName]]) -> str:
    told = listing((f'"{name}" of {node}' for name, node in edits), 3)
    return f"The files differ by more than rounding in {told}. On these inputs, the outputs do not show it."
