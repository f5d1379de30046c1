"""A scikit-learn estimator or pipeline, or a model of XGBoost or LightGBM."""

from __future__ import annotations

import copy
import re
import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.formats import Format, ensembles, is_a
from onnxparity.formats.departures import departures_of, is_missing
from onnxparity.formats.probe import Arrays, Declared, Operator, Plan, Probe
from onnxparity.scripts import UsersCodeError

_LEARNT = "coef_ intercept_ mean_ scale_ min_ center_ statistics_ components_ categories_ coefs_ intercepts_ classes_"
_BEYOND_PROBABILITY = 1e-4
"""How far outside 0..1 a score must lie. Sums of many trees in float32 go a little past 1."""
_MOST_DENSE = 1 << 26
"""The most elements of a sparse value that is made dense to be looked at. A larger one is passed over."""


class EstimatorProbe(Probe):
    is_origin = True

    def __init__(self, model: Any) -> None:
        self._model = model
        self._label, self._last = _last_step(model, "")
        self._library = type(self._last).__module__.partition(".")[0]
        self.format = {"xgboost": "XGBoost", "lightgbm": "LightGBM"}.get(self._library, "scikit-learn")
        self._steps: dict[str, Any] = {self._label: self._last}
        self._values: Arrays = {}
        self.operators = []
        if not any(hasattr(model, name) for name in ("predict", "transform")):
            raise UsageError(f"{type(model).__name__} has neither predict nor transform")

    def version(self) -> str:
        library = self._library if self.format != "scikit-learn" else "sklearn"
        return f"{self.format} {sys.modules[library].__version__}"

    def describe(self) -> dict[str, Any]:
        columns, categories = _columns_of(self._model), ensembles.categories_of(self._model).items()
        coded = {columns[place]: own for place, own in categories if columns and _are_texts(own)}
        return {**super().describe(), "columns": columns, "coded": coded}

    def plan(self, inputs: Declared, outputs: Declared, classes: list[Any] | None) -> Plan:
        """Choose a method for the other side's labels, and one for its numbers."""
        kinds = {name: str(dtype).startswith(("float", "None")) for name, (dtype, _) in outputs.items()}
        labels, scores = ([name for name in kinds if kinds[name] == is_float] for is_float in (False, True))
        model, own = self._model, ensembles.classes_of(self._model)
        offered = [name for name in ("predict_proba", "decision_function", "transform") if hasattr(model, name)]
        offered = offered or (["predict_proba"] if own is not None else [])
        has_labels = (own is not None or bool(labels)) and hasattr(model, "predict")
        if not (has_labels and offered):
            return {"inputs": list(inputs), "outputs": ["predict" if hasattr(model, "predict") else "transform"]}
        shape = (outputs[scores[0]][1] if scores else None) or []
        columns = [str(each) for each in classes or (own if own is not None else ())]
        is_split = len(scores) == len(columns) > 1  # as with the converter's option zipmap="columns"
        methods = dict.fromkeys(labels[:1], "predict")
        methods.update(zip(scores, scores if is_split else offered[:1]))
        return {
            "inputs": list(inputs),
            "outputs": [methods[name] for name in outputs if name in methods] or ["predict", offered[0]],
            "scores": offered[0],
            "classes": columns,
            "split": _by_class(scores, columns) if is_split else {},
            "has_two_columns": len(columns) == 2 and (is_split or (len(shape) != 1 and shape[-1:] != [1])),
        }

    def plan_beside(self, plan: Plan, scores: list[Any]) -> Plan:
        """Fit a classifier's plan to the scores that the other side gives, which its converter's options decide."""
        # Raw scores of two classes are opposites, and those of more hardly all lie between 0 and 1.
        are_raw = any(np.abs(each - 0.5).max(initial=0) > 0.5 + _BEYOND_PROBABILITY for each in scores)
        method = "decision_function" if are_raw and hasattr(self._model, "decision_function") else plan["scores"]
        has_one_column = len(scores) == 1 and scores[0].shape[1:] in ((), (1,))
        return {
            **plan,
            "scores": method,
            "outputs": [method if name == plan["scores"] else name for name in plan["outputs"]],
            "has_two_columns": plan["has_two_columns"] and not has_one_column,
            "is_stacked": len(scores) == 1,
        }

    def departures(self, feeds: Arrays, labels: list[str]) -> list[list[Any]]:
        """List the ways in which these steps can be changed. A plan's "departure" names one by its first two fields."""
        self._features(feeds)
        return [
            [label, place, each.kind, each.facts]
            for label in labels
            for place, each in enumerate(departures_of(self._steps[label]))
        ]

    def _as_planned(self, feeds: Arrays, plan: Plan) -> EstimatorProbe:
        if "departure" not in plan:
            return self
        self._features(feeds)
        step, place = self._steps[plan["departure"][0]], plan["departure"][1]
        changed = list(departures_of(step))[place].make()
        return EstimatorProbe(copy.deepcopy(self._model, {id(step): changed}))

    def run(self, feeds: Arrays, plan: Plan) -> Arrays:
        try:
            probe = self._as_planned(feeds, plan)
            return _answers(probe._model, probe._table(feeds), plan)
        except Exception as error:
            raise UsersCodeError(error) from error

    def _table(self, feeds: Arrays) -> Any:
        """Make what the estimator was fitted on: a matrix, a DataFrame with its columns' names, or a list of texts."""
        columns, (first, *others) = _columns_of(self._model), feeds.values()
        if not others and first.dtype == object and not columns and hasattr(_first_step(self._model), "vocabulary_"):
            return first.reshape(-1)
        if not columns:
            return np.column_stack([first, *others]) if others else first
        import pandas as pd

        if not others and first.shape[1:] == (len(columns),):
            table = pd.DataFrame(first, columns=columns)
        else:
            table = pd.DataFrame({name: feeds[own].reshape(-1) for own, name in _named(feeds, columns).items()})
        for place, own in ensembles.categories_of(self._model).items():
            cells = table[columns[place]]
            is_coded = _are_texts(own) and cells.dtype.kind in "iuf"
            codes = pd.Index(range(len(own)) if is_coded else own).get_indexer(cells)
            table[columns[place]] = pd.Categorical.from_codes(codes, own)
        for name, missing in _missing_categories(self._model).items():
            table[name] = table[name].astype(object).where(~table[name].isin(["", "nan", "None"]), missing)
        return table

    def _features(self, feeds: Arrays) -> tuple[Any, list[str]]:
        """Run all steps but the last. Gives what that is given, and the values which hold it."""
        self.operators, self._values, self._fed = [], {}, _named(feeds, _columns_of(self._model) or [])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self._walk(self._model, "", self._table(feeds), list(feeds), is_last=True)

    def inner_values(self, feeds: Arrays, plan: Plan) -> Arrays:
        probe = self._as_planned(feeds, plan)
        features, reads = probe._features(feeds)
        answers = _answers(probe._last, features, plan)
        self.operators = [*probe.operators, Operator(self._label, type(self._last).__name__, reads, list(answers))]
        return {**probe._values, **answers}

    def _walk(self, step: Any, label: str, data: Any, reads: list[str], is_last: bool = False) -> tuple[Any, list[str]]:
        """Run a step, and note each step inside it. Gives its result, or for the last step of all what that reads."""
        step = getattr(step, "best_estimator_", step)
        if step is None or isinstance(step, str):  # "passthrough"
            return data, reads
        if hasattr(step, "steps"):
            for index, (name, inner) in enumerate(step.steps, 1):
                data, reads = self._walk(inner, _path(label, name), data, reads, is_last and index == len(step.steps))
            return data, reads
        branches = []
        for name, inner, *columns in getattr(step, "transformers_", getattr(step, "transformer_list", ())):
            if inner != "drop" and not (columns and np.size(columns[0]) == 0):
                path = _path(label, name)
                given = self._selected(inner, path, data, columns[0], reads) if columns else (data, reads)
                branches += self._walk(inner, path, *given)[1]
        if is_last:
            return data, branches or reads
        result = step.transform(data)
        return result, self._noted(step, label, result, branches or reads)

    def _selected(self, step: Any, label: str, data: Any, columns: Any, reads: list[str]) -> tuple[Any, list[str]]:
        from sklearn.utils import _safe_indexing  # which is public, whatever its name

        part = _safe_indexing(data, columns, axis=1)
        names = list(getattr(part, "columns", [getattr(part, "name", None)]))
        return part, self._noted(step, label, part, [own for own in reads if self._fed.get(own) in names] or reads)

    def _noted(self, step: Any, label: str, result: Any, reads: list[str]) -> list[str]:
        name = f"{label}:{len(self.operators)}"
        self.operators.append(Operator(label, type(step).__name__, reads, [name]))
        self._steps[label] = step
        if not hasattr(result, "toarray") or np.prod(result.shape) <= _MOST_DENSE:
            value = _dense(result)
            has_holes = value.dtype == object and any(isinstance(each, str) for each in value.flat)
            self._values[name] = np.where(np.vectorize(is_missing)(value), "", value) if has_holes else value
        return [name]

    def finish(self, feeds: Arrays, plan: Plan, features: Any) -> Arrays:
        """Run the last step on other features of the same form."""
        given, _ = self._features(feeds)
        if hasattr(given, "columns") and not ensembles.categories_of(self._last):
            given = type(given)(features, columns=given.columns)
        else:
            given = type(given)(features) if hasattr(given, "toarray") else features
        return _answers(self._last, given, plan)

    def ensemble(self, feeds: Arrays) -> dict[str, Any] | None:
        """Give the last step's trees, with the features that they get and the names of those."""
        given, _ = self._features(feeds)
        if (trees := ensembles.trees_of(self._last, hasattr(given, "toarray"))) is None:
            return None
        names = _columns_of(self._last)
        if not names and self._last is not self._model:
            try:
                names = [str(name).rpartition("__")[2] for name in self._model[:-1].get_feature_names_out()]
            except (AttributeError, TypeError, ValueError):  # a step that cannot name its results
                names = None
        if hasattr(given, "columns"):  # the trees split on a category's codes
            given = given.apply(lambda own: own.cat.codes.where(own.notna()) if own.dtype == "category" else own)
        if (features := _dense(given)).dtype == object:
            return None
        return {"trees": trees, "features": features, "names": names}

    def weights(self, label: str) -> list[Any]:
        learnt = {name: getattr(self._steps.get(label), name, None) for name in _LEARNT.split()}
        listed = [each for value in learnt.values() for each in (value if isinstance(value, list) else [value])]
        arrays = [np.asarray(each) for each in listed if each is not None]
        if learnt["scale_"] is not None:  # ONNX multiplies where a scaler divides
            arrays.append(1 / np.asarray(learnt["scale_"]))
        if getattr(learnt["coef_"], "shape", ())[:-1] == (1,):  # and has a row for each of two classes
            halves = np.asarray(learnt["coef_"]), np.ravel(np.asarray(learnt["intercept_"]))
            arrays += [np.concatenate([-each, each]) for each in halves]
        return arrays

    def script(self, plan: Plan) -> str:
        columns, is_booster = _columns_of(self._model), ensembles.is_booster(self._model)
        lines = ["table = np.column_stack(list(feeds.values()))"]
        if columns and len(named := _named(dict.fromkeys(plan["inputs"]), columns)) == len(plan["inputs"]):
            table = f"{{column: feeds[name].ravel() for name, column in {named!r}.items()}}"
            lines = [f"import pandas as pd\n\ntable = pd.DataFrame({table})"]
        elif columns:
            lines.append(f'table = __import__("pandas").DataFrame(table, columns={columns!r})')
        elif hasattr(_first_step(self._model), "vocabulary_"):
            lines.append("table = table.reshape(-1)")
        if is_booster and self._library == "xgboost":
            lines.append('table = __import__("xgboost").DMatrix(table)')
        for place, own in ensembles.categories_of(self._model).items() if columns else ():
            fed = range(len(own)) if _are_texts(own) else own
            lines.append(f"import pandas as pd\n\ncodes = pd.Index({fed!r}).get_indexer(table.iloc[:, {place}])")
            lines.append(f"table.isetitem({place}, pd.Categorical.from_codes(codes, {own!r}))")
        for name, missing in _missing_categories(self._model).items():
            empty = "None" if missing is None else "np.nan"
            lines.append(f"table[{name!r}] = table[{name!r}].astype(object).replace(['', 'nan', 'None'], {empty})")
        lines.append("outputs = {}")
        for method in _methods(plan):
            lines.append(f"answer = model.{'predict' if is_booster else method}(table)")
            lines.append('answer = np.asarray(answer.toarray() if hasattr(answer, "toarray") else answer)')
            if method == "predict" and is_booster and "scores" in plan:
                lines.append("answer = answer.argmax(1) if answer.ndim == 2 else (answer > 0.5).astype(np.int64)")
            elif method == plan.get("scores") and plan["has_two_columns"]:
                first = "-answer" if method == "decision_function" else "1 - answer"
                lines.append(f"answer = np.column_stack([{first}, answer]) if answer.ndim == 1 else answer")
            lines.append(f"outputs[{method!r}] = answer")
        lines += [f"outputs[{name!r}] = answer[:, {place}]" for name, place in plan.get("split", {}).items()]
        return "\n".join(lines)


