"""Every inner value of a model, by its name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from onnxparity.commands.outputs import guarded
from onnxparity.commands.result import versions
from onnxparity.errors import UsageError
from onnxparity.evidence.replay.inside import passes_through
from onnxparity.findings import DumpReport, ValueSummary
from onnxparity.graph import Graph
from onnxparity.graph import ops as operators
from onnxparity.graph.validity import is_wired
from onnxparity.inputs.samples import Request, pair_up
from onnxparity.limits import DEFAULT_MEMORY, DEFAULT_TIMEOUT, MAX_PASSES
from onnxparity.options import File, Options, path_of
from onnxparity.report import table
from onnxparity.report.saved import json_of
from onnxparity.report.statement import NodeName
from onnxparity.sides.engine import Engine, trace
from onnxparity.sides.opening import open_sides
from onnxparity.sides.workspace import Workspace
from onnxparity.tensors.files import write_arrays
from onnxparity.tensors.values import Array, Values, flatten, is_text, precise, type_name, widened
from onnxparity.wording import listing


@dataclass(kw_only=True, repr=False)
class Dump(DumpReport):
    """`print` gives the table that the command prints."""

    arrays: dict[str, Array] = field(compare=False)

    def to_json(self) -> str:
        return json_of(self, DumpReport)

    def __str__(self) -> str:
        return table.render(self)

    __repr__ = __str__


def dump(
    side: object,
    inputs: object = None,
    *,
    output: File = None,
    names: Sequence[str] = (),
    ops: Sequence[str] = (),
    seed: int = 0,
    preprocess: str | Callable[..., Any] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    memory: int = DEFAULT_MEMORY,
) -> Dump:
    """Get the inputs, and every used value that depends on one. With `names` or `ops`, those that match either.

    Args:
        side: An ONNX model: a text such as "model.onnx@openvino", a path, or a live model.
        inputs: A path, a dict of arrays by name, an iterable of such dicts, or a table. By default they are generated.
        output: A .npz or .safetensors file to write the values to.
        names: Keep the values whose names match these patterns, in which * and ? are wildcards.
        ops: Keep the values that these operators make.
        seed: The seed of generated inputs and of the search.
        preprocess: For inputs that are pictures: "imagenet", "unit" (0..1), "raw" (0..255), or a function.
        dims: The sizes of named axes in generated inputs.
        shapes: The shapes of generated inputs.
        ranges: The lowest and the highest value of generated inputs.
        timeout: Seconds after which one run counts as hung.
        memory: The bytes to take beyond a plain run of the sides.

    Returns:
        A table of the values. Its `arrays` has them by name.

    Raises:
        UsageError: Where the command would exit 2, as for a file that cannot be read.
    """
    options = Options.among(locals())
    path = path_of(output)
    with guarded(options, [side], [inputs]), Workspace(timeout, memory) as workspace:
        (opened,) = open_sides(workspace, side)
        if not (subject := opened.onnx):
            raise UsageError(f"{opened.name} shows no inner values: dump takes an ONNX model")
        if not is_wired(subject.model.skeleton, subject.graph):
            raise UsageError(f"{subject.name} defines a value twice or not at all: `onnxparity check` says where")
        samples = pair_up(subject, subject, Request.of(inputs, options), as_written=True)
        subject, notes, values = samples.pair.reference.onnx or subject, samples.notes, samples.values()
        feeds = next(values)
        if next(values, None) is not None:
            notes.append(FIRST_SAMPLE_DUMPED)
        collector = _Collector(subject.engine, _Filter(_listed(names), _listed(ops)), notes)
        if not collector.filter:
            collector.keep(feeds, "input")  # which makes the file a recording that can be compared by itself
        collector.collect(subject.graph, feeds, "")
        if not collector.ops and not collector.missing:
            raise UsageError(f"no value matches {listing([*_listed(names), *_listed(ops)])}")
        if path:
            write_arrays(path, collector.arrays)
        summaries = [_summary(name, collector.ops[name], array) for name, array in collector.arrays.items()]
        return Dump(
            side=subject.name,
            path=str(path) if path else None,
            values=summaries,
            missing=collector.missing,
            notes=list(dict.fromkeys(notes + workspace.notes())),
            versions=versions([subject]),
            arrays=collector.arrays,
        )


def _listed(words: Sequence[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)


@dataclass(frozen=True)
class _Filter:
    names: list[str]
    ops: list[str]

    def __bool__(self) -> bool:
        return bool(self.names or self.ops)

    def keeps(self, name: str, op: str) -> bool:
        is_named = any(name == pattern or fnmatchcase(name, pattern) for pattern in self.names)
        return not self or op in self.ops or is_named


@dataclass
class _Collector:
    engine: Engine
    filter: _Filter
    notes: list[str]
    arrays: dict[str, Array] = field(default_factory=dict)
    ops: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)

    def collect(self, graph: Graph, feeds: Values, suffix: str) -> None:
        """A value in a loop's body gets the number of its pass as a suffix, as the items of a sequence do."""
        traced = trace(self.engine, graph, feeds, past_failures=True)
        for node, error in traced.failures.items():
            if node not in traced.blocked.values():
                self.notes.append(dumped_fused(node, error))
        wanted = set(graph.inner_values) | set(graph.outputs)
        for node in graph.nodes:
            if node.op in operators.CONTROL_FLOW and traced.values.keys() >= graph.variable.intersection(node.reads):
                for step in passes_through(self.engine, graph, node, traced.values):
                    self.collect(step.body, step.feeds, suffix if step.index is None else f"{suffix}/{step.index}")
                    if step.index == MAX_PASSES - 1:
                        self.notes.append(loop_cut_short(node, MAX_PASSES))
            for name in node.outputs:
                if name not in wanted or not self.filter.keeps(name, node.op):
                    continue
                if name in traced.values:
                    self.keep({name + suffix: traced.values[name]}, node.op)
                elif (culprit := traced.blocked.get(name)) is node:
                    self.missing[name + suffix] = f"{node} {traced.failures[node].how}: {traced.failures[node]}"
                else:
                    self.missing[name + suffix] = f"it depends on {culprit}, which does not run"

    def keep(self, values: Values, op: str) -> None:
        arrays = flatten(values)
        self.arrays |= arrays
        self.ops |= dict.fromkeys(arrays, op)


def _summary(name: str, op: str, array: Array) -> ValueSummary:
    summary = ValueSummary(name, op, type_name(array.dtype), list(array.shape), None, None, 0, 0)
    if not is_text(array.dtype) and array.dtype.kind != "c":
        numbers = precise(array) if array.dtype.kind in "iu" else widened(array)
        finite = numbers[np.isfinite(numbers)]
        summary.nan = int(np.isnan(numbers).sum())
        summary.inf = array.size - finite.size - summary.nan
        if finite.size:
            summary.min, summary.max = float(finite.min()), float(finite.max())
    return summary


# What the report says

FIRST_SAMPLE_DUMPED = "The inputs hold several samples; this is the first."


def dumped_fused(node: NodeName, error: Exception) -> str:
    return f"{node} cannot run on its own ({error}), so its value comes from the optimized model."


def loop_cut_short(node: NodeName, most: int) -> str:
    return f"Inside {node}, only the first {most} passes are dumped."
