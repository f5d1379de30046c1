"""The `onnxparity` command. It imports numpy and onnx only once there is work, so that `--help` is quick."""

import signal
import sys

from onnxparity.cli.commands import app
from onnxparity.errors import UsageError
from onnxparity.wording import printable


def main() -> None:
    # Unwind as for Ctrl-C, so that no worker or temporary file stays behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="onnxparity")
    except UsageError as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        sys.exit(2)
