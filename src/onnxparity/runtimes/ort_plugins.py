"""ONNX Runtime's providers that come as a wheel or a library, and are not listed until they are registered."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from onnxparity.errors import UsageError

_WHEELS = ("onnxruntime_ep_{}", "onnxruntime_{}")
_registered: set[Plugin] = set()


class Plugin(NamedTuple):
    name: str
    library: str
    wheel: str | None

    def add_to(self, settings: Any, tuning: dict[str, str]) -> None:
        """Have the sessions of these settings run on the plugin's first device."""
        import onnxruntime

        if not hasattr(onnxruntime, "register_execution_provider_library"):
            raise UsageError(f"onnxruntime {onnxruntime.__version__} takes no plugin providers: upgrade it")
        if self not in _registered:
            try:
                onnxruntime.register_execution_provider_library(self.name, self.library)
            except Exception as error:
                raise UsageError(f"cannot load the provider {self.library}: {error}") from error
            _registered.add(self)
        # A library may name its provider itself. The worker has registered no other.
        devices = [each for each in onnxruntime.get_ep_devices() if each.ep_metadata.get("library_path")]
        if not devices:
            raise UsageError(f"the provider {self.name} finds no device here")
        if self._lacks_backend(tuning):
            tuning = {"backend_path": import_module(str(self.wheel)).get_qnn_htp_path(), **tuning}
        settings.add_provider_for_devices(devices[:1], tuning)

    def script(self, tuning: dict[str, str]) -> list[str]:
        """Write `add_to` as lines of Python."""
        library = f"{self.wheel}.get_library_path()" if self.wheel else repr(self.library)
        backend = f'"backend_path": {self.wheel}.get_qnn_htp_path(), ' if self._lacks_backend(tuning) else ""
        return [
            *([f"import {self.wheel}"] if self.wheel else []),
            'devices = lambda: [each for each in onnxruntime.get_ep_devices() if each.ep_metadata.get("library_path")]',
            f"if not devices():\n    onnxruntime.register_execution_provider_library({self.name!r}, {library})",
            f"settings.add_provider_for_devices(devices()[:1], {{{backend}**{tuning!r}}})",
        ]

    def _lacks_backend(self, tuning: dict[str, str]) -> bool:
        return self.wheel == "onnxruntime_qnn" and not {"backend_path", "backend_type"} & tuning.keys()


def plugin_for(name: str, library: str | None) -> Plugin | None:
    """Find a provider in the library that the user names, or else in an installed wheel of its name."""
    if library:
        return Plugin(name, str(Path(library).resolve()), None)
    for wheel in (each.format(name) for each in _WHEELS if name.isidentifier()):
        if find_spec(wheel) and hasattr(module := import_module(wheel), "get_library_path"):
            return Plugin(module.get_ep_name(), module.get_library_path(), wheel)
    return None
