"""One of the program's files and its candidate: their comparison on its calls, and the files that stand in for it."""

import filecmp
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import TypeProto, helper

from onnxparity.causes.problem import Diagnosis
from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.errors import UsageError
from onnxparity.files import files_under
from onnxparity.findings import Role
from onnxparity.graph import Constant, Graph, Node
from onnxparity.graph.draws import has_fixed_draws
from onnxparity.graph.edit import renamed, with_graph, with_names
from onnxparity.graph.precision import as_written, has_float16
from onnxparity.once import once
from onnxparity.sides.opening import parse
from onnxparity.sides.side import OnnxSide
from onnxparity.sides.trial import pair_outputs, reduced_kind
from onnxparity.tensors.values import is_float, rounding_step


def onnx_files_of(reference: object, candidate: object) -> tuple[Path, Path, dict[str, Path]]:
    """Give both sides' paths, and the reference's files by their paths within it."""
    if not all(isinstance(side, str | Path) for side in (reference, candidate)):
        raise UsageError("--app takes two .onnx files, or two folders of them")
    if runtimes := [text.runtime for side in (reference, candidate) if (text := parse(str(side))).runtime]:
        raise UsageError(f"with --app, the program chooses the runtime: leave out @{runtimes[0]}")
    ours, theirs = Path(str(reference)), Path(str(candidate))
    if missing := [path for path in (ours, theirs) if not path.exists()]:
        raise UsageError(f"cannot read {missing[0]}: there is no such file or folder")
    if ours.is_dir() != theirs.is_dir():
        raise UsageError("--app takes two .onnx files, or two folders of them, and not one of each")
    if not ours.is_dir():
        return ours, theirs, {ours.name: ours}
    if not (files := {path.relative_to(ours).as_posix(): path for path in files_under(ours) if path.suffix == ".onnx"}):
        raise UsageError(f"{ours} holds no .onnx file")
    return ours, theirs, files


def have_same_bytes(ours: Sequence[Path], theirs: Sequence[Path]) -> bool:
    return len(ours) == len(theirs) and all(
        filecmp.cmp(*each, shallow=False) for each in zip(ours, theirs, strict=True)
    )


@dataclass(eq=False)
class File:
    name: str
    """Its path in the folder."""
    comparison: Comparison
    diagnosis: Diagnosis
    is_changed: bool
    """False if the candidate has the reference's bytes."""

    @property
    def kind(self) -> str | None:
        """How the candidate rounds more than the reference, if it does."""
        return reduced_kind(self.comparison.samples.pair)

    def given(self, role: Role) -> OnnxSide:
        side = self.comparison.samples.as_given.by_role[role].onnx
        assert side
        return side

    def graph(self, role: Role) -> Graph:
        """Give a side's graph as it was compared: in the reference's layout, and with the same random numbers."""
        side = self.comparison.samples.pair.by_role[role].onnx
        assert side
        return self.given(role).graph if side.path else side.graph

    @once
    def as_reference(self) -> Path | None:
        """Give the file for the run that the others are held against; None for the reference's own."""
        graph = self.graph("reference")
        is_own = not has_fixed_draws(graph) and not (self.is_changed and self._is_rounded(graph))
        return None if is_own else self._staged("reference", graph)

    @once
    def as_candidate(self) -> Path:
        return self.with_candidate(self.graph("candidate"))

    def with_candidate(self, graph: Graph) -> Path:
        """Give a file of the candidate's graph, or of a repair of it, that the program can use like the reference."""
        return self._staged("candidate", self._like_the_reference(graph))

    @property
    def is_adapted(self) -> bool:
        return self._like_the_reference(graph := self.graph("candidate")) is not graph

    def nudged(self) -> Path:
        """Give the reference with each float output moved by one rounding step."""
        graph = self.graph("reference")
        dtypes = {name: spec.dtype for name in graph.outputs if (spec := graph.spec(name)).kind == "tensor"}
        floats = {name: dtype for name, dtype in dtypes.items() if name in graph.producer and is_float(dtype)}
        factors = {
            f"{name}~nudge": Constant.of(np.array(1 + rounding_step(each), each)) for name, each in floats.items()
        }
        exact = renamed(graph, {name: f"{name}~exact" for name in floats})
        nudges = [Node.make("Mul", [f"{name}~exact", f"{name}~nudge"], name) for name in floats]
        return self._staged(
            "reference", replace(exact, declared=graph.declared).rebuilt([*exact.nodes, *nudges], factors)
        )

    def _is_rounded(self, graph: Graph) -> bool:
        return self.comparison.coverage.float16 == "as-written" and has_float16(graph)

    def _staged(self, role: Role, graph: Graph) -> Path:
        side = self.given(role)
        if self.is_changed and self._is_rounded(graph):
            written = self.comparison.latest.written  # which knows the types behind operators that ONNX does not
            known = getattr(written, role).side.graph.dtypes if written else {}
            graph = as_written(replace(graph, dtypes={**known, **graph.dtypes}))
        if graph is side.graph and side.path:
            return side.path
        return side.engine.workspace.staged(with_graph(side.model, graph))

    def _like_the_reference(self, graph: Graph) -> Graph:
        """Give a graph the names and the types of the reference's inputs and outputs. Their order stays its own."""
        samples, reference = self.comparison.samples, self.given("reference").graph
        outputs = pair_outputs(*samples.as_given.sides, samples.request.names, (), [])
        if names := {own: name for name, own in (*samples.pair.inputs.items(), *outputs.items()) if own != name}:
            taken = {*graph.producer, *graph.used_constants, *graph.inputs}.difference(names)
            graph = with_names(graph, names | {name: f"{name}~own" for name in names.values() if name in taken})
        if unused := [name for name in reference.inputs if name not in graph.inputs]:
            graph = replace(graph, inputs=(*graph.inputs, *unused), declared={**reference.declared, **graph.declared})
        others = [
            name for name in (*reference.inputs, *outputs) if graph.spec(name).dtype != reference.spec(name).dtype
        ]
        return _with_types_of(reference, graph, others) if others else graph


def _with_types_of(reference: Graph, graph: Graph, names: Collection[str]) -> Graph:
    """Cast these inputs and outputs from and to the types that the reference has."""
    inner = renamed(graph, {name: f"{name}~cast" for name in names})
    casts, declared = [], dict(graph.declared)
    dtypes = {**inner.dtypes, **{f"{name}~cast": dtype for name in names if (dtype := graph.spec(name).dtype)}}
    for name in names:
        own, wanted = (each.declared[name].tensor_type.elem_type for each in (graph, reference))
        source, target, to = (name, f"{name}~cast", own) if name in graph.inputs else (f"{name}~cast", name, wanted)
        casts.append(Node.make("Cast", [source], target, to=to))
        declared[name] = TypeProto.FromString(graph.declared[name].SerializeToString())
        declared[name].tensor_type.elem_type, dtypes[name] = wanted, helper.tensor_dtype_to_np_dtype(wanted)
    return replace(inner, declared=declared, dtypes=dtypes).rebuilt([*casts, *inner.nodes])
