"""The `onnxparity` command. It imports numpy and onnx only once there is work, so that `--help` is quick."""

import gc
import io
import os
import signal
import sys
import traceback

from onnxparity import system
from onnxparity.cli.commands import app
from onnxparity.errors import UsageError, is_lack_of_room
from onnxparity.limits import NO_SPINNING
from onnxparity.wording import printable


class _Terminated(BaseException):
    """It unwinds as Ctrl-C does, so that no worker or temporary file stays behind."""


def _terminate(*_: object) -> None:
    raise _Terminated


def main() -> None:
    signal.signal(system.STOP_SIGNAL, _terminate)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # its encoding may lack a name's letters, as cp1252 lacks Chinese
            stream.reconfigure(errors="backslashreplace")
    os.environ.update(NO_SPINNING | os.environ)
    # The imports and the graphs make very many objects that all stay, and at the usual pace each is looked at often.
    gc.set_threshold(100_000)
    try:
        app(prog_name="onnxparity", windows_expand_args=False)  # a * in an argument is ours, and names no files
    except _Terminated:
        sys.exit(128 + system.STOP_SIGNAL)
    except UsageError as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2)
    except Exception as error:
        if is_lack_of_room(error):  # every file that we open has its own message
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries again as it exits
            print(f"error: cannot write to standard output: {error.args[1]}", file=sys.stderr)
            sys.exit(2)
        # Python would exit 1, which a script would take for a verdict.
        traceback.print_exc()
        print("error: this is a bug in onnxparity, not a result about your model", file=sys.stderr)
        sys.exit(2)
