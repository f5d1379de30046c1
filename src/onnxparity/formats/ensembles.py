"""The trees of scikit-learn, XGBoost and LightGBM in one form, and what sets a booster apart from an estimator."""

from __future__ import annotations

import json
import re
from typing import Any, Dict

import numpy as np

Tree = Dict[str, Any]
"""An array for each field of `graph.trees.Trees`, with an element for each node."""

LEAF, BY_CATEGORY = -1, -2
"""In place of a node's feature, as in `graph.trees`, which a worker cannot import."""


def library_of(model: Any) -> str:
    return type(model).__module__.partition(".")[0]


def is_booster(model: Any) -> bool:
    return type(model).__name__ == "Booster"


def classes_of(model: Any) -> Any:
    """Give a classifier's classes, and None for any other model."""
    if not is_booster(model):
        classes = getattr(model, "classes_", None)
        return classes if isinstance(classes, np.ndarray) else None
    if library_of(model) == "xgboost":
        learner = json.loads(model.save_config())["learner"]
        objective, count = learner["objective"]["name"], int(learner["learner_model_param"]["num_class"])
    else:
        objective, count = model.dump_model(1).get("objective", ""), model.num_model_per_iteration()
    return np.arange(max(count, 2)) if objective.startswith(("binary", "multi")) else None


def predictions(booster: Any, table: Any, *, is_classifier: bool) -> dict[str, Any]:
    """Give what an estimator's methods would, from a booster's one `predict`."""
    if library_of(booster) == "xgboost":
        table = __import__("xgboost").DMatrix(table)
    scores = booster.predict(table)
    if not is_classifier:
        return {"predict": scores}
    if scores.ndim == 1 and len(classes_of(booster)) > 2:  # multi:softmax gives the class, and has only margins
        scores = booster.predict(table, output_margin=True)
    labels = scores.argmax(1) if scores.ndim == 2 else scores > 0.5
    return {"predict": labels.astype(np.int64), "predict_proba": scores}


def categories_of(model: Any) -> dict[int, list[Any]]:
    """Give the values of each pandas category that LightGBM was fitted on. Its trees split on their places."""
    if library_of(model) != "lightgbm" or not (listed := getattr(model, "booster_", model).pandas_categorical):
        return {}
    stated = re.search(r"\[categorical_feature: ([\d,]+)\]", getattr(model, "booster_", model).model_to_string(1))
    places = sorted(map(int, stated[1].split(","))) if stated else []
    return dict(zip(places, listed)) if len(places) == len(listed) else {}


def trees_of(model: Any, is_sparse: bool) -> dict[str, Any] | None:
    """Give the fields of `graph.trees.Trees`; None if the model is no ensemble of a kind that is known."""
    library, is_float32 = library_of(model), True
    if library == "xgboost":  # which takes what a sparse matrix does not store for missing
        booster = model if is_booster(model) else model.get_booster()
        trees = _of_xgboost(booster, zero_is_missing=is_sparse or getattr(model, "missing", None) == 0)
    elif library == "lightgbm":
        listed = getattr(model, "booster_", model).dump_model()["tree_info"]
        trees, is_float32 = [_of_lightgbm(each["tree_structure"]) for each in listed], False
    elif hasattr(model, "_predictors"):
        trees, is_float32 = [_of_histograms(each.nodes) for stage in model._predictors for each in stage], False
    else:
        members = getattr(model, "estimators_", [model])
        members = members.ravel() if isinstance(members, np.ndarray) else members
        is_plain = all(hasattr(each, "tree_") for each in members) and not hasattr(model, "estimators_features_")
        trees = [_of_sklearn(each.tree_) for each in members] if is_plain else []
    if not trees:
        return None
    sizes = [len(tree["feature"]) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    joined = {
        key: np.concatenate([np.broadcast_to(tree[key], size) for tree, size in zip(trees, sizes)]) for key in trees[0]
    }
    children = {key: joined[key].astype(np.int64) + np.repeat(roots, sizes) for key in ("left", "right")}
    return {**joined, **children, "roots": roots, "is_float32": is_float32}


def _tree(feature: Any, threshold: Any, left: Any, right: Any, missing_goes_left: Any, **flags: Any) -> Tree:
    return {
        "feature": np.asarray(feature, np.int64),
        "threshold": np.asarray(threshold, np.float64),
        "left": left,
        "right": right,
        "missing_goes_left": np.asarray(missing_goes_left, bool),
        "zero_is_missing": flags.get("zero_is_missing", False),
        "is_strict": flags.get("is_strict", False),
    }


def _of_sklearn(tree: Any) -> Tree:
    feature = np.where(tree.children_left < 0, LEAF, tree.feature)
    missing = getattr(tree, "missing_go_to_left", False)
    return _tree(feature, tree.threshold, tree.children_left, tree.children_right, missing)


def _of_histograms(nodes: Any) -> Tree:
    feature = np.select([nodes["is_leaf"] > 0, nodes["is_categorical"] > 0], [LEAF, BY_CATEGORY], nodes["feature_idx"])
    return _tree(feature, nodes["num_threshold"], nodes["left"], nodes["right"], nodes["missing_go_to_left"])


def _of_xgboost(booster: Any, zero_is_missing: bool) -> list[Tree]:
    model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
    trees = []
    for tree in model.get("gbtree", model)["model"].get("trees", ()):
        left, right = tree["left_children"], tree["right_children"]
        feature = np.select(
            [np.less(left, 0), np.equal(tree["split_type"], 1)], [LEAF, BY_CATEGORY], tree["split_indices"]
        )
        threshold = np.array(tree["split_conditions"], np.float32)
        flags = {"is_strict": True, "zero_is_missing": zero_is_missing}
        trees.append(_tree(feature, threshold, left, right, tree["default_left"], **flags))
    return trees


def _of_lightgbm(root: dict[str, Any]) -> Tree:
    nodes, rows = [root], []
    for node in nodes:  # which grows as it is read
        if "split_feature" not in node or node["decision_type"] != "<=":
            rows.append((BY_CATEGORY if "split_feature" in node else LEAF, 0, 0, 0, False, False))
            continue
        # Where training saw no missing value, a NaN counts as zero.
        missing = node["default_left"] if node["missing_type"] != "None" else node["threshold"] >= 0
        split = node["split_feature"], node["threshold"], len(nodes), len(nodes) + 1
        rows.append((*split, missing, node["missing_type"] == "Zero"))
        nodes += [node["left_child"], node["right_child"]]
    feature, threshold, left, right, missing_goes_left, zero_is_missing = zip(*rows)
    return _tree(feature, threshold, left, right, missing_goes_left, zero_is_missing=zero_is_missing)
