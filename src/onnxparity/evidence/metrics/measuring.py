"""Measuring one sample: each output's task, and the sums that its ceiling and that task's metrics are made of."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from zlib import crc32

import numpy as np

from onnxparity import policy
from onnxparity.errors import UsageError
from onnxparity.evidence.metrics.audio import sounds_like_speech
from onnxparity.evidence.metrics.tasks import (
    TASKS,
    Answers,
    Scoring,
    Sums,
    class_axis,
    classes,
    lies_in_0_to_1,
    tokens_of,
    without_unit_axes,
)
from onnxparity.findings import Signal, Task
from onnxparity.graph import Graph, Node, ops
from onnxparity.scripts import users_error
from onnxparity.sides.side import GraphRun
from onnxparity.sides.trial import Trial, without_caches
from onnxparity.tensors.channels import Channels, Units
from onnxparity.tensors.detections import Detections, looks_like_a_raw_head
from onnxparity.tensors.distance import are_comparable, carrying_signal, is_padding, signal_of
from onnxparity.tensors.values import Array, Values, chunks, flatten, holds_floats, is_float, is_text, precise
from onnxparity.wording import listing

_VECTOR = 64
"""Embeddings are a multiple of this wide, which a number of classes seldom is."""
_FEW_COLUMNS = 16
"""An output with no more channels may be a regressor, whatever else it looks like. Of more, the worst is chance."""
MOST_COLUMNS = 64
"""Of an output that only looks like a regressor. Of more, some are quiet by chance."""
_MOST_ON_ANOTHER_AXIS = 256
"""Up to this length, the other axis that could hold the channels is looked at too. A longer one holds positions."""
_PASSING_ON = ops.RESHAPING | ops.names("Cast DequantizeLinear QuantizeLinear")
_FEW_CHANNELS = 64
"""More channels are features or classes, which share their units."""


@dataclass(frozen=True)
class Guess:
    """What an output is taken for."""

    task: Task
    is_sure: bool = True
    """False if only its shape speaks for the task, so that it may be a regressor."""
    are_probabilities: bool = False
    is_told: bool = False
    """Whether the user has set the task."""
    by_its_looks: tuple[Task, bool] = "regress", False
    """The task that it would be taken for otherwise, and whether that is sure."""

    @property
    def metrics(self) -> tuple[str, ...]:
        return TASKS[self.task].metrics if self.is_sure else (*TASKS[self.task].metrics, "max_error")

    @property
    def for_ceilings(self) -> "Guess":
        """A task that is never guessed adds its metrics, and leaves the ceilings as they are."""
        return self if TASKS[self.task].is_guessed else Guess(*self.by_its_looks, self.are_probabilities)


def guesses(
    outputs: dict[str, Array], sample: Values, makers: Mapping[str, str], told: Task | None, needed: Collection[str]
) -> dict[str, Guess]:
    """Give each output a task, the main output first.

    `makers` has the operator that computes each. `told` is the user's task, and `needed` the metrics that they ask for.
    """
    tasks = {name: _guessed(name, array, sample, makers.get(name)) for name, array in outputs.items()}
    by_looks = dict(tasks)
    chosen = _for_a_task(told, tasks, outputs) if told else None
    if told and chosen:
        tasks[chosen] = told, True
    for metric in needed:
        if not any(metric in Guess(*each).metrics for each in tasks.values()):
            tasks |= _for_a_metric(metric, {name: each for name, each in tasks.items() if name != chosen}, outputs)
    # A detector's scores and classes have a row for each box, and are no classifier's.
    for boxes in [name for name, (task, _) in tasks.items() if task == "detect"][:1]:
        beside = Detections.of(outputs, boxes).with_a_row_each(outputs)
        # A table has no axis of anchors, so its rows of class scores are all answers.
        tables = [name for name in beside if outputs[name].ndim == outputs[boxes].ndim == 2]
        classified = [name for name in tables if tasks[name] == ("classify", True) and is_float(outputs[name].dtype)]
        tasks |= {name: ("regress", False) for name in beside if name not in (boxes, chosen, *classified)}

    def precedence(name: str) -> tuple[object, ...]:
        task, is_sure = tasks[name]
        is_needed = not set(needed).isdisjoint(TASKS[task].metrics)
        is_named = bool(re.search(TASKS[task].named, name, re.IGNORECASE))
        return name != chosen, not is_needed, not (is_sure and is_named), list(TASKS).index(task) * is_sure

    ordered = sorted(tasks, key=precedence)
    return {
        name: Guess(
            *tasks[name], _are_probabilities(name, outputs[name], makers.get(name)), name == chosen, by_looks[name]
        )
        for name in ordered
    }


def _guessed(name: str, array: Array, sample: Values, maker: str | None) -> tuple[Task, bool]:
    flat = without_unit_axes(array)
    if not is_float(array.dtype):
        is_label = maker == "ArgMax" or bool(re.search("class|label|seg|mask", name, re.IGNORECASE))
        return (
            ("segment" if TASKS["segment"].fits(array) else "classify" if flat.ndim <= 3 else "regress", True)
            if is_label
            else ("regress", False)
        )
    if _is_one_column(flat, sample):
        return "regress", True
    is_possible = {"generate": tokens_of(sample) is not None, "segment": array.ndim > 3, "embed": flat.ndim <= 3}
    for task, kind in TASKS.items():
        if re.search(kind.named, name, re.IGNORECASE) and kind.fits(array) and is_possible.get(task, kind.is_guessed):
            # Regressors give scores too.
            is_any_score = task == "classify" and not re.search(kind.named, name.lower().replace("score", ""))
            return task, not is_any_score or _are_probabilities(name, array, maker)
    if TASKS["audio"].fits(flat) and sounds_like_speech(flat):
        return "audio", False
    if array.ndim == 3 and looks_like_a_raw_head(array):
        return "detect", True
    if (
        flat.ndim == 4
        and not re.search(TASKS["embed"].named, name, re.IGNORECASE)
        and _is_a_map_of_classes(flat, sample, maker)
    ):
        return "segment", False
    if flat.ndim <= 3 and maker in ("Softmax", "LogSoftmax"):
        return "classify", True
    if flat.ndim in (2, 3) and flat.shape[-1] % _VECTOR == 0:
        return "embed", False
    return "classify" if flat.ndim == 2 or (flat.ndim == 3 and flat.shape[1] == 1) else "regress", False


def _is_one_column(array: Array, sample: Values) -> bool:
    """Say whether an array has one number for each row. A vector does if it is as long as the batch."""
    if array.ndim == 1:
        return len(array) == 1 or any(
            each.shape[:1] == array.shape and each.ndim > 1 for each in flatten(sample).values()
        )
    return array.ndim == 0 or (array.ndim <= 3 and array.shape[-1] == 1)


def _is_a_map_of_classes(array: Array, sample: Values, maker: str | None) -> bool:
    """Say whether a map has a picture's size, and other channels than that picture."""
    if not TASKS["segment"].fits(array):
        return False
    pictures = [each for each in flatten(sample).values() if each.ndim == 4 and each.shape != array.shape]
    is_dense = any(each.shape[2:] == array.shape[2:] or each.shape[1:3] == array.shape[1:3] for each in pictures)
    is_narrow = 1 < array.shape[class_axis(array)] <= _FEW_COLUMNS * 2
    return maker == "Softmax" or (is_dense and is_narrow and array.shape[class_axis(array)] != 3)


