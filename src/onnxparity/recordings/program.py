"""Having Python programs record themselves, in an environment where this package is not installed."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxparity.errors import UsageError
from onnxparity.recordings import hooks

_PACKAGE = "_onnxparity_recorder"
_SITECUSTOMIZE = f"""\
import os
import sys

from {_PACKAGE}.hooks import start

start()
# This file hides any of the same name that the environment has, which must still run.
here, this = os.path.dirname(__file__), sys.modules.pop("sitecustomize")
sys.path[:] = [each for each in sys.path if each != here]
try:
    import sitecustomize
except ImportError as error:
    sys.modules["sitecustomize"] = this
    if error.name != "sitecustomize":
        raise
"""


def recording_variables(settings: dict[str, Any], scratch: Path) -> dict[str, str]:
    """Give the environment variables under which each Python process starts a `Recorder` with these settings."""
    (scratch / _PACKAGE).mkdir(parents=True)
    for name in ("__init__.py", "hooks.py", "writer.py"):
        shutil.copyfile(Path(__file__).with_name(name), scratch / _PACKAGE / name)
    (scratch / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    (scratch / "settings.json").write_text(json.dumps(settings))
    path = os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, hooks.SETTINGS: str(scratch / "settings.json")}


def cannot_start(command: Sequence[str], error: OSError) -> UsageError:
    return UsageError(f"cannot run {command[0]}: {error.strerror}. The command runs with no shell")


def nothing_recorded(skipped: dict[str, str]) -> str:
    if skipped:
        return "no call could be recorded: " + "; ".join(f"of {model}, as {why}" for model, why in skipped.items())
    return (
        "the program made no call to ONNX Runtime that could be seen. It must use the Python package onnxruntime, "
        "and keep the PYTHONPATH that it is given: add to that, and do not start Python with -I, -E or -S"
    )