def _answers(model: Any, table: Any, plan: Plan) -> Arrays:
    """Call each method of the plan. Scores get a column for each of the other side's classes, in its order."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if ensembles.is_booster(model):
            answers = ensembles.predictions(model, table, is_classifier="scores" in plan)
        else:
            results = {method: getattr(model, method)(table) for method in _methods(plan)}
            # A classifier of several targets gives a list, and its file a sequence or one stacked array.
            is_kept = {name: isinstance(each, list) and not plan.get("is_stacked") for name, each in results.items()}
            answers = {name: each if is_kept[name] else _dense(each) for name, each in results.items()}
    if (method := plan.get("scores")) in answers and (own := ensembles.classes_of(model)) is not None:
        scores = answers[method]
        if scores.ndim == 1 and plan["has_two_columns"]:
            scores = np.column_stack([-scores if method == "decision_function" else 1 - scores, scores])
        places = {class_name(each): place for place, each in enumerate(own)}
        # A class that only the other side has gets NaN, which agrees with nothing.
        if scores.shape[1:] == (len(places),):
            padded = np.column_stack([scores, np.full(len(scores), np.nan, scores.dtype)])
            scores = padded[:, [places.get(class_name(each), -1) for each in plan["classes"]]]
        answers[method] = scores
        answers.update((name, scores[:, place]) for name, place in plan["split"].items())
    return {name: answers[name] for name in plan["outputs"]}


def _methods(plan: Plan) -> list[str]:
    return list(dict.fromkeys(plan["scores"] if name in plan.get("split", ()) else name for name in plan["outputs"]))


def _by_class(outputs: list[str], classes: list[str]) -> dict[str, int]:
    """Give each output's column. The converter names one after its class, behind an i or an s."""
    places = {converted_name(class_name(each)).lstrip("_"): place for place, each in enumerate(classes)}
    return {name: places.get(name[1:].lstrip("_"), place) for place, name in enumerate(outputs)}