def main_output(task: Task, outputs: Mapping[str, Array]) -> str | None:
    """Choose the output that a task is about: the first with a fitting name, or else the first that fits."""
    fitting = [name for name, array in outputs.items() if TASKS[task].fits(array)]
    return min(fitting, key=lambda name: not re.search(TASKS[task].named, name, re.IGNORECASE), default=None)


def _for_a_task(task: Task, tasks: dict[str, tuple[Task, bool]], outputs: dict[str, Array]) -> str | None:
    """Find the output that the user's task is about. One that is surely of another task is the last choice."""
    alike = {name: outputs[name] for name, (guessed, _) in tasks.items() if guessed == task}
    open_to_it = {name: outputs[name] for name, (_, is_sure) in tasks.items() if not is_sure}
    return main_output(task, alike) or main_output(task, open_to_it) or main_output(task, outputs)


def _for_a_metric(
    metric: str, tasks: dict[str, tuple[Task, bool]], outputs: dict[str, Array]
) -> dict[str, tuple[Task, bool]]:
    """Find an output for a metric that no output's task has, among those whose task was only a guess.

    Labels say that an output holds classes, and any output has a largest error.
    """
    is_told = metric in ("accuracy", "max_error")
    open_to_it = {name: outputs[name] for name, (_, is_sure) in tasks.items() if is_told or not is_sure}
    for task in (task for task in reversed(TASKS) if TASKS[task].is_guessed):
        if metric in TASKS[task].metrics and (name := main_output(task, open_to_it)):
            return {name: (task, metric == "accuracy")}
    return {}


