"""The rules that Triton has for a configuration by itself, whatever the model.

They are those of `model_config_utils.cc`, and of the sequence batcher and the warm-up, in Triton's core.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from onnxparity.commands.triton.schema import TYPES, names_in

Breach = tuple[str, str]
"""A key of `evidence.TRITON_RULES`, and the name of the entry that breaks that rule, if it has one."""

_PLATFORMS = {
    "onnxruntime_onnx": "onnxruntime",
    "tensorrt_plan": "tensorrt",
    "pytorch_libtorch": "pytorch",
    "tensorflow_savedmodel": "tensorflow",
    "tensorflow_graphdef": "tensorflow",
    "ensemble": "ensemble",
}
_CONTROL_VALUES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}


def backend_of(config: Any) -> str:
    """With neither a backend nor a platform, Triton goes by the model's file, which is taken to be ONNX."""
    return config.backend or _PLATFORMS.get(config.platform, "onnxruntime")


def type_of(number: int) -> str:
    return TYPES[number] if 0 <= number < len(TYPES) else TYPES[0]


def control_type(control: Any) -> str:
    """The type of the tensor that Triton makes for a sequence control."""
    return next(
        (name for field, name in _CONTROL_VALUES.items() if getattr(control, field)), type_of(control.data_type)
    )


def shape_of(entry: Any) -> list[int]:
    """The shape that the model gets or gives, less the batch axis."""
    return list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)


def breaches_as_written(config: Any) -> Iterator[Breach]:
    """What Triton refuses before it opens the model, and so before it completes the configuration."""
    is_known = config.backend in _PLATFORMS.values() or not config.backend
    yield from _broken(
        "",
        platform=config.platform and is_known and _PLATFORMS.get(config.platform) != backend_of(config),
        ensemble=config.HasField("ensemble_scheduling") != (config.platform == "ensemble"),
        max_batch_size=config.max_batch_size < 0,
        cache=config.response_cache.enable
        and (config.HasField("sequence_batching") or config.model_transaction_policy.decoupled),
        metrics=not all(
            each.metric_identifier.family and each.histogram_options.buckets
            for each in config.model_metrics.metric_control
        ),
    )
    for group in config.instance_group:
        is_off_gpu = names_in("InstanceKind")[group.kind : group.kind + 1] in (["KIND_CPU"], ["KIND_MODEL"])
        yield from _broken(
            "", gpus=group.gpus and is_off_gpu, profile=group.profile and backend_of(config) != "tensorrt"
        )
    if backend_of(config) == "onnxruntime":
        for each in config.optimization.execution_accelerators.cpu_execution_accelerator:
            yield from _broken(each.name, accelerator=each.name != "openvino")
    yield from _in_batchers(config)
    yield from _in_controls(config.sequence_batching.control_input)
    yield from _in_states(config.sequence_batching.state)


def breaches_once_complete(config: Any) -> Iterator[Breach]:
    """What Triton refuses in the tensors, with the `max_batch_size` and the inputs that it has filled in."""
    for entry in (*config.input, *config.output):
        yield from _in_tensor(entry, config)
    for entry in config.input:
        yield from _broken(entry.name, format=entry.format and len(entry.dims) != 3)
    inputs, outputs = ({entry.name for entry in entries} for entries in (config.input, config.output))
    for entry in (*config.batch_input, *config.batch_output):
        has_source = len(entry.source_input) == 1 and entry.source_input[0] in inputs
        yield from _broken(next(iter(entry.target_name), ""), source_input=not has_source)
    for entry in config.batch_input:
        is_allowed = type_of(entry.data_type) in ("INT32", "FP32")
        yield from _broken(next(iter(entry.target_name), ""), batch_input_type=not is_allowed)
    for entry in config.batch_output:
        for name, times in Counter(entry.target_name).items():
            yield from _broken(name, batch_output_target=times > 1 or name not in outputs)
    yield from _in_warmups(config)


def _broken(subject: str, **rules: object) -> Iterator[Breach]:
    """The first of these rules that is broken. The later ones would only repeat it."""
    yield from [(rule, subject) for rule, is_broken in rules.items() if is_broken][:1]


