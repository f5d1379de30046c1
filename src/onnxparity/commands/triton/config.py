"""A Triton `config.pbtxt` against the graph that it is to serve, by the rules of Triton's ONNX Runtime backend."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import text_format

from onnxparity.causes.explanation import Explanation
from onnxparity.commands.triton import rules as rules
from onnxparity.commands.triton.schema import TYPES, config_class, names_in
from onnxparity.errors import UsageError
from onnxparity.findings import Statement
from onnxparity.graph.model import spec_of
from onnxparity.report.statement import statement
from onnxparity.sides.serving.protocol import DATATYPES
from onnxparity.sides.side import Side, outputs_as_loaded
from onnxparity.tensors.files import check_readable
from onnxparity.tensors.values import Spec
from onnxparity.wording import listing, one_line, quoted

_Misfit = tuple[Statement, str | None]
_DEFAULT_MAX_BATCH_SIZE = 4
"""What Triton fills in, unless it is started with another."""
_TYPE_NAMES = {dtype: name.replace("BYTES", "STRING") for name, dtype in DATATYPES.items()}
_UNKNOWN = re.compile(r'type "(\w+)" has no (field|value) named "?([^\s"]+?)"?\.?(?:\s|$)')
_REPEATED = re.compile(r'should not have multiple "(\w+)"|Field "(\w+)" is specified along with field "(\w+)"')


@dataclass(frozen=True)
class TritonConfig:
    path: Path
    config: Any
    """None if it breaks the schema."""
    unreadable: tuple[_Misfit, ...]
    """Why Triton would not read it, though it is protobuf text."""

    @classmethod
    def read(cls, path: Path) -> "TritonConfig":
        if not (path.is_file() and path.stat().st_size == 0):  # Triton fills in an empty one
            check_readable(path)
        data = path.read_bytes()
        mark = ((config_breaks_rule(str(path), "mark", ""), None),) if data.startswith(codecs.BOM_UTF8) else ()
        try:
            return cls(path, text_format.Parse(data.decode("utf-8-sig"), config_class()()), mark)
        except (text_format.ParseError, UnicodeDecodeError) as error:
            if misfit := _against_the_schema(str(path), str(error)):
                return cls(path, None, (*mark, misfit))
            raise UsageError(f"cannot read {path} as a Triton configuration: {one_line(error)}") from error

    def batches(self, side: Side) -> bool:
        """Whether the first axis holds the rows of different callers, which the model cannot tell apart."""
        if self.config is None:
            return False
        config = _Fit(self.path, self.config, side).completed()
        # Beside another input, a ragged one may come with the lengths that keep its callers apart.
        is_ragged = any(entry.allow_ragged_batch for entry in config.input) and len(config.input) > 1
        return config.max_batch_size > 0 and not (is_ragged or config.batch_input)

    def explanations(self, side: Side) -> list[Explanation]:
        """Explain each way in which the configuration does not fit the model."""
        misfits = () if self.config is None else _Fit(self.path, self.config, side).misfits()
        found = [Explanation("invalid-model", shown, advice) for shown, advice in (*self.unreadable, *misfits)]
        return list({each.key: each for each in found}.values())


def _against_the_schema(path: str, error: str) -> _Misfit | None:
    """Protobuf tells its errors apart only in words."""
    if unknown := _UNKNOWN.search(error):
        owner, kind, name = unknown.groups()
        known = names_in(owner)
        close = get_close_matches(name, known, 1)
        return config_unknown_word(path, kind, name), write_instead(name, close or known)
    if repeated := _REPEATED.search(error):
        return config_repeats(path, filter(None, repeated.groups())), KEEP_ONE
    return None


class _Fit:
    def __init__(self, path: Path, config: Any, side: Side) -> None:
        self._path, self._side = path, side
        self._config = config_class()()
        self._config.CopyFrom(config)
        self._is_ort = side.onnx is not None and rules.backend_of(config) == "onnxruntime"
        self._outputs = outputs_as_loaded(side.onnx) if side.onnx else side.outputs
        self._initializers = _feedable_initializers(side.onnx.model.skeleton) if side.onnx else {}
        self._required = {name: spec for name, spec in side.inputs.items() if name not in self._initializers}
        self._inputs = self._required | self._initializers

    def misfits(self) -> Iterator[_Misfit]:
        """Go by stages, as Triton does. A later one would only echo the faults of an earlier one."""
        for stage in (self._as_written, self._complete, self._once_complete, self._against_the_model):
            if found := list(stage()):
                yield from found
                return

    def completed(self) -> Any:
        """The configuration, with as much as Triton can fill in."""
        list(self._complete())
        return self._config

    def _breach(self, rule: str, subject: str = "") -> _Misfit:
        return config_breaks_rule(str(self._path), rule, subject), None

    def _as_written(self) -> Iterator[_Misfit]:
        config, graphs = self._config, self._side.onnx
        yield from (self._breach(*each) for each in rules.breaches_as_written(config))
        if graphs and (backend := rules.backend_of(config)) in ("tensorrt", "pytorch", "tensorflow", "ensemble"):
            yield config_other_backend(str(self._path), backend), USE_ORT_BACKEND
        folder = self._path.absolute().parent
        is_in_repository = (
            graphs and graphs.file and graphs.file.parent.name.isdigit() and graphs.file.parent.parent == folder
        )
        if is_in_repository and config.name not in ("", folder.name):
            yield self._breach("name", config.name)

    def _complete(self) -> Iterator[_Misfit]:
        """Fill in what Triton would. It leaves a configuration alone that lists both an input and an output."""
        config, tensors = self._config, self._required | self._outputs
        # The backend reads the type of every input and output, listed or not.
        if self._is_ort and (others := [name for name, spec in tensors.items() if spec.kind != "tensor"]):
            yield from (self._uncarried(name, tensors[name]) for name in others)
            return
        has_inputs = config.input or config.batch_input
        if has_inputs and config.output:
            return
        fixed = [name for name, spec in tensors.items() if not _can_batch(spec)]
        if fixed and config.max_batch_size:
            yield self._cannot_batch(fixed[0], tensors[fixed[0]])
        elif self._is_ort:
            config.max_batch_size = config.max_batch_size or (0 if fixed else _DEFAULT_MAX_BATCH_SIZE)
            for name, spec in ({} if has_inputs else self._required).items():
                yield from self._add(config.input, name, spec)
            for name, spec in ({} if config.output else self._outputs).items():
                yield from self._add(config.output, name, spec)

    def _add(self, entries: Any, name: str, spec: Spec) -> Iterator[_Misfit]:
        if spec.dtype not in _TYPE_NAMES:
            yield self._uncarried(name, spec)
            return
        dims = self._dims(spec)
        entry = entries.add(name=name, data_type=TYPES.index(_TYPE_NAMES[spec.dtype]), dims=dims or [1])
        if not dims and self._config.max_batch_size:
            entry.reshape.SetInParent()

    def _once_complete(self) -> Iterator[_Misfit]:
        yield from (self._breach(*each) for each in rules.breaches_once_complete(self._config))

    def _against_the_model(self) -> Iterator[_Misfit]:
        config = self._config
        for entry in config.input:
            yield from self._input(entry)
        scattered = {name for entry in config.batch_output for name in entry.target_name}
        for entry in config.output:
            yield from self._listed("output", entry, keeps_shape=entry.name not in scattered)
        yield from self._made_by_triton()
        yield from self._each_input_once()

    def _input(self, entry: Any) -> Iterator[_Misfit]:
        if self._is_ort and entry.optional and (self._config.max_batch_size or entry.allow_ragged_batch):
            yield self._breach("optional", entry.name)
            return
        yield from self._listed("input", entry, keeps_shape=not entry.allow_ragged_batch)
        spec = self._inputs.get(entry.name)
        if self._is_ort and entry.allow_ragged_batch and spec and _sizes(spec) != [-1]:
            yield self._breach("ragged", entry.name)

    def _listed(self, kind: str, entry: Any, *, keeps_shape: bool) -> list[_Misfit]:
        fit = partial(self._tensor, kind, entry.name, entry.data_type, exactly=self._is_ort and kind == "output")
        found = list(fit(rules.shape_of(entry) if keeps_shape else None, entry.HasField("reshape")))
        # A server shows the dims, and not the shape that its model gets.
        return list(fit(list(entry.dims))) if found and self._side.batcher else found

    def _made_by_triton(self) -> Iterator[_Misfit]:
        """A server hides the tensors that its batcher makes, so only a graph can be held to them."""
        if not self._side.onnx:
            return
        config, sequence = self._config, self._config.sequence_batching
        for entry in sequence.control_input:
            for control in entry.control:
                yield from self._tensor("input", entry.name, TYPES.index(rules.control_type(control)))
                if (spec := self._inputs.get(entry.name)) and self._dims(spec) != [1]:
                    yield self._breach("control_shape", entry.name)
        # Triton loads the model without looking at the following, and then fails every request.
        for state in sequence.state:
            yield from self._tensor("input", state.input_name, state.data_type, list(state.dims))
            yield from self._tensor("output", state.output_name, state.data_type, list(state.dims))
        for entry in config.batch_input:
            rank = 2 if entry.kind == names_in("BatchInputKind").index("BATCH_ITEM_SHAPE") else 1
            for name in entry.target_name:
                yield from self._tensor("input", name, entry.data_type)
                if (spec := self._inputs.get(name)) and spec.shape is not None and len(spec.shape) != rank:
                    yield self._breach("batch_input_rank", name)

    def _each_input_once(self) -> Iterator[_Misfit]:
        config, sequence = self._config, self._config.sequence_batching
        made = [entry.name for entry in sequence.control_input for _ in entry.control]
        made += [state.input_name for state in sequence.state]
        targets = [name for entry in config.batch_input for name in entry.target_name]
        fed = Counter([*(entry.name for entry in config.input), *made, *targets])
        if (config.input or targets) and (missing := [name for name in self._required if name not in fed]):
            yield config_lacks_inputs(str(self._path), missing), LIST_EVERY_INPUT
        # The backend only counts, so two of the mistakes below can cancel out.
        counted = sum(not entry.optional for entry in config.input) + len(made) + len(config.batch_input)
        if not self._is_ort or counted == len(self._required):
            return
        yield from (self._breach("fed_twice", name) for name, times in fed.items() if times > 1)
        yield from (self._breach("one_target") for entry in config.batch_input if len(entry.target_name) != 1)
        optional = {entry.name for entry in config.input if entry.optional}
        for name in fed:
            if name in self._inputs and (name in optional) != (name in self._initializers):
                yield self._breach("initializer", name)

    def _tensor(
        self,
        kind: str,
        name: str,
        data_type: int,
        shape: list[int] | None = None,
        has_reshape: bool = False,
        *,
        exactly: bool = False,
    ) -> Iterator[_Misfit]:
        """Hold an entry's name, type and shape to the model's. Unless `exactly`, it may fix a size that is free."""
        path, declared = str(self._path), self._inputs if kind == "input" else self._outputs
        if (spec := declared.get(name)) is None:
            yield config_unknown_name(path, kind, name), name_one_of(declared)
            return
        if spec.dtype is not None and (wanted := _TYPE_NAMES.get(spec.dtype)) != rules.type_of(data_type):
            shown = config_other_type(path, name, str(spec))
            yield (shown, write_type(wanted)) if wanted else self._uncarried(name, spec)
        if shape is None or spec.shape is None:
            if self._is_ort and not set(shape or ()) <= {1}:
                yield self._breach("no_rank", name)
            return
        limit, own = self._config.max_batch_size, self._dims(spec)
        # The backend loads a scalar beside any max_batch_size. But one value cannot be several callers' input, nor
        # several rows' output.
        is_shared = limit > 1 and (kind == "output" or self._config.WhichOneof("choice"))
        if not spec.shape and not is_shared:
            fits, own, has_reshape = set(shape) <= {1}, [1], False
        elif limit and not _can_batch(spec):
            yield self._cannot_batch(name, spec)
            return
        else:
            pairs = zip(own, shape, strict=False)
            fits = len(own) == len(shape) and all(size == dim or (size == -1 and not exactly) for size, dim in pairs)
        if not fits:
            shown = config_other_dims(path, name, shape, limit > 0, str(spec))
            yield shown, write_reshape(own) if has_reshape and own else write_dims(own)

    def _dims(self, spec: Spec) -> list[int]:
        return _sizes(spec)[self._config.max_batch_size > 0 :]

    def _cannot_batch(self, name: str, spec: Spec) -> _Misfit:
        return config_cannot_batch(str(self._path), name, str(spec)), BATCH_OR_NOT

    def _uncarried(self, name: str, spec: Spec) -> _Misfit:
        return config_cannot_carry(name, str(spec)), EXPORT_PLAIN_TENSORS


def _sizes(spec: Spec) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in spec.shape or ()]


def _can_batch(spec: Spec) -> bool:
    return spec.shape is None or _sizes(spec)[:1] == [-1]


def _feedable_initializers(model: onnx.ModelProto) -> dict[str, Spec]:
    constants = {tensor.name for tensor in model.graph.initializer} if model.ir_version >= 4 else set()
    return {value.name: spec_of(value.type) for value in model.graph.input if value.name in constants}


# What the report says

# Reports store these keys, so they never change.
TRITON_RULES = {
    "mark": "the text must not begin with a byte order mark",
    "name": "the name must be that of the model's folder",
    "platform": 'the platform must be one that Triton knows, and suit the backend, as "onnxruntime_onnx" does',
    "ensemble": 'ensemble_scheduling and the platform "ensemble" go only together',
    "max_batch_size": "max_batch_size must be 0 or more",
    "cache": "response_cache goes with neither sequence_batching nor a decoupled model",
    "metrics": "a metric_control needs a family and buckets",
    "gpus": "an instance_group of KIND_CPU or KIND_MODEL may list no gpus",
    "profile": "an instance_group's profile is for TensorRT only",
    "accelerator": 'the only cpu_execution_accelerator is "openvino"',
    "preferred_batch_size": "each preferred_batch_size must be from 1 to max_batch_size",
    "priority": "default_priority_level and each key of priority_queue_policy must be from 1 to priority_levels",
    "preserve_ordering": "preserve_ordering goes with neither several priority_levels nor a timeout that delays",
    "slot_utilization": "minimum_slot_utilization must be from 0 to 1",
    "control_name": "each control_input needs a name and a kind of its own",
    "control_values": "a control needs two values, in one of int32_false_true, fp32_false_true and bool_false_true",
    "control_shape": "the model's input for a control must have the shape [1], after any batch axis",
    "correlation_id": "a correlation ID takes only a data_type: a string, or an integer of 32 or 64 bits",
    "initial_state": "a state takes one initial_state, with a name, data, the state's type, and fixed dims that fit it",
    "incomplete": "an input or output needs a name, a data_type and dims",
    "size": "each size must be 1 or more, or -1",
    "empty_reshape": "an empty reshape needs a max_batch_size above 0; a scalar takes dims: [1] alone",
    "reshape": "dims and reshape must have as many elements, before, between and after each -1",
    "only_tensorrt": "is_shape_tensor and is_non_linear_format_io are for TensorRT only",
    "format": "FORMAT_NHWC and FORMAT_NCHW need three dims",
    "source_input": "source_input must name exactly one of the listed inputs",
    "batch_input_type": "a batch_input must be TYPE_INT32 or TYPE_FP32",
    "batch_input_rank": "the model's input must have two axes for BATCH_ITEM_SHAPE, and one for another batch_input",
    "batch_output_target": "a batch_output must name listed outputs, each once",
    "one_target": "each batch_input needs exactly one target_name",
    "warmup": "a model_warmup needs each input and no other, with data, its data_type, and fixed dims that fit it",
    "optional": "an optional input needs max_batch_size: 0, and cannot be ragged",
    "initializer": "an input must be optional if the model has an initializer for it, and only then",
    "no_rank": "the model must declare a shape, since Triton takes a tensor with none for a scalar",
    "ragged": "the model's input must have the shape [-1] for a ragged batch",
    "fed_twice": "an input may be fed only once, whether it is listed, filled in by Triton, or made by its batcher",
}
LIST_EVERY_INPUT = "list every input of the model"
BATCH_OR_NOT = "export with a dynamic batch axis, or set max_batch_size: 0"
KEEP_ONE = "keep only one"
USE_ORT_BACKEND = 'write backend: "onnxruntime", with no platform'
EXPORT_PLAIN_TENSORS = "export it as a tensor of a common type; for skl2onnx, pass zipmap=False"


@statement
def config_lacks_inputs(path: str, names: Iterable[str]) -> str:
    return f"In {path}, it does not list the input {quoted(names)}."


@statement
def config_cannot_batch(path: str, name: str, spec: str) -> str:
    return f'In {path}, max_batch_size is set, but "{name}" is {spec}, with no dynamic first axis.'


@statement
def config_unknown_name(path: str, kind: str, name: str) -> str:
    return f'In {path}, the {kind} "{name}" is not in the model.'


@statement
def config_other_type(path: str, name: str, spec: str) -> str:
    return f'In {path}, the data_type of "{name}" does not match the model\'s {spec}.'


@statement
def config_other_dims(path: str, name: str, dims: Sequence[int], batches: bool, spec: str) -> str:
    return f'In {path}, "{name}" has dims {dims}{", which leave out the batch axis" if batches else ""}, but is {spec}.'


@statement
def config_unknown_word(path: str, kind: str, name: str) -> str:
    return f'In {path}, Triton knows no {kind} "{name}" at that place.'


@statement
def config_repeats(path: str, fields: Iterable[str]) -> str:
    names = list(fields)
    return f"In {path}, {quoted(names)} {'exclude each other' if names[1:] else 'is given twice'}."


@statement
def config_other_backend(path: str, backend: str) -> str:
    return f"In {path}, the backend is {backend}, which does not load ONNX files."


@statement
def config_cannot_carry(name: str, spec: str) -> str:
    return f'Triton has no type for "{name}", which is {spec}.'


@statement
def config_breaks_rule(path: str, rule: str, subject: str) -> str:
    place = f', at "{subject}"' if subject else ""
    return f"In {path}{place}, {TRITON_RULES.get(rule, rule)}."


def name_one_of(names: Iterable[str]) -> str:
    return f"name one of {quoted(names)}"


def write_type(name: str) -> str:
    return f"write data_type: TYPE_{name}"


def write_dims(dims: list[int]) -> str:
    return f"write dims: {dims}" if dims else "write dims: [1] and reshape: { shape: [] }"


def write_reshape(shape: list[int]) -> str:
    return f"write reshape: {{ shape: {shape} }}, with dims of as many elements"


def write_instead(word: str, known: list[str]) -> str:
    return f"replace {word} by {listing(known, 30, last='or')}" if known else f"remove {word}"
