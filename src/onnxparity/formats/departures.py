"""Copies of a fitted step that depart from it in one respect, as a converter's file may."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxparity.formats import ensembles

# For each LightGBM setting that converters drop: how the model's text has it, and how it would read without it.
_IN_THE_TEXT = {
    "linear_tree": ("is_linear=1", "is_linear=0"),
    "sigmoid": (r" sigmoid:(?!1\b(?!\.))\S+", " sigmoid:1"),
    "objective": (r"objective=multiclassova (num_class:\d+).*", r"objective=multiclass \1"),
}


class Departure(NamedTuple):
    kind: str
    facts: list[Any]
    make: Callable[[], Any]


def departures_of(step: Any) -> Iterator[Departure]:
    library = ensembles.library_of(step)
    if library == "lightgbm":
        yield from _of_lightgbm(step)
    elif library == "xgboost":
        yield from _of_xgboost(step)
    else:
        yield from _of_calibration(step)
        if any(is_missing(each) for listed in getattr(step, "categories_", ()) for each in listed):
            spelt = [
                np.array(["nan" if is_missing(each) else each for each in own], object) for own in step.categories_
            ]
            yield Departure("missing category", [], partial(_with, step, categories_=spelt))
        for name, parameter in inspect.signature(type(step)).parameters.items():
            is_plain = parameter.default is None or isinstance(parameter.default, (bool, int, float, str))
            if is_plain and repr(getattr(step, name, parameter.default)) != repr(parameter.default):
                yield Departure("setting", [name], partial(_with, step, **{name: parameter.default}))


def is_missing(category: Any) -> bool:
    return category is None or (isinstance(category, float) and np.isnan(category))


def _with(step: Any, **attributes: Any) -> Any:
    other = copy.copy(step)
    vars(other).update(attributes)
    return other


def _with_booster(step: Any, booster: Any) -> Any:
    return booster if ensembles.is_booster(step) else _with(step, _Booster=booster)


def _of_lightgbm(step: Any) -> Iterator[Departure]:
    booster = getattr(step, "booster_", step)
    text = booster.model_to_string()

    def rewritten(pattern: str, replacement: str) -> Any:
        return _with_booster(step, type(booster)(model_str=re.sub(pattern, replacement, text)))

    for name, (pattern, replacement) in _IN_THE_TEXT.items():
        if re.search(pattern, text):
            yield Departure("setting", [name], partial(rewritten, pattern, replacement))
    if categories := ensembles.categories_of(step):
        columns = [booster.feature_name()[place] for place in categories]
        yield Departure("codes", [columns], partial(rewritten, "pandas_categorical:.*", "pandas_categorical:null"))


def _of_xgboost(step: Any) -> Iterator[Departure]:
    """An estimator that stopped early predicts with the trees up to its best round, and its booster with all."""
    booster = step if ensembles.is_booster(step) else step.get_booster()
    rounds, best = booster.num_boosted_rounds(), int(booster.attr("best_iteration") or booster.num_boosted_rounds()) + 1

    def with_all_rounds() -> Any:
        whole = booster.copy()
        whole.set_attr(best_iteration=None)
        return _with_booster(step, whole)

    if best < rounds and booster is step:
        yield Departure("rounds", [rounds, best], lambda: booster[:best])
    elif best < rounds:
        yield Departure("rounds", [best, rounds], with_all_rounds)


class _WithoutRawScores:
    """A classifier that gives only probabilities."""

    def __init__(self, classifier: Any) -> None:
        self._classifier = classifier

    def __getattr__(self, name: str) -> Any:
        if name == "decision_function":
            raise AttributeError(name)
        return getattr(self._classifier, name)


def _of_calibration(step: Any) -> Iterator[Departure]:
    def changed(**changes: Callable[[Any], Any]) -> Any:
        folds = [_with(each, **{name: new(getattr(each, name)) for name, new in changes.items()}) for each in fitted]
        return _with(step, calibrated_classifiers_=folds)

    def stepped(calibrators: list[Any]) -> list[Any]:
        return [_with(each, f_=partial(_at_the_nearest_knot, each)) for each in calibrators]

    if not (fitted := getattr(step, "calibrated_classifiers_", [])):
        return
    if all(hasattr(fitted[0].estimator, name) for name in ("decision_function", "predict_proba")):
        yield Departure("probabilities", [], partial(changed, estimator=_WithoutRawScores))
    if step.method == "isotonic":
        yield Departure("nearest knot", [], partial(changed, calibrators=stepped))


def _at_the_nearest_knot(isotonic: Any, scores: Any) -> Any:
    return isotonic.y_thresholds_[np.abs(scores[:, None] - isotonic.X_thresholds_).argmin(1)]
