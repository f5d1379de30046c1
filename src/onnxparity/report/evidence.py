"""What an experiment showed: the facts of each kind of finding, and the summary that is written from them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from onnxparity.findings import Role
from onnxparity.report.statement import NodeName, Nodes, Text, statement
from onnxparity.wording import count, listing, quoted, sentences

# graph-rewrite and weights-differ


@statement
def files_differ(changes: Sequence[Text], more: int) -> str:
    told = [*map(str, changes), *[f"There are {more} more changes."] * bool(more)]
    return " ".join(told) or "The two files compute different functions here."


@statement
def outputs_changed(names: Iterable[str]) -> str:
    return f"The outputs are now {quoted(names)}."


@statement
def exported_weights_differ(changes: Sequence[Text]) -> str:
    return " ".join([*map(str, changes), "With the module's weights, the nodes agree."])


# precision


@statement
def no_narrow_kernel(dtype: str) -> str:
    return f"The runtime runs this in float32, and not in {dtype}."


@statement
def constant_does_not_fit(change: Text, dtype: str) -> str:
    return f"{change} The original does not fit {dtype}; with it, the region agrees."


@statement
def weights_do_not_fit(dtype: str) -> str:
    return f"Some weights do not fit {dtype}. With the originals, in float32, the region agrees."


@statement
def overflow(node: NodeName, value: float, dtype: str, limit: float) -> str:
    return f"The result of {node} reaches {value:.3g}, and {dtype} overflows above {limit:.5g}."


@statement
def underflow(node: NodeName, value: float, dtype: str, limit: float) -> str:
    return f"The result of {node} goes down to {value:.3g}, and {dtype} underflows below {limit:.2g}."


@statement
def region_out_of_range(loss: Text) -> str:
    return f"{loss} In float32 the region agrees."


@statement
def outputs_not_finite(loss: Text) -> str:
    return f"{loss} In float32 the outputs are finite."


@statement
def whole_numbers_collide(node: NodeName, value: float, limit: int) -> str:
    return f"{node} gives whole numbers up to {value:,.0f}, and above {limit:,} float16 makes neighbours one number."


@statement
def results_too_coarse(nodes: Nodes) -> str:
    return f"Float16 keeps too few digits of the results of {listing(nodes, 4)}."


@statement
def nan_is_born(node: "NodeName | None") -> str:
    return (
        f"{node} makes a NaN from operands that hold none." if node else "The input is finite, and the answer is not."
    )


@statement
def region_too_narrow(dtype: str) -> str:
    return f"The region loses too much in {dtype}. In float32 it agrees."


@statement
def no_float64_kernel(runtime: str) -> str:
    return f"{runtime} computes float64 in float32."


@statement
def grid_too_coarse(node: NodeName, step: float, tensor: str, spread: float) -> str:
    too_coarse = f'too coarse for "{tensor}", whose values have a spread of {spread:.2g}'
    return f"The step of {node} is {step:.2g}, {too_coarse}. Unrounded, the region agrees."


@statement
def grids_too_coarse(node: NodeName, step: float, tensor: str, spread: float) -> str:
    worst = f'{node}, with a step of {step:.2g} for "{tensor}", whose values have a spread of {spread:.2g}'
    return f"The grids are too coarse. The worst is that of {worst}."


@statement
def range_is_wrong(
    tensor: str, calibrated: Sequence[float], seen: Sequence[float], clipped: float, levels_used: int, levels: int
) -> str:
    ranges = "is calibrated for {:.3g} to {:.3g}, and its values reach from {:.3g} to {:.3g}".format(*calibrated, *seen)
    return f'"{tensor}" {ranges}: {clipped:.1%} are clipped, and they use {levels_used:,} of {levels:,} levels.'


@statement
def region_ruins(nodes: Nodes, dtype: str | None, outputs: Iterable[str]) -> str:
    rounding = f"{dtype} rounding" if dtype else "quantization"
    return f"The {rounding} of {listing(nodes)} causes most of the error in {quoted(outputs)}."


@statement
def regions_ruin(outputs: Iterable[str]) -> str:
    return f"Each region is within its own rounding, and together they cause the error in {quoted(outputs)}."


@statement
def rounding_ruins(outputs: Iterable[str]) -> str:
    return f"Rounding alone is enough to ruin {quoted(outputs)}."


# runtime-kernel and runtime-optimization


@statement
def runtime_setting(options: Mapping[str, str], explanation: str) -> str:
    return explanation  # which the runtime, perhaps a plug-in, words itself


@statement
def runs_elsewhere(nodes: Nodes, works_on: str, fails_on: str) -> str:
    return f"{listing(nodes)} runs on {works_on}, and not on {fails_on}."


@statement
def kernels_differ(nodes: Nodes, runtimes: Iterable[str]) -> str:
    return f"{listing(nodes)} gives different answers on {listing(runtimes)}."


@statement
def export_agrees_elsewhere(right_on: str, wrong_on: str) -> str:
    return f"These nodes agree with the module on {right_on}, and not on {wrong_on}."


@statement
def saturation(runtime: str, nodes: Sequence[NodeName]) -> str:
    place = f" in {listing(nodes, 3)}" if nodes else ""
    return f"On this CPU, {runtime} overflows 16 bits as it multiplies int8 weights{place}."


@statement
def sum_wraps(runtime: str, node: NodeName, channel: int, bias: int) -> str:
    return (
        f"Channel {channel} of {node} has the bias {bias:,}, at the end of int32. {runtime} fuses the node into a "
        "kernel for integers, whose sum wraps around there. With a smaller bias, the extra error goes."
    )


@statement
def optimizer_at_fault(runtime: str, passes: Sequence[str], crashes: bool, is_placed: bool, has_switch: bool) -> str:
    deed, cure = ("breaks", "the model runs") if crashes else ("changes the result of", "the difference goes")
    remedy = f"{listing(passes)} off" if passes else "it off" if has_switch else "each node run alone"
    return f"The optimizer of {runtime} {deed} {'these nodes' if is_placed else 'the model'}. With {remedy}, {cure}."


# training-mode


@statement
def node_in_training_mode(role: Role, nodes: Nodes, drops_values: bool) -> str:
    habit = "drops values at random" if drops_values else "normalizes with the batch's own statistics"
    other = "The other side computes as in inference mode, and the two agree once both do."
    return f"In the {role}, {listing(nodes)} is in training mode and {habit}. {other}"


@statement
def exported_in_training_mode(nodes: Nodes) -> str:
    return f"{listing(nodes)} was exported in training mode. In inference mode, it agrees with the module."


@statement
def module_in_training_mode(submodules: int, is_all: bool) -> str:
    outcome = f"In eval mode, {'the sides agree' if is_all else 'the difference is smaller'}."
    return f"The module is in training mode ({count(submodules, 'submodule')}), which first matters here. {outcome}"


@statement
def other_statistics(module_measures: bool) -> str:
    running, measuring = ("file", "module") if module_measures else ("module", "file")
    return f"The {running} normalizes with running statistics here, and the {measuring} with those of its input."


@statement
def dropout_is_on() -> str:
    return "Dropout is on here: with another seed, the module gives another answer."


# tie


@statement
def tied_values(nodes: Nodes) -> str:
    return f"{listing(nodes)} chooses among values that are equal within rounding. Both sides' choices are valid."


@statement
def tie_order_broken(role: Role, node: NodeName) -> str:
    return f"{node} chooses among equal values, and the {role} does not keep to the order that ONNX specifies for them."


@statement
def flipped_choices(node: NodeName, flipped: int, size: int) -> str:
    return (
        f"The values that {node} reads agree within rounding, but {flipped:,} of its {size:,} choices sit on the edge "
        "and go the other way. With the same choices on both sides, the outputs agree."
    )


@statement
def unplaced_flip() -> str:
    return "The outputs differ only where a rounding error flips a discrete choice. Both answers are valid."


# names-swapped and input-ignored


@statement
def names_traded(kind: str, pairs: Mapping[str, str]) -> str:
    places = listing(f'the reference\'s "{name}" is the candidate\'s "{own}"' for name, own in pairs.items())
    return f"The {kind}s have traded places: {places}. Paired so, the sides agree."


@statement
def input_ignored(name: str, is_declared: bool) -> str:
    fact = "declares it but does not use it" if is_declared else "has no such input, so the example's value is built in"
    return f"The module's outputs follow the input \"{name}\", and the graph's do not: it {fact}."


@statement
def input_not_exported(name: str) -> str:
    return f'"{name}" was not exported: the file has no such input, and gives what the module does without it.'


# frozen-by-tracing


@statement
def cached_value(name: str) -> str:
    return f'The module keeps "{name}" between calls. The graph holds it as a constant, made for another input size.'


@statement
def other_path() -> str:
    return "The module takes another path here than on an input that agrees. The graph has only one."


@statement
def frozen_value(operation: str) -> str:
    return f"The module turns a tensor into a Python value with {operation}, so the graph has it as a constant."


@statement
def frozen_argument(operation: str, here: Sequence[float], agreeing: Sequence[float]) -> str:
    return f"{operation} is given {here} here, and {agreeing} on an input that agrees."


@statement
def frozen_operand(operation: str) -> str:
    return f"{operation} is given a value that changes with the input, and the graph has a constant in its place."


@statement
def frozen_rank(operation: str, here: int, exported: int) -> str:
    return f"The result of {operation} has rank {here} here, and the graph is built for {exported}."


@statement
def frozen_size(here: int, exported: int) -> str:
    return f"A size of {exported} is a constant of the graph, where the module has {here} on this input."


# export-mistranslation


@statement
def operations_missing(operations: Iterable[str]) -> str:
    return f"The graph has nothing for the module's {listing(operations)}. Given their result, the later nodes agree."


@statement
def export_stops_early(output: str, module: str, steps: Iterable[str]) -> str:
    return f'The file stops before {listing(steps, 4)}: its output "{output}" is what "{module}" returns.'


@statement
def attribute_differs(operations: Iterable[str], node: NodeName, name: str, old: object, new: object) -> str:
    present = f"no {name}" if old is None else f"{name}={old}"
    return f"{node} has {present}. With {name}={new}, it agrees with the module's {listing(operations)}."


@statement
def integers_overflow(wide: str, narrow: str) -> str:
    return f"The module computes in {wide} here. The graph keeps to {narrow}, which overflows."


@statement
def nodes_added(nodes: Nodes) -> str:
    return f"The graph applies {listing(nodes, 4)} to a value that the module returns as it is."


@statement
def node_too_many(node: NodeName) -> str:
    return f"The module has nothing for {node}. Without it, the nodes agree."


@statement
def mistranslated(operations: Iterable[str], nodes: Nodes) -> str:
    return f"The module's {listing(operations)} and the exported {listing(nodes, 4)} compute different functions."


@statement
def fast_path() -> str:
    return "Under no_grad this layer takes a fast path that zeroes padded positions. An export does not."


# hidden-state and nondeterminism


@statement
def remembers_calls() -> str:
    return "The module answers one input differently after an earlier call: it keeps state between calls."


@statement
def state_elsewhere(sign: Text) -> str:
    return f"{sign} Its buffers, attributes and seeds were restored in between, so it keeps state somewhere else."


@statement
def two_answers(role: Role) -> str:
    return f"The {role} gave two answers to one input, further apart than rounding explains."


@statement
def fails_when_repeated(failure: Text) -> str:
    return f"On an input that it had just answered, {failure}."


@statement
def draws_random_numbers() -> str:
    return "The module draws random numbers here: with another seed, it gives another answer."


# batch-dependence

Batching = Literal["neighbours", "order", "alone", "at once"]
Mixing = Literal["time", "training", "scale", "axes", "layout"]
_BATCHINGS: dict[Batching, str] = {
    "neighbours": "beside other neighbours",
    "order": "in another order",
    "alone": "alone",
    "at once": "in a request of its own, at the same time as others",
}
_MIXINGS: dict[Mixing | None, str] = {
    "time": "It reads the batch axis as time.",
    "training": "It is in training mode, and uses the batch's statistics.",
    "scale": "It takes one scale from the whole batch.",
    "axes": "Its axes include the batch axis.",
    "layout": "It moves elements from one row to another.",
}


@statement
def rows_mix(
    output: str, error: float | None, batching: Batching, node: "NodeName | None", mixing: Mixing | None
) -> str:
    amount = f"moves by up to {error:.2g}" if error else "changes"
    moved = f'A row\'s "{output}" {amount} when the same row is run {_BATCHINGS[batching]}.'
    return sentences(moved, f"{node} is the first node that mixes rows." if node else None, _MIXINGS.get(mixing))


# invalid-model


@statement
def checker_stops(nodes: Sequence[NodeName], message: Text) -> str:
    return f"The checker stops{f' at {listing(nodes)}' if nodes else ''}: {message}."


@statement
def no_such_operator(opset: int | None, op: str) -> str:
    return f"opset {opset} has no operator {op}"


@statement
def only_runs_fused(node: NodeName) -> str:
    return f"{node} cannot run on its own. The model works only where an optimizer fuses the node away."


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
    return f'In {path}, "{name}" has dims {dims}{", which leave out the batch axis" * batches}, but is {spec}.'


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


@statement
def config_breaks_rule(path: str, rule: str, subject: str) -> str:
    place = f', at "{subject}"' if subject else ""
    return f"In {path}{place}, {TRITON_RULES.get(rule, rule)}."


# unexplained


@statement
def region_differs() -> str:
    return "The sides part here, but no experiment showed why."


@statement
def rounding_magnified(nodes: Nodes) -> str:
    return f"Every region agrees within rounding, but something after {listing(nodes)} magnifies its rounding error."


@statement
def reference_misses(requirement: str) -> str:
    return f"The reference itself misses {requirement}."


@statement
def requirement_missed(requirement: str) -> str:
    return f"No region is at fault, and yet the candidate misses {requirement}."


@statement
def rounding_exceeds_tolerance() -> str:
    return "No region is at fault: rounding alone takes the outputs past this budget."


@statement
def recorded_region_differs() -> str:
    return "Given the recorded inputs of these nodes, the model does not give the recorded result."


@statement
def recorded_values_follow() -> str:
    return "Each recorded value follows from the ones before it, yet the outputs differ."


@statement
def first_divergence(role: Role, operation: str) -> str:
    return f"The result of the {role}'s {operation} is the first value that differs, while all that it reads agrees."


@statement
def not_examined(is_placed: bool) -> str:
    return f"{'The sides part here. ' * is_placed}The diagnosis stopped before it found a cause."


@statement
def no_graph() -> str:
    return "Neither side has a graph to look into, so the place is unknown."


@statement
def no_inner_values(role: Role, is_placed: bool) -> str:
    return f"The {role} shows no inner values, so the difference cannot be placed{' further' * is_placed}."


@statement
def side_fails(failure: Text) -> str:
    return f"On this input, {failure}."


@statement
def node_fails(node: NodeName) -> str:
    return f"{node} is the first node that does not run."


@statement
def axis_is_fixed(axis: str, sizes: Iterable[str]) -> str:
    return f'The axis "{axis}" is declared dynamic, but the model fails with {listing(sizes)}.'


@statement
def optimizer_fails(tool: str, how: str, message: str) -> str:
    return f"{tool} {how}: {message}."
