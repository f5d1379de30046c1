"""Every hypothesis in this package, in the order in which they are asked."""

import pkgutil
from importlib import import_module

from onnxparity import causes
from onnxparity.causes.problem import Hypothesis

_ORDER = """
    non_finite float16 fused pytorch.hidden_state nondeterminism device positions pytorch.ignored attention
    training_mode pytorch.statistics pytorch.exported_weights misquantized precision weights foreign.weights
    foreign.splits foreign.departures lengths tie swapped pytorch.module_mode pytorch.randomness pytorch.frozen
    optimization calibration foreign.grids rounding invalid_model kernel rewrite pytorch.mistranslation
    pytorch.fresh_export foreign.conversion foreign.crash batch_dependence preprocessing.cause unexplained
""".split()  # noqa: SIM905
"""The most specific comes first, since the first answer wins. A file that is not listed is asked before all these."""


def _hypotheses() -> list[Hypothesis]:
    found = [each.name for each in pkgutil.walk_packages(causes.__path__, "onnxparity.causes.")]
    names = [name.removeprefix("onnxparity.causes.") for name in found]
    unlisted = [name for name in names if name not in (*_ORDER, "diagnose", "registry")]
    modules = [import_module(f"onnxparity.causes.{name}") for name in (*unlisted, *_ORDER)]
    return [each for module in modules for each in vars(module).values() if isinstance(each, Hypothesis)]


HYPOTHESES = _hypotheses()