def _are_probabilities(name: str, array: Array, maker: str | None) -> bool:
    is_said = maker in ("Sigmoid", "Softmax") or bool(re.search("prob|score|conf", name, re.IGNORECASE))
    if not (is_float(array.dtype) and array.ndim and array.size and lies_in_0_to_1(array)):
        return False
    return is_said or (array.shape[-1] > 1 and bool(np.allclose(array.sum(-1, dtype=float), 1, 0, 1e-3)))


def as_rows(array: Array, guess: Guess, sample: Values) -> tuple[tuple[int, ...], list[int]]:
    """Give an output's shape as one of rows and channels, and the axes that may hold the channels, likeliest first."""
    shape, guess = without_unit_axes(array).shape, guess.for_ceilings
    if guess.task == "audio" or (len(shape) < 2 and _is_one_column(array, sample)):
        return (array.size, 1), [1]
    if len(shape) <= 2:
        return (1, *shape)[-2:], [1]
    if guess.task == "segment":
        return (shape, [class_axis(array)]) if len(shape) > 3 else ((array.size, 1), [1])
    if guess.task == "detect":
        return shape, [1 if Detections.of({"": array}, "").is_transposed else -1]
    if guess.task != "regress" and len(shape) == 3:
        return shape, [-1, 1] if guess.task != "generate" and 1 < shape[1] <= _MOST_ON_ANOTHER_AXIS else [-1]
    is_last = len(shape) == 3 or (shape[1] > shape[-1] != shape[-2])
    usual, other = (-1, 1) if is_last else (1, -1)
    return shape, [usual, other] if 1 < shape[other] <= _MOST_ON_ANOTHER_AXIS else [usual]


def units_of(guess: Guess, width: int, rank: int, *, is_usual_axis: bool, has_one_class: bool) -> Units:
    """Say which channels of an output are judged apart. `has_one_class` tells that the same one wins every row."""
    guess = guess.for_ceilings
    if guess.task == "regress" and guess.is_told and (is_usual_axis or width <= MOST_COLUMNS):
        return Units(are_apart=True)
    is_regressor = guess.task == "regress" and guess.is_sure and rank <= 3
    are_probabilities = not is_regressor and (guess.are_probabilities or guess.task == "detect")
    if not is_usual_axis:  # which may well hold positions, of which any one may be quiet
        is_apart = guess.task == "regress" and rank <= 3 and not are_probabilities and width <= _FEW_COLUMNS
        return Units(is_apart, are_probabilities, are_features=not (is_apart or is_regressor))
    if are_probabilities:
        return Units(are_probabilities=True)
    may_be_a_regressor = guess.task == "regress" or not guess.is_sure
    looks_like_one = has_one_class or (guess.task == "regress" and rank <= 3)
    if is_regressor or (may_be_a_regressor and width <= _FEW_COLUMNS) or (looks_like_one and width <= MOST_COLUMNS):
        return Units(are_apart=True)
    if guess.task == "embed" and width <= _FEW_COLUMNS and rank <= 3:  # so few features are a table's columns
        return Units()
    return Units(are_features=not may_be_a_regressor or guess.task == "embed" or (rank > 3 and not guess.is_sure))


@dataclass
class Scores:
    """One output on one sample."""

    guess: Guess
    sums: Sums = field(default_factory=dict)
    largest_error: float = 0.0
    """A NaN if only one side has a NaN or an infinity somewhere."""
    non_finite: int = 0
    """How many such elements there are."""
    changed: tuple[int, int] = 0, 0
    """Of values that are no floats, how many differ, and how many there are."""
    signal: Signal | None = None
    """None for values that are no floats, or that cannot be held against each other."""
    channels: list[Channels] = field(default_factory=list)
    """Along each axis that may hold them."""
    rank: int = 0
    classes: list[tuple[int, int]] = field(default_factory=list)
    """For each row of a classifier, the class that the reference picks and the candidate's."""
    box_layout: str | None = None
    metrics: frozenset[str] = frozenset()
    """Those that measure it."""

    @property
    def by_channel(self) -> tuple[float, ...]:
        """The error's root mean square in each channel, along the axes that hold few."""
        sums = [each.sums for each in self.channels if each.width <= _FEW_CHANNELS]
        return tuple(error for each in sums for error in np.sqrt(each.error / np.maximum(each.count, 1)).tolist())


