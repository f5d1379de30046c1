"""What a comparison tries and by what standard, and one of the user's samples as it is run and measured by that."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import heappop, heappush
from typing import Literal, get_args

from onnxparity.commands.pipeline.accept import Accepted
from onnxparity.errors import UsageError
from onnxparity.evidence.as_written import as_written
from onnxparity.evidence.metrics.measuring import Measurement, measure
from onnxparity.evidence.metrics.orders import word_errors
from onnxparity.evidence.metrics.tasks import Scoring, class_names_of
from onnxparity.evidence.rounding.allowance import Tolerance
from onnxparity.findings import Generated
from onnxparity.graph.precision import has_float16
from onnxparity.inputs.decoding import Decoder
from onnxparity.inputs.samples import Samples
from onnxparity.inputs.text.feeds import LOGITS
from onnxparity.inputs.text.generation import DEFAULT_STEPS, Decoding, Generator, error_of
from onnxparity.inputs.text.prompts import Language
from onnxparity.limits import DEFAULT_DIAGNOSIS_TIME, MAX_VERIFIED_BYTES
from onnxparity.options import Depth, Float16, Options
from onnxparity.runtimes.reference import Reference
from onnxparity.sides.trial import Trial
from onnxparity.tensors.distance import signals_of
from onnxparity.tensors.values import flatten
from onnxparity.verdict.record import Criteria
from onnxparity.wording import listing

_MOST_SORTED = 256
"""Trials that wait to be judged. It bounds the memory where the samples are tiny."""


@dataclass(frozen=True)
class Plan:
    search: Depth
    budget: float | None = None
    """Seconds for the search."""
    tolerance: Tolerance | None = None
    decoder: Decoder | None = None
    known: Accepted = field(default_factory=Accepted)
    scoring: Scoring = field(default_factory=Scoring)
    explains: bool = True
    """Whether a failure is explained. The test of a fix needs only the verdict."""
    is_one_of_many: bool = False
    """Whether it is one sample of a sweep, which judges its samples together and tests no batches."""
    generator: Generator | None = None
    """For samples that are prompts."""
    diagnosis_time: float = DEFAULT_DIAGNOSIS_TIME
    command: Literal["compare", "check", "rank"] | None = None
    """Set if this is the comparison that the user asked for, whose verdict is announced as soon as it is known."""

    float16: Float16 = "as-written"
    is_one_model: bool = False
    """Whether both sides are one model, with its optimizations off and on, as in `check`."""
    is_of_calls: bool = False
    """Whether the samples are a program's calls. Those are many, and the first that fails is wanted."""
    states: frozenset[str] = frozenset()
    """The outputs that the program feeds back."""

    @property
    def criteria(self) -> Criteria:
        return Criteria(self.scoring.requirements, bool(self.tolerance), self.is_one_model, self.states)

    def fitted_to(self, samples: Samples, options: Options) -> "Plan":
        """Add what depends on the sides: how they are decoded, and the names of their classes."""
        if samples.source == "generated" and (self.scoring.requirements or self.scoring.labels is not None):
            raise UsageError("--require and --labels are about your own samples: pass them with --inputs")
        generator = decoder = None
        if samples.is_decoded and not options.feedback:
            generator = Generator(samples.language, options.steps or DEFAULT_STEPS, options.seed, bool(self.tolerance))
        elif options.feedback or (options.steps or 1) > 1:
            decoder = Decoder(samples.pair, options.feedback or {}, options.steps or 1)
        names = partial(class_names_of, samples.pair.sides)
        scoring = replace(self.scoring, skips_caches=bool(generator or decoder), stated_class_names=names)
        return replace(self, generator=generator, decoder=decoder, scoring=scoring)

    def __post_init__(self) -> None:
        if self.float16 not in get_args(Float16):
            raise UsageError(f"float16 takes {listing(get_args(Float16), last='or')}, not {self.float16!r}")
        if self.search not in get_args(Depth):
            raise UsageError(f"search takes {listing(get_args(Depth), last='or')}, not {self.search!r}")


@dataclass(frozen=True)
class Given:
    number: int
    """Counted from 1."""
    trial: Trial
    decoded: Decoding | None
    """If it is a prompt."""
    measurement: Measurement | None
    written: Trial | None
    """The trial with its float16 as it is written."""
    written_measurement: Measurement | None

    @classmethod
    def of(cls, number: int, trial: Trial, plan: Plan, *, with_metrics: bool) -> "Given":
        """Measure a sample. A prompt is decoded for that, and measured over all its steps."""
        decoded = Decoding(plan.generator, trial).run() if plan.generator and error_of(trial) < math.inf else None
        whole = decoded.as_one_trial() if decoded else trial
        written, written_measurement = twin_of(trial, plan), None
        if written:
            all_steps = twin_of(decoded.at_once(), plan) if decoded else None
            written_measurement = measure(all_steps or written, plan.scoring)
        measurement = measure(whole, plan.scoring, with_metrics=with_metrics)
        return cls(number, trial, decoded, measurement, written, written_measurement)

    def add_word_errors(self, generated: Generated | None, language: Language) -> None:
        """Measure the candidate's transcript against the reference's. Without a decoder, the logits are read as CTC."""
        for trial, measurement in ((self.trial, self.measurement), (self.written, self.written_measurement)):
            if not (trial and measurement and LOGITS in measurement):
                continue
            if generated:
                ours, theirs = generated.reference, generated.candidate
            elif language.reads_ctc and not self.decoded:
                ours, theirs = (language.transcript_of(run.outputs[LOGITS]) for run in trial.runs)
            else:
                continue
            measurement[LOGITS].sums["wer"] = word_errors(ours, theirs)
            measurement[LOGITS].metrics |= {"wer"}


def twin_of(trial: Trial, plan: Plan) -> Trial | None:
    """Run a trial with its float16 as it is written; None if that is not asked for, or is how it has run."""
    if plan.float16 == "as-run" or trial.has_failed() or not hides_float16(trial, is_one_model=plan.is_one_model):
        return None
    return as_written(trial, is_one_model=plan.is_one_model)


def worst_first(items: Iterable[Given]) -> Iterator[Given]:
    """Yield the samples by their falling error, as many at a time as can be held. One that fails comes at once."""
    waiting: list[tuple[float, int, Given]] = []
    held = 0
    for number, item in enumerate(items):
        if (trial := item.trial).has_failed():
            yield item
            continue
        expected, actual = flatten(trial.reference.outputs), flatten(trial.candidate.outputs)
        errors = (signal.error_to_spread for signal in signals_of(expected, actual, trial.padding).values())
        heappush(waiting, (-max(errors, default=0.0), number, item))
        held += sum(each.nbytes for values in (flatten(trial.sample), expected, actual) for each in values.values())
        if held > MAX_VERIFIED_BYTES or len(waiting) == _MOST_SORTED:
            held = 0
            while waiting:  # a trial is let go once it is judged, since it then holds its inner values
                yield heappop(waiting)[-1]
    while waiting:
        yield heappop(waiting)[-1]


def hides_float16(trial: Trial, *, is_one_model: bool = False) -> bool:
    """Say whether the candidate computes in float16 on a runtime that may not round it, and the reference can tell.

    `is_one_model` says that the reference is the same file, whose run in float32 is the standard.
    """
    ours, theirs = (side.onnx for side in trial.pair.sides)
    if not theirs or isinstance(theirs.engine.runtime, Reference) or not has_float16(theirs.graph):
        return False
    return is_one_model or not (ours and ours.graph is theirs.graph)
