"""A side that shows only its outputs is met once the other's input or outputs are changed in a usual way."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from pathlib import Path

import numpy as np

from onnxparity import policy
from onnxparity.causes.explanation import Explanation
from onnxparity.causes.preprocessing.changes import Step, channel_axis, evaluate, line_of
from onnxparity.causes.preprocessing.search import Arrays, Fit, Picture, Pixels, Search, Space
from onnxparity.causes.problem import Problem, has_no_finding, hypothesis, is_beyond_rounding
from onnxparity.evidence.examine import passes
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.findings import Role, Statement, other_role
from onnxparity.inputs.pictures import read_picture
from onnxparity.report.statement import Text, statement
from onnxparity.sides.adapted import Adapted
from onnxparity.sides.side import Run
from onnxparity.sides.trial import Pair
from onnxparity.tensors.distance import identical
from onnxparity.tensors.values import Array, Values, cast, holds_floats
from onnxparity.wording import listing, quoted

_MOST_RECORDED = 4
"""Of the values in which two recordings differ, that are tried. Inputs come first, and each try is a search."""
_NEARLY = 0.1
"""A change that leaves no more than this share of the error is worth telling of, though it confirms nothing."""


@hypothesis("preprocessing", has_no_finding, is_beyond_rounding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """Look for preprocessing where nothing else explains a difference, and no region can."""
    trial = problem.trial
    if not problem.samples or trial.origin or problem.experiments.regions():
        return found
    if not all(isinstance(value, np.ndarray) for run in trial.runs for value in run.outputs.values()):
        return found
    runnable = [run for run in reversed(trial.runs) if not run.side.recording]
    explanation = _with_a_model(problem, runnable[0]) if runnable else _between_recordings(problem)
    return [explanation] if explanation else []


def _with_a_model(problem: Problem, run: Run) -> Explanation | None:
    trial = problem.trial
    arrays = {name: value for name in run.inputs if isinstance(value := trial.sample[name], np.ndarray)}
    name = max(arrays, key=lambda each: (holds_floats(arrays[each]), arrays[each].size), default="")
    mask = next((each for each in arrays if "mask" in each.lower() and each != name), None)

    def model(array: Array) -> Arrays | None:
        again = run if array is given else run.rerun(trial.sample | {name: array})
        return None if again.failure else again.outputs

    given = arrays.get(name, np.empty(()))
    search, nearest = Search(model, run.outputs, trial.other(run).outputs, arrays.get(mask or "")), None
    for space in _spaces(given, _picture_of(problem)):
        for fit in search.fits(space):
            if not fit.error < policy.MOST * search.error_as_given or search.is_chance(fit):
                continue
            change = _Correction(fit, space, run.role, name, mask)
            if passes(change.applied(trial.pair).run(trial.sample), problem.tolerance):
                found = Explanation("preprocessing", prepared_differently(change.needs()), change.advice())
                return replace(found, code=change.code(), fixes=[change.applied])
            if not fit.fitted and fit.error < (
                nearest.fit.error if nearest else _NEARLY * min(search.error_as_given, 1)
            ):
                nearest = change
    if other_inputs := _recorded_otherwise(problem, run):
        return Explanation("unexplained", recorded_on_other_inputs(other_inputs))
    share = nearest.fit.error / min(search.error_as_given, 1) if nearest else 1
    return Explanation("unexplained", nearly_preprocessing(nearest.needs(), share)) if nearest else None


def _between_recordings(problem: Problem) -> Explanation | None:
    """Find a value that one recording has in another form. Nothing tells their inputs from their outputs."""
    ours, theirs = (run.outputs for run in problem.trial.runs)
    for name in [each for each in problem.failing if each in ours][:_MOST_RECORDED]:
        search = Search(partial(_as_output, name), theirs, {name: ours[name]}, None)
        space = next(_spaces(theirs[name], None))
        for fit in search.fits(space):
            change = _Correction(fit, space, "candidate", name, None, kinds=("value", "value"))
            have = change.after({name: space.array(fit.of_input)}, {})
            wanted = change.after({name: ours[name]}, {}, of_wanted=True)
            if Allowance.assumed(wanted).admits(have) and not search.is_chance(fit):
                others = [each for each in problem.failing if each != name]
                shown = recorded_differently(name, change.needs(), others)
                return Explanation("preprocessing", shown, change.advice(), code=change.code())
    return None


def _as_output(name: str, array: Array) -> Arrays:
    return {name: array}


def _spaces(given: Array, picture: Path | None) -> Iterator[Space]:
    axis = channel_axis(given.shape) if given.size and (holds_floats(given) or given.dtype == np.uint8) else None
    if axis and picture and holds_floats(given):
        yield Picture(given, axis, read_picture(picture))
    yield Pixels(given, axis) if axis else Space(given)


def _picture_of(problem: Problem) -> Path | None:
    """Find the picture that the sample was made from. It matters only if the other side did not get that sample."""
    samples = problem.samples
    is_pictured = samples and samples.request.preprocess and samples.recordings and samples.files.names
    return Path(samples.files.names[-1]) if samples and is_pictured else None


def _recorded_otherwise(problem: Problem, run: Run) -> list[str]:
    """List the inputs that a recording holds other values of, if the sides agree on those."""
    trial = problem.trial
    recording = trial.other(run).side.recording
    recorded = recording.inputs if recording else {}
    names = [name for name, value in recorded.items() if not identical({name: value}, {name: trial.sample.get(name)})]
    return names if names and passes(trial.pair.run(trial.sample | recorded), problem.tolerance) else []


@dataclass(frozen=True)
class _Correction:
    """A fit, as a change to one side and in words. Values go by the reference's names."""

    fit: Fit
    space: Space
    role: Role
    input: str
    mask: str | None
    kinds: tuple[str, str] = ("input", "output")

    def before(self, sample: Values) -> Values:
        given = sample[self.input]
        changed = evaluate(line_of(self.fit.of_input), x=given, picture=self.space.picture)
        return sample | {self.input: np.ascontiguousarray(cast(changed, given.dtype))}

    def after(self, outputs: Values, sample: Values, *, of_wanted: bool = False) -> Values:
        steps, mask = self.fit.of_wanted if of_wanted else self.fit.of_outputs, sample.get(self.mask or "")
        changed = {name: evaluate(line_of(steps[name]), x=outputs[name], mask=mask) for name in steps}
        return outputs | {name: cast(array, outputs[name].dtype) for name, array in changed.items()}

    def applied(self, pair: Pair) -> Pair:
        """Give the pair with these lines run around its sides."""
        roles = {role for role, _, _, steps in self._parts() if steps is not self.fit.of_input}
        for role, side in pair.by_role.items():
            before = self.before if role == self.role and self.fit.of_input else None
            after: Callable[[Values, Values], Values] = partial(self.after, of_wanted=role != self.role)
            if before or role in roles:
                pair = pair.with_side(role, Adapted.of(side, before, after if role in roles else None))
        return pair

    def _parts(self) -> list[tuple[Role, str, str, tuple[Step, ...]]]:
        """List each value that changes: whose it is, its kind, its name, and the steps."""
        fit, (first, second) = self.fit, self.kinds
        parts = [(self.role, first, self.input, fit.of_input)]
        parts += [(self.role, second, name, steps) for name, steps in fit.of_outputs.items()]
        parts += [(other_role(self.role), second, name, steps) for name, steps in fit.of_wanted.items()]
        return [part for part in parts if line_of(part[3])]

    def needs(self) -> list[Statement]:
        return [
            value_needs(role, kind, name, self.fit.told if steps is self.fit.of_input else _told(steps))
            for role, kind, name, steps in self._parts()
        ]

    def advice(self) -> str:
        meanings = [meaning(variable, role, name) for variable, (role, _, name, _) in self._variables()]
        meanings += [meaning(each, self.role, self.mask or "") for each in ("picture", "mask") if each in self._text()]
        return run_these_lines(meanings)

    def code(self) -> list[str]:
        return [re.sub(r"\bx\b", variable, line_of(part[3])) for variable, part in self._variables()]

    def _variables(self) -> Iterator[tuple[str, tuple[Role, str, str, tuple[Step, ...]]]]:
        return zip(chain("xyz", map("x{}".format, count(4))), self._parts(), strict=False)

    def _text(self) -> str:
        return "".join(self.code())