Measurement = dict[str, Scores]
"""The main output comes first."""


def measure(trial: Trial, scoring: Scoring, *, with_metrics: bool = True) -> Measurement | None:
    """Measure one sample; None if a side gave no answer, or one that cannot be held against the other's."""
    if trial.has_failed():
        return None
    expected, actual = flatten(trial.reference.outputs), flatten(trial.candidate.outputs)
    texts = {name for name, each in expected.items() if is_text(each.dtype)}
    kept = without_caches(expected) if scoring.skips_caches else expected
    kept = {name: each for name, each in kept.items() if each.dtype.kind != "c" and not name.endswith("/keys")}
    makers = {name: found[1].op for name in kept if (found := _maker(trial, name))}
    guessed = guesses(
        {name: kept[name] for name in kept if name not in texts}, trial.sample, makers, scoring.task, scoring.needed
    )
    guessed |= {name: Guess("classify") for name in kept if name in texts}
    _check_fit(guessed, scoring)
    for name, each in kept.items():
        if name not in actual or is_text(actual[name].dtype) != (name in texts):
            return None
        if actual[name].ndim != each.ndim and (with_metrics or actual[name].size != each.size):
            return None
    expected, actual = (
        side | {name: _coded(side[name]) for name in texts & kept.keys()} for side in (expected, actual)
    )
    boxes = next((name for name, guess in guessed.items() if guess.task == "detect"), None)
    # The order of detections means nothing.
    sides = Detections.of(expected, boxes, scoring.boxes).paired(expected, actual) if boxes else (expected, actual)
    measurement: Measurement = {}
    for name, guess in guessed.items():
        scores = _error_of(sides[0][name], sides[1][name], guess, trial)
        is_misshapen = sides[0][name].shape != sides[1][name].shape
        if is_misshapen and TASKS[guess.task].needs_one_shape:
            scores.largest_error = np.nan
        elif (with_metrics or _may_change_class(scores, trial)) and (expected[name].size or guess.task == "detect"):
            both = (expected, actual) if guess.task == "detect" else sides
            answers = Answers(*both, trial.sample, trial.padding, name, scoring.boxes, guess.are_probabilities)
            _add_metrics(scores, replace(answers, thresholds=scoring.thresholds), trial)
        if name in texts:  # whose codes are no class numbers, and have no distance
            scores.classes, scores.largest_error = [], 0
        scores.metrics = _fitting(scores, scoring, is_main=not measurement and name not in texts)
        measurement[name] = scores
    _pool_sequences(measurement, expected, actual, trial)
    for metric in scoring.metrics if measurement else ():
        value = _own_metric(scoring, metric, trial, trial.candidate.outputs)
        for name, scores in measurement.items():
            scores.sums[metric] = value, 1
            if len(measurement) == 1 or _responds(scoring, metric, trial, name, value):
                scores.metrics |= {metric}
    return measurement


def _may_change_class(scores: Scores, trial: Trial) -> bool:
    """Say whether a classifier errs enough to lose answers. Scores that share an offset can, far below the ceiling."""
    is_classifier = scores.guess.task == "classify" and scores.guess.is_sure
    return bool(trial.given and is_classifier and scores.signal and scores.signal.error_to_spread > policy.NEGLIGIBLE)


def _coded(labels: Array) -> Array:
    """Give each text a number of its own. Numbers stay as they are."""
    if not is_text(labels.dtype):
        return labels
    return np.array([crc32(ascii(each).encode()) for each in labels.ravel().tolist()], np.int64).reshape(labels.shape)


def _pool_sequences(
    measurement: Measurement, expected: dict[str, Array], actual: dict[str, Array], trial: Trial
) -> None:
    """Add to each sequence's first item the channels of all its items as rows, since one item may have too few."""
    for first in (name for name in measurement if name.endswith("/0") and measurement[name].channels):
        items = [name for name in measurement if name.rpartition("/")[0] == first.removesuffix("/0")]
        sides = [[np.atleast_2d(side[name]) for name in items] for side in (expected, actual)]
        widths = {(each.shape[1:], each.dtype.kind) for side in sides for each in side}
        if len(widths) == 1 and [len(each) for each in sides[0]] == [len(each) for each in sides[1]]:
            whole = _error_of(np.concatenate(sides[0]), np.concatenate(sides[1]), measurement[first].guess, trial)
            measurement[first].channels += whole.channels[:1]


