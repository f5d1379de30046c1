"""Making a module's random operations give the numbers that the graph's random nodes were given."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

_NORMAL = ("normal", "normal_", "randn", "randn_like")
_UNIFORM = ("bernoulli", "rand", "rand_like", "uniform_")
"""`bernoulli_` is left out: dropout uses it, and that is training mode."""


class FixedDraws(TorchDispatchMode):
    """Replaces the result of each random operation. It works below Python, so it reaches TorchScript too."""

    def __init__(self, draws: list[list[Any]]) -> None:
        super().__init__()
        self._draws = draws
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name not in _NORMAL + _UNIFORM:
            return result
        normal, uniform = self._draws[self.count % len(self._draws)]
        self.count += 1
        pool = np.resize(normal if name in _NORMAL else uniform, tuple(result.shape))
        numbers = torch.from_numpy(pool.astype(np.float32)).to(result.device)
        given = {**dict(zip((each.name for each in func._schema.arguments), args)), **(kwargs or {})}
        if name == "bernoulli":
            return result.copy_(numbers < given.get("p", args[0]))
        low = given.get("mean", given.get("from", 0))
        return result.copy_(low + numbers * (given.get("std", 1) if name in _NORMAL else given.get("to", 1) - low))
