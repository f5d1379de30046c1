"""How two graphs, two constants or two results differ. These statements go inside those of `evidence`."""

from collections.abc import Iterable, Mapping, Sequence

from onnxparity.findings import Role
from onnxparity.report.statement import NodeName, Nodes, Text, statement
from onnxparity.wording import listing, quoted

# Between two small graphs, in the words that a user would look for in a model viewer.


@statement
def nodes_replaced(old: Nodes, new: Nodes) -> str:
    return f"{listing(old)} became {listing(new)}."


@statement
def nodes_folded(nodes: Nodes) -> str:
    return f"{listing(nodes)} became a constant."


@statement
def nodes_gone(nodes: Sequence[NodeName]) -> str:
    return f"{listing(nodes)} {'is' if len(nodes) == 1 else 'are'} gone."


@statement
def nodes_new(nodes: Sequence[NodeName]) -> str:
    return f"{listing(nodes)} {'is' if len(nodes) == 1 else 'are'} new."


@statement
def opset_changed(node: NodeName, old: int | None, new: int | None) -> str:
    return f"{node} is read under opset {new}, not {old}."


@statement
def attribute_changed(node: NodeName, name: str, old: str | None, new: str | None) -> str:
    if old is None or new is None:
        return f"{node} gains {name}={new}." if old is None else f"{node} loses {name}={old}."
    return f"{node} has {name}={new}, not {old}."


@statement
def constant_changed(name: str, reader: "NodeName | None", how: Text) -> str:
    return f'The constant "{name}"{f" of {reader}" if reader else ""} {how}.'


@statement
def operands_reordered(node: NodeName) -> str:
    return f"{node} has its operands in another order."


@statement
def operands_changed(node: NodeName, old: Iterable[str], new: Iterable[str]) -> str:
    return f"{node} reads the reference's {quoted(new)}, not {quoted(old)}."


@statement
def other_sizes(node: NodeName, sizes: str, role: Role) -> str:
    return f"{node} works out {sizes}, a value that the {role} does not have here."


@statement
def exported_weight_changed(name: str, how: Text) -> str:
    return f'The graph\'s copy of "{name}" {how}.'


@statement
def folded_weights_changed(names: Iterable[str]) -> str:
    return f"The graph's weights are not those of {quoted(names, 2)}, folded."


# Between two arrays, as a phrase that follows the name of the second.


@statement
def other_value(old: str, new: str) -> str:
    return f"is {new}, not {old}"


@statement
def one_element(index: Sequence[int], old: float, new: float) -> str:
    return f"differs in one element, {index}: {new:.6g}, not {old:.6g}"


@statement
def many_elements(differing: int, size: int, largest: float) -> str:
    return f"differs in {differing:,} of {size:,} elements, by up to {largest:.3g}"


@statement
def all_zeros() -> str:
    return "is all zeros"


@statement
def scaled(factor: float) -> str:
    return "is negated" if factor == -1 else f"is {factor:.12g} times as large"


@statement
def shifted(amount: float) -> str:
    return f"is shifted by {amount:.4g}"


@statement
def transposed(first: int, second: int) -> str:
    return f"has axes {first} and {second} swapped"


@statement
def flipped(axis: int) -> str:
    return f"is reversed along axis {axis}"


ONE_SIDED = "exists on one side only"


def other_spec(old: object, new: object) -> str:
    return f"is {new}, not {old}"


def stray_values(stray: int, size: int) -> str:
    return f"has a NaN or an infinity on one side only, in {stray:,} of {size:,} values"


# Where in an array the wrong values lie.


def at_element(index: Sequence[int]) -> str:
    return f"at {index}"


def at_indices(by_axis: Mapping[int, Iterable[int]]) -> str:
    return "all at " + listing(f"index {listing(indices)} of axis {axis}" for axis, indices in by_axis.items())


def in_range(first: int, last: int, axis: int) -> str:
    return f"all at indices {first} to {last} of axis {axis}"


ON_THE_BORDER = "all on the border"


# Between a quantized weight and the reference's


@statement
def blocks_differ(node: NodeName, original: str, wrong: int, blocks: int, length: int, steps: float) -> str:
    unit = f"blocks of {length}" if length > 1 else "values"
    told = f'In {wrong:,} of {blocks:,} {unit}, what {node} stores is not "{original}", rounded.'
    return f"{told} The worst is {steps:g} steps off, where rounding leaves half a step at most."


@statement
def weights_scaled(node: NodeName, original: str, factor: float) -> str:
    return f'What {node} stores is "{original}" times {factor:g}.'


@statement
def weights_shifted(node: NodeName, original: str, steps: float) -> str:
    return f'What {node} stores is "{original}" shifted by {steps:g} steps, as by a wrong zero point.'


@statement
def grid_misread(node: NodeName, quantizer: NodeName) -> str:
    return f"{node} has another scale or zero point than {quantizer}, whose integers it reads."
