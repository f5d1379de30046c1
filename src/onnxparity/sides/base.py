"""What every side can do."""

from abc import ABC, abstractmethod
from pathlib import Path

from onnxparity.tensors.values import Spec, Values


class Side(ABC):
    name: str
    """As the user would type it."""
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    files: tuple[Path, ...] = ()
    """What it was read from, which no output may overwrite."""

    @abstractmethod
    def run(self, feeds: Values) -> Values:
        """Run it exactly as its user would. Raises `RunError` if there is no answer."""

    def version(self) -> str | None:
        return None
