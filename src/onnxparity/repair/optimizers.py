"""One optimizer on one model, in a worker, so that its crash is a result."""

from collections.abc import Collection
from importlib.metadata import version

from onnxparity import progress
from onnxparity.errors import RunError, UsageError
from onnxparity.graph.load import Model, load_model
from onnxparity.sides.workspace import Workspace
from onnxparity.wording import listing
from onnxparity.workers.process import MissingPackageError

_TOOLS = {"onnxscript": "OnnxScript", "onnxoptimizer": "OnnxOptimizer", "onnxslim": "OnnxSlim", "onnxsim": "OnnxSim"}
_PATIENCE = 10
"""An optimizer gets this many times as long as one run of a model, since it may go over the graph many times."""


class Optimizer:
    """One tool on one model, with the names of its passes."""

    def __init__(self, tool: str, model: Model, workspace: Workspace) -> None:
        if tool not in _TOOLS:
            raise UsageError(f"--with takes {listing(_TOOLS, last='or')}, not {tool!r}")
        self.tool = tool
        self._workspace = workspace
        self._worker = workspace.worker(f"onnxparity.repair.optimizer_tools:{_TOOLS[tool]}", None)
        self._path = workspace.staged(model)
        try:
            ops = list(dict.fromkeys(node.op for node in model.graph.nodes))
            self.passes: list[str] = self._worker.call("passes", _PATIENCE * workspace.timeout, ops=ops)
        except MissingPackageError as error:
            raise UsageError(f"--with {tool} needs {error.package}: pip install {tool}") from error
        except RunError as error:
            raise UsageError(f"cannot list the passes of {self.version}: {error}") from error

    @property
    def version(self) -> str:
        return f"{self.tool} {version(self.tool)}"

    def without(self, skipped: Collection[str]) -> Model:
        """Optimize the model without these passes. Raises `RunError` if the optimizer gives no model."""
        progress.say(f"running {self.tool}" + (f" without {listing(skipped, 2)}" if skipped else ""))
        output = self._workspace.new_path(".onnx")
        patience = _PATIENCE * self._workspace.timeout
        self._worker.call("run", patience, path=str(self._path), output=str(output), skipped=list(skipped))
        try:
            return load_model(output)
        except UsageError as error:
            raise RunError(str(error).replace(str(output), "its output")) from error
