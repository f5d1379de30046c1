"""What a comparison tries, and by what standard."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from onnxparity.accept import Accepted
from onnxparity.errors import UsageError
from onnxparity.limits import DEFAULT_DIAGNOSIS_TIME
from onnxparity.noise.tolerance import Tolerance
from onnxparity.options import Depth, Float16
from onnxparity.quality.scoring import Scoring
from onnxparity.scenarios.decoding import Decoder
from onnxparity.scenarios.text.generation import Generator
from onnxparity.verdict.criteria import Criteria
from onnxparity.wording import listing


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
    command: Literal["compare", "check"] | None = None
    """Set if this is the comparison that the user asked for, whose verdict is announced as soon as it is known."""

    float16: Float16 = "as-written"
    is_one_model: bool = False
    """Whether both sides are one model, with its optimizations off and on, as in `check`."""

    @property
    def criteria(self) -> Criteria:
        return Criteria(self.scoring.requirements, bool(self.tolerance), forbids_nan=self.is_one_model)

    def __post_init__(self) -> None:
        if self.float16 not in get_args(Float16):
            raise UsageError(f"float16 takes {listing(get_args(Float16), last='or')}, not {self.float16!r}")
        if self.search not in get_args(Depth):
            raise UsageError(f"search takes {listing(get_args(Depth), last='or')}, not {self.search!r}")