def _in_tensor(entry: Any, config: Any) -> Iterator[Breach]:
    dims, shape = list(entry.dims), shape_of(entry)
    yield from _broken(
        entry.name,
        incomplete=not (entry.name and entry.data_type and dims),
        size=any(size < 1 and size != -1 for size in (*dims, *shape)),
        empty_reshape=not shape and not config.max_batch_size,
        reshape=_counts(dims) != _counts(shape),
        only_tensorrt=(entry.is_shape_tensor or entry.is_non_linear_format_io) and backend_of(config) != "tensorrt",
    )


def _counts(shape: list[int]) -> list[int]:
    """The number of elements before, between and after the free sizes."""
    counts = [1]
    for size in shape:
        counts[-1:] = [counts[-1], 1] if size == -1 else [counts[-1] * size]
    return counts


def _in_batchers(config: Any) -> Iterator[Breach]:
    dynamic, sequence = config.dynamic_batching, config.sequence_batching
    preferred = (*dynamic.preferred_batch_size, *sequence.oldest.preferred_batch_size)
    priorities = (dynamic.default_priority_level, *(entry.key for entry in dynamic.priority_queue_policy))
    queues = (dynamic.default_queue_policy, *(entry.value for entry in dynamic.priority_queue_policy))
    reorders = dynamic.priority_levels > 1 or any(
        queue.timeout_action and queue.default_timeout_microseconds for queue in queues
    )
    yield from _broken("", preferred_batch_size=not all(0 < size <= config.max_batch_size for size in preferred))
    yield from _broken(
        "",
        priority=dynamic.priority_levels and not all(0 < level <= dynamic.priority_levels for level in priorities),
        preserve_ordering=dynamic.preserve_ordering and reorders,
        slot_utilization=not 0 <= sequence.direct.minimum_slot_utilization <= 1,
    )


def _in_controls(entries: Any) -> Iterator[Breach]:
    names = Counter(entry.name for entry in entries)
    kinds = Counter(control.kind for entry in entries for control in entry.control)
    for entry in entries:
        is_repeated = names[entry.name] > 1 or any(kinds[control.kind] > 1 for control in entry.control)
        yield from _broken(entry.name, control_name=not entry.name or is_repeated)
        for control in entry.control:
            lengths = [len(values) for field in _CONTROL_VALUES if (values := getattr(control, field))]
            if control.kind == names_in("ControlKind").index("CONTROL_SEQUENCE_CORRID"):
                is_allowed = type_of(control.data_type) in ("UINT64", "INT64", "UINT32", "INT32", "STRING")
                yield from _broken(entry.name, correlation_id=lengths or not is_allowed)
            else:
                yield from _broken(entry.name, control_values=lengths != [2])


def _in_states(states: Any) -> Iterator[Breach]:
    for state in states:
        for first in state.initial_state:
            is_whole = len(state.initial_state) == 1 and first.name and first.WhichOneof("choice")
            is_alike = first.data_type == state.data_type and _is_instance(first.dims, state.dims)
            yield from _broken(state.input_name, initial_state=not (is_whole and is_alike))


def _in_warmups(config: Any) -> Iterator[Breach]:
    inputs = {entry.name: entry for entry in config.input}
    controls = {entry.name for entry in config.sequence_batching.control_input}
    for warmup in config.model_warmup:
        if not warmup.batch_size:  # Triton skips it
            continue
        given = {entry.key: entry.value for entry in warmup.inputs if entry.key not in controls}
        is_whole = {name for name, entry in inputs.items() if not entry.optional} <= given.keys() <= inputs.keys()
        fits = is_whole and all(
            each.data_type == inputs[name].data_type
            and _is_instance(each.dims, inputs[name].dims)
            and each.WhichOneof("choice")
            for name, each in given.items()
        )
        yield from _broken(warmup.name, warmup=not fits)


def _is_instance(sizes: Any, dims: Any) -> bool:
    """Whether these are fixed sizes that `dims` allows."""
    return len(sizes) == len(dims) and all(
        size != -1 and dim in (-1, size) for size, dim in zip(sizes, dims, strict=True)
    )
