"""What is known about one trial."""

from collections.abc import Callable
from dataclasses import dataclass, field

from onnxparity.findings import Finding, Gap, Verdict
from onnxparity.locate.survey import Survey
from onnxparity.trial.trial import Trial


@dataclass
class Diagnosis:
    verdict: Verdict
    findings: list[Finding] = field(default_factory=list)
    outputs: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    headline: str | None = None
    """Where the outputs' errors do not tell the story."""
    survey: Survey | None = None
    is_over_budget: bool = False
    """Whether rounding alone takes the outputs past the user's own tolerance."""

    @property
    def agrees(self) -> bool:
        return self.verdict in ("identical", "equivalent")


Diagnose = Callable[[Trial], Diagnosis]
