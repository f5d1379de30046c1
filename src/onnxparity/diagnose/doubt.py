"""Differences on a generated input that say more about the input than about the sides.

The reference accepted it, but runtimes differ in what they reject, and the specification is silent on invalid inputs.
"""

import numpy as np

from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.explain.precision import is_clamped_mask, is_clipped
from onnxparity.graph.node import Node
from onnxparity.locate.faults import Fault
from onnxparity.trial.run import GraphRun
from onnxparity.trial.trial import Trial


def doubt_about_input(trial: Trial, diagnosis: Diagnosis) -> str | None:
    if trial.given or not diagnosis.findings or diagnosis.findings[0].cause != "runtime-kernel":
        return None
    for run in trial.runs:
        if run.failure and run.failure.how == "raised" and not run.failure.loading:
            return f"the {run.role} rejects it ({run.failure})"
    windows = (node for run in trial.graph_runs[:1] for node in run.graph.nodes if _window_does_not_fit(run, node))
    return next((f"it is smaller than the window of {node}" for node in windows), None)


def excused_on_made_up_input(faults: list[Fault]) -> tuple[list[Fault], str]:
    """The faults that only such an input brings out, and how they differ."""
    # A range that was calibrated on real inputs is bound to clip made-up ones, and what follows is then moot.
    if any(is_clipped(fault.region) for fault in faults):
        return faults, "by clipping to a calibrated range"
    return [fault for fault in faults if is_clamped_mask(fault.region)], "in wholly masked rows: the mask is clamped"


def _window_does_not_fit(run: GraphRun, node: Node) -> bool:
    kernel, value = node.attributes.get("kernel_shape"), run.glance.values.get(node.inputs[0]) if node.inputs else None
    if (
        not kernel
        or "Transpose" in node.op
        or getattr(value, "ndim", 0) != len(kernel) + 2
        or b"SAME" in node.attributes.get("auto_pad", b"")
    ):
        return False
    reach = (np.array(kernel) - 1) * node.attributes.get("dilations", 1) + 1
    padding = np.reshape(node.attributes.get("pads", [0] * 2 * len(kernel)), (2, -1)).sum(axis=0)
    return bool((run.glance.values[node.inputs[0]].shape[2:] + padding < reach).any())
