"""From a script, a file or a live object to the probe that answers a side's requests."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from onnxparity.errors import UsageError
from onnxparity.formats import extra_for, format_of, formats
from onnxparity.formats.function import FunctionProbe
from onnxparity.formats.probe import Probe
from onnxparity.scripts import Script, users_error, watching


class Builder:
    """Makes the user's object in a worker, and hands every later request to its probe."""

    _probe: Any = None

    def build(self, path: str, function: str) -> list[str]:
        """Gives the files that the script has read."""
        read: set[str] = set()
        try:
            with watching(lambda file: read.add(str(file.absolute()))):
                script = Script(Path(path))
                builder = script.function(function)
                self._running = ExitStack()  # for good, as the process is this script's alone
                self._running.enter_context(script.running())
                with users_error(Path(path)):
                    built = builder()
        except UsageError as error:  # a missing framework goes back as such, so that the caller can name our extra
            if isinstance(error.__cause__, ModuleNotFoundError) and extra_for(error.__cause__.name):
                raise error.__cause__ from None
            raise
        if not is_runnable(built):
            raise UsageError(f"{function}() returned {type(built).__name__}, not a model or a function")
        self._probe = probe_of(built)
        return list(read)

    def load(self, path: str, trust: bool, options: dict[str, str]) -> None:
        format = format_of(Path(path))
        assert format
        loaded = format.load(path, trust, **options)
        if not (isinstance(loaded, Probe) or is_runnable(loaded)):
            raise UsageError(f"it holds a {type(loaded).__name__}, not a model")
        self._probe = loaded if isinstance(loaded, Probe) else probe_of(loaded)

    def load_pretrained(self, path: str, trust: bool) -> None:
        from onnxparity.formats.pytorch.pretrained import PretrainedProbe, load_pretrained

        self._probe = PretrainedProbe(load_pretrained(path, trust))

    def __getattr__(self, request: str) -> Any:
        return getattr(self._probe, request)


def is_runnable(program: object) -> bool:
    is_function = callable(program) and not isinstance(program, type)
    return is_function or any(each.claims and each.claims(program) for each in formats())


def probe_of(program: Any) -> Any:
    """The first format to claim a model gets it. So Keras has its own, which on one backend are PyTorch modules too."""
    probes = (each.probe for each in formats() if each.probe and each.claims and each.claims(program))
    return next(probes, FunctionProbe)(program)