def _told(steps: tuple[Step, ...]) -> list[Statement]:
    return [each.told for each in steps if each.code]


# What the report says


@statement
def value_needs(role: Role, kind: str, name: str, steps: Sequence[Text]) -> str:
    return f'The {role}\'s {kind} "{name}" needs{":" if len(steps) > 1 else ""} {"; ".join(map(str, steps))}.'


@statement
def prepared_differently(needs: Sequence[Text]) -> str:
    return f"{' '.join(map(str, needs))} The sides then agree."


@statement
def recorded_differently(name: str, needs: Sequence[Text], others: Iterable[str]) -> str:
    rest = f" If that is an input, it may be why {quoted(others)} differs too; only the model can tell."
    return f'{" ".join(map(str, needs))} The recordings then agree on "{name}".{rest * bool(others)}'


@statement
def nearly_preprocessing(needs: Sequence[Text], share: float) -> str:
    nearest = f"The nearest leaves {share:.1%} of the error, and is a guess. {' '.join(map(str, needs))}"
    return f"No usual change of the inputs or outputs makes the sides agree. {nearest}"


@statement
def recorded_on_other_inputs(names: Iterable[str]) -> str:
    return f"The recording was made on another {quoted(names)} than the one given. On its own inputs, the sides agree."


def run_these_lines(meanings: Iterable[str]) -> str:
    return f"run this, where {listing(meanings, 6)}"


def meaning(variable: str, role: Role, name: str) -> str:
    if variable == "picture":
        return "picture is the RGB image from Pillow"
    return f'{variable} is the {role}\'s "{name}"'