def _check_fit(guessed: dict[str, Guess], scoring: Scoring) -> None:
    if scoring.task and not any(guess.task == scoring.task for guess in guessed.values()):
        raise UsageError(f"no output has the shape that the task {scoring.task} needs")
    for metric in scoring.needed:
        if not any(metric in guess.metrics for guess in guessed.values()):
            raise no_output_fits(metric, guessed)


def no_output_fits(metric: str, guessed: dict[str, Guess]) -> UsageError:
    if metric == "wer":
        return UsageError("wer is for a model that transcribes: pass WAV files with --inputs")
    tasks = listing((task for task, kind in TASKS.items() if metric in kind.metrics), last="or")
    taken = listing(f'that of "{name}" is {guess.task}' for name, guess in guessed.items())
    return UsageError(
        f"{metric} fits no output: it is for the task {tasks or 'of floats'}, and {taken}. --task sets it"
    )


def _fitting(scores: Scores, scoring: Scoring, *, is_main: bool) -> frozenset[str]:
    """List the metrics that measure an output. The labels are those of the main one."""
    metrics = set(scores.guess.metrics)
    if scoring.labels is None or not is_main:
        metrics -= {"accuracy", "reference_accuracy"}
    return frozenset((metrics | {"error_to_spread"}) - {"kept"} if scores.signal else metrics)


def _error_of(expected: Array, actual: Array, guess: Guess, trial: Trial) -> Scores:
    """Measure an output's error beside its spread, as a whole and by channel."""
    scores = Scores(guess)
    if expected.shape != actual.shape:
        # The values may still be held against each other, which tells an accepted shape from a new fault.
        can_reshape = expected.size == actual.size and guess.task not in ("audio", "detect")
        return _error_of(expected, actual.reshape(expected.shape), guess, trial) if can_reshape else scores
    left_out = np.broadcast_to(is_padding(expected.shape, trial.padding), expected.shape)
    scores.largest_error = float(np.max([_largest_error(*parts) for parts in chunks(expected, actual, left_out)]))
    if not is_float(expected.dtype):
        scores.changed = int(((expected != actual) & ~left_out).sum()), expected.size
    if are_comparable(expected, actual):
        scores.non_finite = (
            int((np.isfinite(expected) != np.isfinite(actual)).sum()) if np.isnan(scores.largest_error) else 0
        )
        scores.signal = signal_of(expected, actual, trial.padding)
    if scores.signal and expected.size:
        shape, axes = as_rows(expected, guess, trial.sample)
        are_scores = guess.for_ceilings.is_sure and guess.for_ceilings.task != "regress"
        counted = carrying_signal(expected, actual, trial.padding, are_scores=are_scores)
        arrays = [each.reshape(shape) for each in (expected, actual, counted)]
        scores.channels, scores.rank = (
            [Channels.of(arrays[0], arrays[1], arrays[2], axis) for axis in axes],
            2 if len(shape) == 2 else expected.ndim,
        )
    return scores


def _largest_error(expected: Array, actual: Array, left_out: Array) -> float:
    ours, theirs = precise(expected), precise(actual)
    agree = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | left_out
    with np.errstate(all="ignore"):
        largest = float(np.where(agree, 0, np.abs(theirs - ours)).max(initial=0))
    return largest if np.isfinite(largest) else np.nan


def _add_metrics(scores: Scores, answers: Answers, trial: Trial) -> None:
    task = scores.guess.task
    if task == "classify" and not is_float(answers.pair[0].dtype):
        answers = replace(answers, names=_class_names(trial, answers.output))
        answers = replace(answers, scores=next(_scores_behind(answers, trial), None))
    with np.errstate(all="ignore"):
        sums = TASKS[task].measure(answers)
    scores.sums = {name: (float(total), int(count)) for name, (total, count) in sums.items()}
    if task == "classify":
        scores.classes = list(zip(*(each.tolist() for each in classes(answers)), strict=True))
    if task == "detect" and answers.pair[0].size:
        scores.box_layout = Detections.of(answers.reference, answers.output, answers.layout).layout


