"""Leaving a module as it was found."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def is_training(module: torch.nn.Module) -> bool:
    return bool(getattr(module, "training", False))  # a frozen TorchScript module has no mode


@contextmanager
def preserved(root: torch.nn.Module, seed: int) -> Iterator[None]:
    """Seed every generator, and afterwards restore them and the module's attributes, modes and buffers.

    Parameters are too large to copy for each run; only an embedding with `max_norm` is known to write to its own.
    """
    modules = list(root.modules())
    attributes = [dict(vars(module)) for module in modules]
    scripted = [each for each in modules if isinstance(each, torch.jit.ScriptModule) and is_training(each)]
    values = [value for own in attributes for value in own.values()]
    containers = [(value, copy.copy(value)) for value in values if isinstance(value, (dict, list, set))]
    tensors = [*root.buffers(), *(value for value in values if isinstance(value, torch.Tensor))]
    tensors += [each.weight for each in modules if isinstance(each, torch.nn.Embedding) and each.max_norm]
    contents = [(each, each.detach().clone()) for each in tensors if not each.is_meta and not each.is_inference()]
    generators = random.getstate(), np.random.get_state()
    try:
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        for module, own in zip(modules, attributes):
            vars(module).clear()
            vars(module).update(own)
        for module in scripted:  # which keeps its mode outside Python
            module.training = True
        for container, content in containers:
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)
        for tensor, before in contents:
            # Through `data`, so that autograd does not see a write.
            if tensor.shape == before.shape and not tensor.is_sparse:
                if not torch.equal(tensor, before):
                    tensor.data.copy_(before)
            else:
                tensor.data = before
