"""The `onnxparity` command. It imports numpy and onnx only once there is work, so that `--help` is quick."""

import gc
import io
import os
import signal
import sys
import traceback
from typing import Any, TextIO

from onnxparity import system
from onnxparity.cli.commands import app
from onnxparity.errors import UsageError, is_lack_of_room
from onnxparity.limits import NO_SPINNING
from onnxparity.wording import printable


class _Terminated(BaseException):
    """It unwinds as Ctrl-C does, so that no worker or temporary file stays behind."""


def _terminate(number: int, _: object) -> None:
    for each in system.STOP_SIGNALS:  # a terminal that closes sends two, and the second would cut the unwinding short
        signal.signal(each, signal.SIG_IGN)
    raise _Terminated(number)


class _Outlet(io.FileIO):
    """Drops what nobody reads any more, as after `| head`. The files and the exit code are still wanted."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not system.is_unread(error):
                raise
            return len(data)


def _tolerant(stream: TextIO | Any) -> TextIO | Any:
    """Give a standard stream that outlives its reader, and takes any letter. A name's may be missing from cp1252."""
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    if stream.isatty():  # Windows has a stream of its own for a console
        stream.reconfigure(errors="backslashreplace")
        return stream
    outlet = io.BufferedWriter(_Outlet(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(outlet, stream.encoding, "backslashreplace", line_buffering=True)


def main() -> None:
    for number in system.STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, _terminate)
    sys.stdout, sys.stderr = _tolerant(sys.stdout), _tolerant(sys.stderr)
    if sys.argv[1:2] != ["record"]:  # whose program must get its own environment
        os.environ.update(NO_SPINNING | os.environ)
    # The imports and the graphs make very many objects that all stay, and at the usual pace each is looked at often.
    gc.set_threshold(100_000)
    try:
        app(prog_name="onnxparity", windows_expand_args=False)  # a * in an argument is ours, and names no files
    except _Terminated as signalled:
        sys.exit(128 + signalled.args[0])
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
