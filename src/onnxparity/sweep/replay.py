"""The `compare` command that shows one item of a sweep again."""

import os
import shlex
from pathlib import Path

from onnxparity.errors import UsageError
from onnxparity.inputs.load import save_sample
from onnxparity.limits import DEFAULT_TIMEOUT
from onnxparity.sides.serving.address import without_credentials
from onnxparity.sweep.items import Item
from onnxparity.sweep.judging import Plan


def replay_command(item: Item, plan: Plan) -> str | None:
    """A sample that has no file of its own is saved; None if it cannot be."""
    inputs, settings = item.inputs, plan.settings
    try:
        if isinstance(inputs, dict):
            inputs = item.name if Path(item.name).exists() else str(save_sample(inputs, None, ()))
    except UsageError:
        return None
    options = [
        ("--inputs", inputs, None),
        ("--outputs", ",".join(settings.outputs), ""),
        ("--map", ",".join(map("=".join, settings.map.items())), ""),
        ("--search", settings.search, "quick"),
        ("--seed", settings.seed, 0),
        ("--atol", settings.atol, None),
        ("--rtol", settings.rtol, None),
        ("--timeout", plan.timeout, DEFAULT_TIMEOUT),
        ("--ca-cert", plan.ca_cert, None),
    ]
    words = [*map(without_credentials, item.sides), *(["--trust"] if plan.trust else [])]
    words += [word for flag, value, default in options if value != default for word in (flag, str(value))]
    return shlex.join(["onnxparity", "compare", *(word.removeprefix(f"{Path.cwd()}{os.sep}") for word in words)])
