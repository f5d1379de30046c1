"""One of the user's samples, run on both sides and measured, before it is judged."""

import math
from dataclasses import dataclass

from onnxparity.evidence.as_written import as_written, hides_float16
from onnxparity.pipeline.plan import Plan
from onnxparity.quality.measuring import Measurement, measure
from onnxparity.scenarios.text.generation import Decoding, error_of
from onnxparity.trial import Trial


@dataclass(frozen=True)
class Given:
    number: int
    """Counted from 1."""
    trial: Trial
    decoded: Decoding | None
    """If it is a prompt."""
    whole: Trial
    """The trial or, for a prompt, all its steps as one."""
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
        return cls(number, trial, decoded, whole, measurement, written, written_measurement)


def twin_of(trial: Trial, plan: Plan) -> Trial | None:
    """Run a trial with its float16 as it is written; None if that is not asked for, or is how it has run."""
    if plan.float16 == "as-run" or trial.has_failed() or not hides_float16(trial, is_one_model=plan.is_one_model):
        return None
    return as_written(trial, is_one_model=plan.is_one_model)
