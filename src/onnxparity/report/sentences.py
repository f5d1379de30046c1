"""The few sentences that several files say. Any other stands in the file that says it."""

import sys

from onnxparity.report.statement import Nodes
from onnxparity.wording import count, listing

UNSATURATE = 'quantize with reduce_range=True, or set "session.x64quantprecision" to "1"'


def keep_wide(nodes: Nodes, narrow: str | None = None) -> str:
    """Name every node, since the user must pass them all on."""
    return f"keep {listing(nodes, sys.maxsize)} in float32" + (
        f", with no cast to {narrow} between them" if narrow else ""
    )


def unmeasured(samples: int) -> str:
    return f"The quality leaves out {count(samples, 'sample')} that a side gave no comparable answer to."


def failing_sample(name: str) -> str:
    return f"This was seen on {name}. The samples with the largest error are compared first."


def no_model(reason: object) -> str:
    return f"No model was written: {reason}."
