"""What a comparison of two sides' inner values offers, whatever kinds of side they are."""

from abc import ABC, abstractmethod

from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.ruler import Ruler
from onnxparity.findings import Finding
from onnxparity.limits import MAX_SUSPECTS
from onnxparity.locate.survey import Survey
from onnxparity.trial.trial import Trial


class Comparison(ABC):
    def __init__(self, trial: Trial, ruler: Ruler, survey: Survey, diagnosis: Diagnosis) -> None:
        self.trial = trial
        self.ruler = ruler
        self.survey = survey
        self.notes = diagnosis.notes
        self.is_explained = False
        """Whether the findings account for the whole difference."""
        diagnosis.survey = survey
        if not survey.complete:
            self.notes.append(f"The comparison stopped after {MAX_SUSPECTS} regions that differ; there may be more.")

    @abstractmethod
    def findings(self) -> list[Finding]:
        """One for each independent fault whose error reaches an output."""

    def flip(self) -> Finding | None:
        """Where every region agrees: a discrete choice that rounding sends two ways."""
        return None

    @abstractmethod
    def last_resort(self) -> list[Finding]:
        """Where nothing else explains why the outputs differ."""