def _scores_behind(answers: Answers, trial: Trial) -> Iterator[Array]:
    """Yield the reference's scores that give its labels: another output, or what its ArgMax reads."""
    labels = answers.columns(answers.pair[0].ravel())

    def candidates() -> Iterator[Array]:
        others = {name: each for name, each in answers.reference.items() if holds_floats(each) and each.ndim}
        if (found := _maker(trial, answers.output)) and found[0] is trial.reference and found[1].op == "ArgMax":
            # Any other output that ranks the classes alike may do so on another scale. A trace costs a run.
            run, node = found
            yield from (each for name, each in others.items() if name == node.inputs[0] or lies_in_0_to_1(each))
            if holds_floats(operand := run.trace().values.get(node.inputs[0])):
                yield np.moveaxis(operand, run.graph.settings(node)["axis"], -1)
        yield from others.values()

    for scores in candidates():
        if (
            scores.size
            and scores.size == labels.size * scores.shape[-1]
            and 0 <= labels.min() <= labels.max() < scores.shape[-1]
        ):
            rows = precise(scores).reshape(labels.size, -1)
            if (rows[np.arange(labels.size), labels.astype(np.intp)] == rows.max(-1)).all():
                yield rows


def _maker(trial: Trial, output: str) -> tuple[GraphRun, Node] | None:
    """Find the node that computes an output, in the reference's graph if it has one. That of a label is its ArgMax."""
    for run in trial.graph_runs[:1]:
        node = _behind(run.side.graph, run.names.get(output, ""))
        return (run, _looked_up_by(run.side.graph, node) or node) if node else None
    return None


def _behind(graph: Graph, name: str) -> Node | None:
    node = graph.producer.get(name)
    while node and node.op in _PASSING_ON:
        node = graph.producer.get(node.inputs[0])
    return node


def _looked_up_by(graph: Graph, node: Node) -> Node | None:
    """Find the ArgMax whose choice a node looks up in a constant list of labels, or counts from another number."""
    if node.op == "Add" and getattr(graph.constants.get(node.inputs[1]), "size", 0) == 1:
        chooser = _behind(graph, node.inputs[0])
        return chooser if chooser and chooser.op == "ArgMax" else None
    table = graph.constants.get(node.inputs[0]) if node.op in ("Gather", "ArrayFeatureExtractor") else None
    chooser = _behind(graph, node.inputs[1]) if table and len(table.shape) == 1 and not is_float(table.dtype) else None
    return chooser if chooser and chooser.op == "ArgMax" else None


def _class_names(trial: Trial, output: str) -> Array | None:
    for run in trial.graph_runs[:1]:
        graph = run.side.graph
        if (node := _behind(graph, run.names.get(output, ""))) and (chooser := _looked_up_by(graph, node)):
            if node.op != "Add":
                return _coded(graph.constants[node.inputs[0]].array())
            if holds_floats(scores := run.trace().values.get(chooser.inputs[0])):
                return (
                    np.arange(scores.shape[graph.settings(chooser)["axis"]])
                    + graph.constants[node.inputs[1]].array().item()
                )
    return None


def _own_metric(scoring: Scoring, name: str, trial: Trial, actual: Values) -> float:
    """Call the user's metric with these outputs as the candidate's. It gets copies, so it cannot change them."""
    arguments = [
        {key: np.array(array) for key, array in flatten(each).items()}
        for each in (trial.reference.outputs, actual, trial.sample)
    ]
    with users_error(f"the metric {name}"):
        value = scoring.metrics[name](*arguments)
    try:
        return float(value)
    except (TypeError, ValueError):
        raise UsageError(f"the metric {name} should return one number, not {type(value).__name__}") from None


def _responds(scoring: Scoring, metric: str, trial: Trial, output: str, value: float) -> bool:
    """Say whether the user's metric changes when one of the candidate's outputs is spoilt."""
    actual = flatten(trial.candidate.outputs)
    with np.errstate(all="ignore"):
        array = actual[output]
        has_numbers = array.dtype != bool and not is_text(array.dtype)
        for spoilt in (1 - array if has_numbers else np.ones_like(array), np.zeros_like(array)):
            try:
                if _own_metric(scoring, metric, trial, actual | {output: spoilt}) != value:
                    return True
            except UsageError:  # so it has looked at the values
                return True
    return False
