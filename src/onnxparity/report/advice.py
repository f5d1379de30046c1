"""What a finding tells the user to change."""

from collections.abc import Iterable, Mapping

from onnxparity.findings import Role
from onnxparity.report.evidence import Mixing
from onnxparity.report.statement import NodeName, Nodes
from onnxparity.wording import listing, quoted

# Graphs

CORRECT_THE_NODE = "correct the node, as the message says"
MATCH_THE_MODE = "restore the reference's node, or export the model in eval mode if training mode was never meant"
ROBUST_CHOICE = "make the choice robust, with a margin or a tie-break, or compute its input the same way on both sides"
RECALIBRATE = "calibrate on inputs like these, or let --fix FILE fit the ranges to them"
MASK_IN_FLOAT = "leave the mask and the scores that it is added to in float32, or use a fill value such as -30"
OPERANDS_APART = "leave the Concat in float32, or give its operands as separate outputs"
OUTLIER_IN_FLOAT = "leave this value in float32, or smooth its outliers away, as SmoothQuant does"
QUANTIZE_AGAIN = "quantize this node again from the reference, or leave it in float32"
SHRINK_THE_BIAS = "let --fix FILE shrink the bias, or zero that channel's tiny weights before you quantize"
UNSATURATE = 'quantize with reduce_range=True, or set "session.x64quantprecision" to "1"'
USE_FLOAT64_KERNELS = "use a runtime with float64 kernels, or compare in float32"
FREE_THE_AXIS = "compute the size from the input's shape, or declare the axis fixed"
USE_THE_WRITTEN_MODEL = "use the model that was written"


def restore_nodes(nodes: Nodes, donor: Role) -> str:
    return f"restore {listing(nodes, 4)} from the {donor}"


def restore_constants(names: Iterable[str]) -> str:
    return f"restore {quoted(names)} from the reference"


def remove_nodes(nodes: Nodes) -> str:
    return f"remove {listing(nodes, 4)}"


def round_alike(restoring: str) -> str:
    return f"{restoring}, which rounds the same way"


def set_attribute(node: NodeName, name: str, value: object) -> str:
    return f"set {name}={value} on {node}"


def keep_wide(nodes: Nodes, narrow: str | None = None) -> str:
    return f"keep {listing(nodes)} in float32" + (f", with no cast to {narrow} between them" if narrow else "")


def keep_readers_wide(nodes: Nodes) -> str:
    return f"keep {listing(nodes)} and the nodes that read them in float32"


def pair_names(kind: str, pairs: Mapping[str, str]) -> str:
    flags = " ".join(f"--map {name}={own}" for name, own in pairs.items())
    return f"list {kind}_names in the model's own order, as exporters assign them by position; or use {flags}"


def leave_out_passes(tool: str, passes: Iterable[str]) -> str:
    return f"run {tool} without {listing(passes)}"


# PyTorch

CALL_EVAL = "call .eval() on the module"
EVAL_BEFORE_EXPORT = "call .eval() before the export"
PASS_TRAINING = "pass training=self.training to the dropout call"
PASS_THE_STATE = "pass the state in as an input, and return the new state as an output"
PASS_THE_NOISE = "pass the random numbers in as an input"
EXPORT_THIS_MODULE = "export this very module, with its checkpoint loaded strictly"
EXPORT_IT_ALL = "export the whole module"
ASSIGN_PLAINLY = "a guess: build a new tensor in place of writing into one, above all through a view"
FIND_EXPORT_BRANCH = "a guess: look for code that runs only during export, as under torch.onnx.is_in_onnx_export()"
CHOOSE_STATISTICS = "give the module running statistics (track_running_stats=True), and call .eval() on it"
NO_FAST_PATH = "call torch.backends.mha.set_fastpath_enabled(False), or mask the padded positions yourself"
TRACEABLE_BRANCH = "replace the Python branch or loop by torch.where or torch.cond, or script the module"
KEEP_THE_TENSOR = "compute with the tensor itself, not with item(), float(), numpy() or .data"
USE_SHAPE = "take the size from tensor.shape, without int() or len()"
NAME_THE_AXES = "name the axes to remove, so that a size of 1 keeps its axis"
OWN_TENSORS = "give the exporter a separate tensor for each example input, and use each through torch operations only"


def use_through_torch(name: str) -> str:
    return f'use "{name}" through torch operations only: numpy, .item() and .tolist() hide it from the exporter'


def write_otherwise(operations: Iterable[str]) -> str:
    return f"a guess: express {listing(operations)} by other operations"


def widen_first(dtype: str) -> str:
    return f"cast the operand to torch.{dtype} yourself"


def export_input(name: str) -> str:
    return f'export with "{name}" among the example inputs'


def rebuild_the_cache(name: str) -> str:
    return f'export a module that has not been called yet, so that the graph computes "{name}"'


def export_settings(dynamo: bool, opset: int) -> str:
    return f"dynamo={dynamo}, opset_version={opset}"


def export_with(dynamo: bool, opset: int) -> str:
    return f"export with {export_settings(dynamo, opset)}"


def export_again(version: str, dynamo: bool, opset: int) -> str:
    return f"export this module again, with {version} ({export_settings(dynamo, opset)})"


# Batches and Triton configurations

KEEP_ROWS_APART = "keep the rows apart; for an exported file, `onnxparity check` names the node"
LIST_EVERY_INPUT = "list every input of the model"
BATCH_OR_NOT = "export with a dynamic batch axis, or set max_batch_size: 0"
KEEP_ONE = "keep only one"
USE_ORT_BACKEND = 'write backend: "onnxruntime", with no platform'
EXPORT_PLAIN_TENSORS = "export it as a tensor of a common type; for skl2onnx, pass zipmap=False"


def unmix(op: str, mixing: Mixing | None) -> str:
    return {
        "time": f"build the {op} with batch_first=True, or transpose its input to (time, batch, features)",
        "training": EVAL_BEFORE_EXPORT,
        "scale": "quantize statically, or serve the model one row at a time",
        "axes": "give it axes that leave the batch axis out",
        "layout": "transpose where the code reshapes, or keep the batch axis whole",
        None: "keep the batch axis apart in this node; for attention, check batch_first",
    }[mixing]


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
