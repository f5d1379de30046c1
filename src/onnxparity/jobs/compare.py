"""Do two sides agree? If not, where and why?"""

from dataclasses import replace
from typing import Any

from onnxparity.accept import Accepted
from onnxparity.errors import UsageError
from onnxparity.jobs.conclusion import conclude
from onnxparity.jobs.follow_up import FollowUp
from onnxparity.jobs.outputs import guarded
from onnxparity.jobs.result import Result
from onnxparity.noise.tolerance import Tolerance
from onnxparity.options import Options, with_keywords_of
from onnxparity.pipeline.comparison import Comparison
from onnxparity.pipeline.plan import Plan
from onnxparity.quality.scoring import Scoring
from onnxparity.scenarios.decoding import Decoder
from onnxparity.scenarios.samples import Request, pair_up
from onnxparity.scenarios.text.generation import DEFAULT_STEPS, Generator
from onnxparity.sides.opening import open_sides
from onnxparity.sides.serving.address import Access
from onnxparity.sides.workspace import Workspace


@with_keywords_of("compare")
def compare(reference: object, candidate: object, inputs: object = None, **keywords: Any) -> Result:
    """Say whether two sides agree and, if they do not, where they part, why, and what to change.

    A side is a string such as `"model.onnx@ort:opt=none"`, a path, or a live model. `inputs` is a path, a dict
    of arrays or an iterable of such dicts; without it, inputs are generated. The keywords match the command's
    options. Raises `UsageError` where the command would exit 2.
    """
    options = Options.of("compare", keywords)
    tolerance, known = Tolerance.of(options.atol, options.rtol), Accepted(options.accept)
    follow_up, access = FollowUp.of(options), Access.of(options.headers, options.ca_cert)
    request, feedback, steps = Request.of(inputs, options), options.feedback, options.steps
    scoring = Scoring.of(options)
    with guarded(options, [reference, candidate], [inputs]), Workspace(options.timeout, options.memory) as workspace:
        ours, theirs = open_sides(workspace, reference, candidate, trust=options.trust, access=access)
        samples = pair_up(ours, theirs, request)
        if samples.source == "generated" and (scoring.requirements or scoring.labels is not None):
            raise UsageError("--require and --labels are about your own samples: pass them with --inputs")
        if options.fix:
            samples.hold()
        plan = Plan(options.search, options.budget, tolerance, known=known, scoring=scoring, command="compare")
        plan = replace(plan, diagnosis_time=options.diagnosis_time, float16=options.float16)
        if samples.is_decoded and not feedback:
            plan = replace(
                plan, generator=Generator(samples.language, steps or DEFAULT_STEPS, options.seed, bool(tolerance))
            )
        elif feedback or (steps or 1) > 1:
            plan = replace(plan, decoder=Decoder(samples.pair, feedback or {}, steps or 1))
        plan = replace(plan, scoring=replace(scoring, skips_caches=bool(plan.generator or plan.decoder)))
        return conclude(Comparison(samples, plan), follow_up, workspace)
