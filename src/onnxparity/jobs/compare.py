"""Do two sides agree? If not, where and why?"""

from collections.abc import Mapping, Sequence

from onnxparity.accept import Accepted
from onnxparity.jobs.follow_up import File, FollowUp
from onnxparity.jobs.result import Result, result_of
from onnxparity.limits import DEFAULT_MEMORY, DEFAULT_TIMEOUT
from onnxparity.pipeline import Comparison, Plan
from onnxparity.scenarios.decoding import Decoder
from onnxparity.scenarios.generate import Hints
from onnxparity.scenarios.load import files_of
from onnxparity.scenarios.samples import Request, Samples
from onnxparity.scenarios.search import Depth
from onnxparity.sides.opening import open_sides
from onnxparity.sides.serving.address import Access
from onnxparity.sides.workspace import Workspace
from onnxparity.verdict.tolerance import Tolerance


def compare(
    reference: object,
    candidate: object,
    inputs: object = None,
    *,
    outputs: Sequence[str] = (),
    map: Mapping[str, str] | None = None,
    search: Depth = "quick",
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    feedback: Mapping[str, str] | None = None,
    steps: int = 1,
    trust: bool = False,
    headers: Mapping[str, str] | None = None,
    ca_cert: File = None,
    budget: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    memory: int = DEFAULT_MEMORY,
    accept: File = None,
    html: File = None,
    repro: File = None,
    random_weights: bool = False,
    fix: File = None,
) -> Result:
    """Say whether two sides agree and, if they do not, where they part, why, and what to change.

    A side is a string such as `"model.onnx@ort:opt=none"`, a path, or a live model. `inputs` is a path, a dict
    of arrays or an iterable of such dicts; without it, inputs are generated. The keywords match the command's
    options. Raises `UsageError` where the command would exit 2.
    """
    tolerance, known, follow_up = (
        Tolerance.of(atol, rtol),
        Accepted(accept),
        FollowUp.of(html, repro, fix, random_weights),
    )
    chosen = [outputs] if isinstance(outputs, str) else outputs
    request = Request(inputs, Hints.of(dims, shapes, ranges), seed, map or {}, chosen)
    with Workspace(timeout, memory) as workspace:
        ours, theirs = open_sides(workspace, reference, candidate, trust=trust, access=Access.of(headers, ca_cert))
        follow_up.check([*ours.files, *theirs.files, *files_of(inputs), *known.files])
        samples = Samples(ours, theirs, request, []).prepare()
        if fix:
            samples.hold()
        decoder = Decoder(samples.pair, feedback or {}, steps) if feedback or steps > 1 else None
        comparison = Comparison(samples, Plan(search, budget, tolerance, decoder, known))
        diagnosis = comparison.run()
        comparison.verify(diagnosis)
        result = result_of(comparison, diagnosis)
        follow_up.complete(result, comparison, diagnosis, workspace)
    return result
