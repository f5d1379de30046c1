"""What is said about models of other frameworks, files for other runtimes, and tables."""

from collections.abc import Iterable, Sequence

from onnxparity.findings import Role
from onnxparity.report.statement import NodeName, Nodes, Text, statement
from onnxparity.wording import count, listing, percent, quoted

# Operators


@statement
def other_function(format: str, operators: Nodes, nodes: Nodes) -> str:
    if not operators:
        return f"{format} has nothing for ONNX's {listing(nodes, 4)}."
    if not nodes:
        return f"The ONNX model has nothing for {format}'s {listing(operators, 4)}."
    return f"{format}'s {listing(operators, 4)} and ONNX's {listing(nodes, 4)} compute different functions."


@statement
def as_if_set(format: str, operators: Nodes, node: NodeName, name: str, old: object, new: object) -> str:
    present = f"no {name}" if old is None else f"{name}={old}"
    return f"{node} has {present}. With {name}={new}, it agrees with {format}'s {listing(operators, 4)}."


@statement
def other_weights(format: str, names: Iterable[str]) -> str:
    return f"{format} has other values for {quoted(names)}. With those, the ONNX nodes agree with it."


@statement
def operator_is_unknown(format: str, operator: NodeName) -> str:
    return f"{format} has no operator for {operator}, so the converter left it unconverted."


@statement
def operator_fails(format: str, operator: NodeName) -> str:
    return f"{format} fails at {operator}."


CONVERT_THIS_MODEL = "convert this very model again; the file was made from other weights"
TAKE_THE_WEIGHTS = "put the model's values into the file, as --fix FILE does, or convert this very model again"


def before_converting(nodes: Nodes, format: str) -> str:
    return f"before converting, replace {listing(nodes, 4)} with operations that mean the same in ONNX and {format}"


def use_the_kept_setting(node: NodeName, name: str, value: object) -> str:
    return (
        f"convert this very model again; if the converter loses {name}, use a model that has {name}={value} on {node}"
    )


def replace_the_operator(op: str, is_unknown: bool) -> str:
    other_way = "register that operator with the runtime" if is_unknown else "convert with other options"
    return f"before converting, write what became {op} with simpler operations, or {other_way}"


# Grids


@statement
def ranges_do_not_fit(value: str, calibrated: Sequence[float], seen: Sequence[float], others: int) -> str:
    spans = "calibrated for {:.3g} to {:.3g}, and holds {:.3g} to {:.3g} here".format(*calibrated, *seen)
    return f'"{value}" is {spans}.' + f" The same goes for {count(others, 'other range')}." * bool(others)


@statement
def fitted_ranges_cure(share: float) -> str:
    return f"On the file's grids, the ONNX model errs as the file does. Fitted ranges remove {percent(share)} of that."


@statement
def part_erased(operand: str, step: float, spread: float) -> str:
    return f'One step of the grid is {step:.3g}, which erases "{operand}", whose spread is {spread:.3g}.'


CALIBRATE_AGAIN = "convert again, with calibration data like these inputs"

# Trees


@statement
def split_differs(
    reason: str,
    row: int,
    tree: int,
    feature: str,
    values: Sequence[float | None],
    thresholds: Sequence[float],
    goes_left: bool,
) -> str:
    ways = "left and the file right" if goes_left else "right and the file left"
    at = f"at the split {feature} <= {thresholds[0]:.9g} of tree {tree}, the model goes {ways}"
    exact = " against ".join(f"{value or 0:.12g}" for value in values)
    told = {
        "missing": f"{feature} is missing (NaN); {at}",
        "zero": f"{feature} is zero, which the model takes for missing and the file does not; {at}",
        "at the threshold": f"{feature} equals a threshold, and one side tests with < where the other has <=; {at}",
        "float32": f"{feature} crosses the threshold only in float32 ({exact}); {at}",
        "other split": f"the file splits otherwise; {at}",
    }
    return f"Row {row}: {told[reason]}."


@statement
def trees_differ() -> str:
    return "The file's trees have other splits than the model's."


@statement
def setting_is_dropped(format: str, setting: str) -> str:
    return f"Both sides pick the same leaves. The file gives what the model does without {format}'s {setting} setting."


@statement
def rows_differ(rows: int, of: int, experiment: Text | None = None) -> str:
    return f"{rows:,} of {count(of, 'row')} differ." + (f" {experiment}" if experiment else "")


AGREE_WITHOUT = {
    "missing": "With a number in place of each missing value, both sides agree.",
    "zero": "With a tiny number in place of each zero, both sides agree.",
    "at the threshold": "With each value a hair smaller, both sides agree.",
}
SPLIT_ADVICE = {
    "missing": "fill missing values before the trees, as SimpleImputer does, and fit again",
    "zero": "train with zero_as_missing off and on dense features (sparse_threshold=0), and convert again",
    "at the threshold": "correct the node's nodes_modes, or convert with a newer converter",
    "float32": "fit on features that are cast to float32 (skl2onnx's CastTransformer), or convert for float64 inputs",
}
SET_MISSING_DIRECTIONS = "set nodes_missing_value_tracks_true as the model has learnt it; --fix FILE writes that"


def train_without(setting: str) -> str:
    return f"train with {setting} at its default, which is all that the converter knows"


# Notes


def tied_labels(name: str, rows: int) -> str:
    return f'"{name}" differs in {count(rows, "row")}, where the scores of both classes are equal but for rounding.'


def rearranged(role: Role, kind: str, name: str, is_transposed: bool) -> str:
    how = "its channels in another place" if is_transposed else "an axis of 1 more or less"
    return f'The {role}\'s {kind} "{name}" has {how}: it was rearranged to compare.'


def unused_columns(names: Iterable[str]) -> str:
    return f"No input takes the table's {quoted(names)}."


FIRST_LINE_IS_HEADER = "The table's first line was taken for its header, and so was not compared."


def columns_in_order(name: str) -> str:
    return f'Nothing names the columns of "{name}", so it gets the table\'s in their order.'
