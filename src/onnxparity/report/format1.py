"""Knowing a finding of the first release again. Frozen: stored reports hold these very sentences.

Such a finding has no key. It is known by its cause and place and, where two files differ, by its summary. So a new
finding's facts are put into the sentences of that release, whatever the present ones say.
"""

from onnxparity.findings import CAUSES_IN_THE_FILES, Finding
from onnxparity.report.statement import Sentences, say
from onnxparity.wording import listing, quoted

# fmt: off
_SENTENCES: Sentences = {
    "files_differ": lambda changes, more: " ".join(changes + [f"There are {more} more changes."] * bool(more))
        or "The two files compute different functions here.",
    "nodes_replaced": lambda old, new: f"{listing(old)} became {listing(new)}.",
    "nodes_folded": lambda nodes: f"{listing(nodes)} became a constant.",
    "nodes_gone": lambda nodes: f"{listing(nodes)} {'are' if nodes[1:] else 'is'} gone.",
    "nodes_new": lambda nodes: f"{listing(nodes)} {'are' if nodes[1:] else 'is'} new.",
    "opset_changed": "{node} is read under opset {new}, not {old}.".format,
    "attribute_changed": lambda node, name, old, new: f"{node} gains {name}={new}." if old is None
        else f"{node} loses {name}={old}." if new is None else f"{node} has {name}={new}, not {old}.",
    "constant_changed": lambda name, reader, how: f'The constant "{name}"{f" of {reader}" * bool(reader)} {how}.',
    "operands_reordered": "{node} has its operands in another order.".format,
    "operands_changed": lambda node, old, new: f"{node} reads the reference's {quoted(new)}, not {quoted(old)}.",
    "other_sizes": "{node} works out {sizes}, a value that the {role} does not have here.".format,
    "outputs_changed": lambda names: f"The outputs are now {quoted(names)}.",
    "exported_weights_differ": lambda changes: " ".join([*changes, "With the module's weights, the nodes agree."]),
    "exported_weight_changed": 'The graph\'s copy of "{name}" {how}.'.format,
    "folded_weights_changed": lambda names: f"The graph's weights are not those of {quoted(names, 2)}, folded.",
    "other_value": "is {new}, not {old}".format,
    "one_element": "differs in one element, {index}: {new:.6g}, not {old:.6g}".format,
    "many_elements": "differs in {differing:,} of {size:,} elements, by up to {largest:.3g}".format,
    "all_zeros": "is all zeros".format,
    "scaled": lambda factor: "is negated" if factor == -1 else f"is {factor:.12g} times as large",
    "shifted": "is shifted by {amount:.4g}".format,
    "transposed": "has axes {first} and {second} swapped".format,
    "flipped": "is reversed along axis {axis}".format,
    "checker_stops": lambda nodes, message: f"The checker stops{f' at {listing(nodes)}' * bool(nodes)}: {message}.",
    "no_such_operator": "opset {opset} has no operator {op}".format,
    "only_runs_fused":
        "{node} cannot run on its own. The model works only where an optimizer fuses the node away.".format,
    "config_lacks_inputs": lambda path, names: f"In {path}, it does not list the input {quoted(names)}.",
    "config_cannot_batch":
        'In {path}, max_batch_size is set, but "{name}" is {spec}, with no dynamic first axis.'.format,
    "config_unknown_name": 'In {path}, the {kind} "{name}" is not in the model.'.format,
    "config_other_type": 'In {path}, the data_type of "{name}" does not match the model\'s {spec}.'.format,
    "config_other_dims": lambda path, name, dims, batches, spec:
        f'In {path}, "{name}" has dims {dims}{", which leave out the batch axis" * batches}, but is {spec}.',
}
# fmt: on


def identity(finding: Finding) -> tuple[object, ...] | None:
    """Give what the first release knew a finding by; None for a kind of finding that it did not have."""
    nodes = frozenset((*finding.reference_nodes, *finding.candidate_nodes))
    if finding.cause not in CAUSES_IN_THE_FILES:
        return finding.cause, nodes, finding.module, frozenset(finding.passes)
    try:
        summary = say(finding.evidence, sentences=_SENTENCES) if finding.evidence else finding.summary
    except KeyError:
        return None
    return finding.cause, summary, finding.module, nodes if nodes.isdisjoint(summary.split()) else None


def is_same_fault(stored: Finding, found: Finding) -> bool:
    # That release stopped at a wrong declared shape. The checker now goes on, to the node that the shape breaks.
    is_stale_shape = stored.cause == found.cause == "invalid-model" and "Inferred shape and existing" in stored.summary
    nodes = {*stored.reference_nodes, *stored.candidate_nodes}
    is_further_on = is_stale_shape and bool(nodes) and nodes < {*found.reference_nodes, *found.candidate_nodes}
    # It told of each range that clips under `precision`. They are now one finding, at the first.
    is_clipping = stored.summary.startswith("This quantizer clips") and found.cause == "calibration"
    is_same_range = is_clipping and not nodes.isdisjoint((*found.reference_nodes, *found.candidate_nodes))
    return is_further_on or is_same_range or identity(stored) == identity(found)