def _are_texts(categories: list[Any]) -> bool:
    return any(isinstance(each, str) for each in categories)


def _missing_categories(model: Any) -> dict[str, Any]:
    """Find the columns of text in which an encoder has learnt a missing value as a category, each with that value."""
    return {
        name: category
        for step in _steps_in(model)
        for name, categories in zip(getattr(step, "feature_names_in_", ()), getattr(step, "categories_", ()))
        for category in categories
        if is_missing(category) and _are_texts(categories) and name in (_columns_of(model) or ())
    }


def _steps_in(model: Any) -> Iterator[Any]:
    yield (model := getattr(model, "best_estimator_", model))
    for listed in ("steps", "transformers_", "transformer_list"):
        for _, step, *_ in getattr(model, listed, ()):
            yield from _steps_in(step)


def class_name(label: Any) -> str:
    """Converters write the classes 1.0 and True as 1."""
    return {"False": "0", "True": "1"}.get(str(label), re.sub(r"^(-?\d+)\.0$", r"\1", str(label)))


def _dense(value: Any) -> Any:
    return np.asarray(value.toarray() if hasattr(value, "toarray") else value)


def _path(label: str, name: str) -> str:
    return f"{label}.{name}" if label else name


def _last_step(model: Any, label: str) -> tuple[str, Any]:
    model = getattr(model, "best_estimator_", model)
    return (
        _last_step(model.steps[-1][1], _path(label, model.steps[-1][0])) if hasattr(model, "steps") else (label, model)
    )


