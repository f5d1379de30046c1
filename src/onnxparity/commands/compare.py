"""Do two sides agree? If not, where and why?"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from onnxparity.commands.outputs import guarded
from onnxparity.commands.pipeline.accept import Accepted
from onnxparity.commands.pipeline.comparison import Comparison
from onnxparity.commands.pipeline.plan import Plan
from onnxparity.commands.result import FollowUp, Result, conclude
from onnxparity.evidence.metrics.tasks import Scoring
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.findings import BoxLayout, Task
from onnxparity.inputs.samples import Request, pair_up
from onnxparity.limits import DEFAULT_DIAGNOSIS_TIME, DEFAULT_MEMORY, DEFAULT_TIMEOUT
from onnxparity.options import Depth, File, Float16, Metric, Options
from onnxparity.sides.opening import open_sides
from onnxparity.sides.workspace import Workspace


def compare(
    reference: object,
    candidate: object,
    inputs: object = None,
    *,
    app: str | Sequence[str] | None = None,
    outputs: Sequence[str] = (),
    map: Mapping[str, str] | None = None,
    search: Depth = "quick",
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    float16: Float16 = "as-written",
    task: Task | None = None,
    labels: File | ArrayLike = None,
    require: str | Sequence[str] = (),
    metric: Metric | Sequence[Metric] = (),
    boxes: BoxLayout | None = None,
    confidence: float | None = None,
    iou: float | None = None,
    classes: File | Sequence[str] = None,
    preprocess: str | Callable[..., Any] | None = None,
    prompt: str | Sequence[str] = (),
    chat: bool = False,
    tokenizer: File = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    steps: int | None = None,
    feedback: Mapping[str, str] | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    trust: bool = False,
    headers: Mapping[str, str] | None = None,
    ca_cert: File = None,
    budget: float | None = None,
    diagnosis_time: float = DEFAULT_DIAGNOSIS_TIME,
    timeout: float = DEFAULT_TIMEOUT,
    memory: int = DEFAULT_MEMORY,
    html: File = None,
    wav: File = None,
    sample_rate: int = 22050,
    repro: File = None,
    random_weights: bool = False,
    fix: File = None,
    accept: File = None,
) -> Result:
    """Say whether two sides agree and, if they do not, where they part, why, and what to change.

    Args:
        reference: A text such as "model.onnx@ort:opt=none", a path, or a live model or function.
        candidate: The side that should compute the same.
        inputs: A path, a dict of arrays by name, an iterable of such dicts, or a table. By default they are generated.
        app: In place of `inputs`, the command of a Python program that loads the reference. Both sides are then ONNX
            files or folders of them, and are compared on the program's calls and in its own loop.
        outputs: Compare only these outputs.
        map: For an input or output of the reference, the candidate's name.
        search: How hard to look for an input that shows a fault.
        seed: The seed of generated inputs and of the search.
        atol: An absolute tolerance of your own, in place of the measured allowance.
        rtol: A relative tolerance of your own.
        float16: "as-run" leaves out the test in which each float16 result is rounded, as a GPU does.
        task: What the model is for. By default that is guessed.
        labels: A class for each row, as an array or a file, to measure accuracy.
        require: Bounds such as "top1>=0.99", in place of the default ones for the outputs that they measure.
        metric: Your own metrics. Each is `function(reference, candidate, inputs)`, and gives a number for one sample.
        boxes: The layout of detections. By default that is guessed.
        confidence: The score from which your application keeps a detection.
        iou: The overlap above which its non-maximum suppression drops a box.
        classes: The classes' names, as a list or a file with one on each line.
        preprocess: For inputs that are pictures: "imagenet", "unit" (0..1), "raw" (0..255), or a function.
        prompt: One text or several for a language model, in place of `inputs`.
        chat: Whether to put each prompt into the model's chat template.
        tokenizer: A folder or hf:ORG/NAME with the tokenizer or feature extractor for both sides.
        batch_size: How many texts, or rows of a table, make one sample.
        max_length: The number of tokens to which longer texts are cut.
        steps: How many steps to decode, feeding outputs back as inputs. By default 32 for a prompt, and otherwise 1.
        feedback: For an output, the input that it is fed back as. A * matches the same text in both names.
        dims: The sizes of named axes in generated inputs.
        shapes: The shapes of generated inputs.
        ranges: The lowest and the highest value of generated inputs.
        trust: Whether to load pickles, or a model's own code. Either can run anything.
        headers: HTTP headers or gRPC metadata for a server.
        ca_cert: The certificate authority to trust for https:// and grpcs://.
        budget: Seconds after which the search stops.
        diagnosis_time: Seconds after which the look for a failure's cause stops.
        timeout: Seconds after which one run counts as hung.
        memory: The bytes to take beyond a plain run of the sides.
        html: A file to write the report to, as one offline page.
        wav: For text to speech, a folder to write both sides' sound to.
        sample_rate: The sample rate of that sound, in Hz.
        repro: A folder for the smallest models that show each fault, a script and a bug report.
        random_weights: Whether the reproduction has random numbers wherever the fault survives that.
        fix: Where to write the candidate with its faulty regions repaired: a file or, for a folder, a new folder.
        accept: An earlier JSON report, whose findings pass as long as they do not grow.

    Returns:
        The report. Its `ok` says whether the sides agree, and printing it gives the text of the command.

    Raises:
        UsageError: Where the command would exit 2, as for a file that cannot be read.
    """
    options = Options.among(locals())
    tolerance, known = Tolerance.of(atol, rtol), Accepted(accept)
    follow_up = FollowUp.of(options)
    scoring = Scoring.of(options)
    with guarded(options, [reference, candidate], [inputs]), Workspace(timeout, memory) as workspace:
        plan = Plan(search, budget, tolerance, known=known, scoring=scoring, command="compare")
        plan = replace(plan, diagnosis_time=diagnosis_time, float16=float16)
        if app is not None:
            from onnxparity.commands.app.job import compare_under_program

            return compare_under_program(reference, candidate, inputs, options, plan, workspace)
        ours, theirs = open_sides(workspace, reference, candidate, trust=trust, access=options.access)
        samples = pair_up(ours, theirs, Request.of(inputs, options, (ours, theirs)))
        if fix:
            samples.hold()
        return conclude(Comparison(samples, plan.fitted_to(samples, options)), follow_up, workspace)
