"""What is known about one trial."""

from collections.abc import Callable
from dataclasses import dataclass, field

from onnxparity.findings import Finding, Gap, Verdict
from onnxparity.localize.replay_result import ReplayResult
from onnxparity.report.headline import headline
from onnxparity.trial import Trial


@dataclass
class Diagnosis:
    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    outputs: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    headline: str | None = None
    """Where the outputs' errors do not tell the story."""
    replayed: ReplayResult | None = None
    trial: Trial | None = None
    """The one on which the findings show."""
    trigger: str | None = None
    """What its input is, if the user did not supply it."""
    is_rounding: bool = False
    """Whether rounding alone fails the outputs, by the ceiling or by the user's tolerance."""

    @property
    def summary(self) -> str:
        return self.headline or headline(self.verdict, self.outputs)

    @property
    def agrees(self) -> bool:
        return self.verdict in ("identical", "equivalent")


Diagnose = Callable[[Trial], Diagnosis]