def _first_step(model: Any) -> Any:
    model = getattr(model, "best_estimator_", model)
    return _first_step(model.steps[0][1]) if hasattr(model, "steps") else model


def _columns_of(model: Any) -> list[str] | None:
    """Give the names of the columns that it was fitted on, if they had names."""
    names = getattr(model, "feature_names_in_", getattr(model, "feature_names", None))
    names = model.feature_name() if hasattr(model, "feature_name") else names
    if names is None or all(name == f"Column_{index}" for index, name in enumerate(names)):  # as LightGBM makes up
        return None
    return [str(name) for name in names]


def _named(feeds: Arrays, columns: list[str]) -> dict[str, str]:
    """Give each feed's column, in the columns' order."""
    own = {converted_name(name): name for name in feeds}
    found = {name: name if name in feeds else own.get(converted_name(name)) for name in columns}
    return {fed: name for name, fed in found.items() if fed is not None}


def converted_name(name: str) -> str:
    """Converters put _ for each character of a name that is no letter or digit, and before a leading digit."""
    return re.sub(r"\W|^(?=\d)", "_", name)


def _is_estimator(program: object) -> bool:
    is_booster = is_a(program, "xgboost.", "Booster") or is_a(program, "lightgbm.", "Booster")
    return is_booster or is_a(program, "sklearn.", "BaseEstimator")


FORMAT = Format(
    "python",
    (".joblib", ".pkl"),
    lambda path, _: import_module("joblib").load(path),
    {"joblib": "sklearn", "lightgbm": "lightgbm", "pandas": "tables", "sklearn": "sklearn", "xgboost": "xgboost"},
    holds_pickles=True,
    claims=_is_estimator,
    probe=EstimatorProbe,
    loading="import joblib\n\nmodel = joblib.load(path)",
)
