"""The `onnxparity` command. It imports numpy and onnx only once there is work, so that `--help` is quick."""

import os
import signal
import sys
import traceback

from onnxparity.cli.commands import app
from onnxparity.errors import UsageError
from onnxparity.limits import NO_SPINNING
from onnxparity.wording import printable


class _Terminated(BaseException):
    """It unwinds as Ctrl-C does, so that no worker or temporary file stays behind."""


def _terminate(*_: object) -> None:
    raise _Terminated


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    os.environ.update(NO_SPINNING | os.environ)
    try:
        app(prog_name="onnxparity")
    except _Terminated:
        sys.exit(128 + signal.SIGTERM)
    except UsageError as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2)
    except Exception:
        # Python would exit 1, which a script would take for a verdict.
        traceback.print_exc()
        print("error: this is a bug in onnxparity, not a result about your model", file=sys.stderr)
        sys.exit(2)
