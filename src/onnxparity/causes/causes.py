"""The causes that a faulty region may have, most specific first."""

from collections.abc import Callable

from onnxparity.causes import kernel, precision, rewrite, tie, training_mode, weights
from onnxparity.causes.finding import finding_in
from onnxparity.findings import Finding
from onnxparity.localize.region import Region

_EXPERIMENTS: tuple[Callable[[Region], Finding | None], ...] = (
    training_mode.explain,
    precision.explain,
    weights.explain,
    tie.explain,
    kernel.explain,
    rewrite.explain,
)


def explain(region: Region) -> Finding:
    found = next(filter(None, (experiment(region) for experiment in _EXPERIMENTS)), None)
    return found or finding_in(region, "unexplained", "The sides part here, but no experiment showed why.")
