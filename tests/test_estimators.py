"""scikit-learn, XGBoost and LightGBM models against what the real converters make of them."""

import copy
import re
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import onnx
import onnxmltools
import pandas as pd
import pytest
import xgboost
from helpers import case, only_finding, repro, run, saved
from onnxmltools.convert.common.data_types import FloatTensorType
from planting import set_attribute
from skl2onnx import to_onnx
from sklearn import cluster, decomposition, ensemble, linear_model, multioutput, neural_network, svm, tree
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from onnxparity import UsageError, compare
from onnxparity.formats.ensembles import trees_of
from onnxparity.graph.trees import LEAF, Trees

pytestmark = pytest.mark.filterwarnings("ignore")

RNG = np.random.default_rng(0)
TRAIN, ROWS = (np.float32(3 * RNG.standard_normal((count, 4))) for count in (400, 60))
TARGET = 2 * TRAIN[:, 0] + np.sin(TRAIN[:, 1]) + TRAIN[:, 2]
TWO, THREE = (TARGET > 0).astype(int), np.digitize(TARGET, [-3, 3])
WORDS = np.array(["low", "mid", "high"])[THREE]
SMALL = {"n_estimators": 6, "max_depth": 4, "random_state": 0}
QUIET = SMALL | {"verbose": -1, "n_jobs": 1}


def converted(model, **options):
    types = [("X", FloatTensorType([None, 4]))]
    if type(model).__module__.startswith("xgboost"):
        return onnxmltools.convert_xgboost(model, initial_types=types, target_opset=15)
    if type(model).__module__.startswith("lightgbm"):
        return onnxmltools.convert_lightgbm(model, initial_types=types, target_opset=15)
    return to_onnx(model, TRAIN[:1], target_opset={"": 17, "ai.onnx.ml": 3}, **options)


def node_of(proto, kind):
    return next(node for node in proto.graph.node if kind in node.op_type)


def listed(node, name):
    return onnx.helper.get_attribute_value(next(each for each in node.attribute if each.name == name))


def with_holes(table):
    return np.where(np.random.default_rng(1).random(table.shape) < 0.2, np.float32("nan"), table)


SOUND = {
    "forest with words": lambda: ensemble.RandomForestClassifier(**SMALL).fit(TRAIN, WORDS),
    "forest with truths": lambda: ensemble.ExtraTreesClassifier(**SMALL).fit(TRAIN, TWO > 0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(**SMALL).fit(TRAIN, THREE),
    "two targets": lambda: tree.DecisionTreeRegressor(max_depth=4).fit(TRAIN, np.c_[TARGET, -TARGET]),
    "linear regression": lambda: linear_model.Ridge().fit(TRAIN, TARGET),
    "margins of two classes": lambda: svm.LinearSVC().fit(TRAIN, TWO),
    "perceptron": lambda: neural_network.MLPClassifier((5,), max_iter=30, random_state=0).fit(TRAIN, THREE),
    "transformer": lambda: make_pipeline(StandardScaler(), decomposition.PCA(2)).fit(TRAIN),
    "clusters": lambda: cluster.KMeans(3, random_state=0).fit(TRAIN),
    "search": lambda: GridSearchCV(linear_model.LogisticRegression(), {"C": [0.1, 1]}).fit(TRAIN, TWO),
    "scaler and tree": lambda: make_pipeline(StandardScaler(), tree.DecisionTreeClassifier()).fit(TRAIN, THREE),
    "xgboost, two classes": lambda: xgboost.XGBClassifier(**SMALL).fit(with_holes(TRAIN), TWO),
    "xgboost's booster": lambda: xgboost.XGBClassifier(**SMALL).fit(TRAIN, TWO).get_booster(),
    "xgboost's booster of classes": lambda: (
        xgboost.XGBClassifier(objective="multi:softmax", **SMALL).fit(TRAIN, THREE).get_booster()
    ),
    "xgboost's regressor": lambda: xgboost.XGBRegressor(**SMALL).fit(TRAIN, TARGET),
    "lightgbm, three classes": lambda: lightgbm.LGBMClassifier(**QUIET).fit(TRAIN, THREE),
    "lightgbm's booster": lambda: lightgbm.LGBMClassifier(**QUIET).fit(TRAIN, TWO).booster_,
    "lightgbm's regressor": lambda: lightgbm.LGBMRegressor(**QUIET).fit(with_holes(TRAIN), TARGET),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_conversion_passes(name):
    model = SOUND[name]()
    result = compare(model, converted(model), ROWS)
    assert result.ok, result
    assert len(result.outputs) == len(converted(model).graph.output) and result.coverage.variations


def test_the_file_may_be_the_reference_and_inputs_may_be_generated():
    model = SOUND["forest with words"]()
    assert compare(converted(model), model).ok
    other = ensemble.RandomForestClassifier(**SMALL | {"random_state": 1}).fit(TRAIN, WORDS)
    only_finding(compare(converted(other), model), "weights-differ")


def test_two_estimators_are_compared_with_each_other():
    first, second = (make_pipeline(StandardScaler(), linear_model.Ridge(alpha)).fit(TRAIN, TARGET) for alpha in (1, 9))
    assert compare(first, copy.deepcopy(first), ROWS).verdict == "identical"
    assert only_finding(compare(first, second, ROWS), "unexplained").module == "ridge"


def test_texts_reach_a_vectorizer_as_a_list():
    texts = np.array(["red apple", "green pear", "red car", "fast green car"] * 5, object)
    model = make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression()).fit(texts, [0, 0, 1, 1] * 5)
    proto = to_onnx(model, texts[:1], options={TfidfVectorizer: {"locale": "C"}})
    assert compare(model, proto, texts[:4], search="none").ok


def test_scores_are_paired_by_their_class_and_not_by_their_place():
    model = SOUND["forest with words"]()
    proto = converted(model)
    set_attribute(
        node_of(proto, "ZipMap"), "classlabels_strings", listed(node_of(proto, "ZipMap"), "classlabels_strings")[::-1]
    )
    assert compare(model, proto, ROWS).verdict == "different"


def test_labels_may_differ_where_two_classes_tie_and_nowhere_else():
    model = ensemble.RandomForestClassifier(10, random_state=0).fit(TRAIN, RNG.integers(0, 3, len(TRAIN)))
    proto, rows = converted(model, options={"zipmap": False}), np.float32(3 * RNG.standard_normal((2000, 4)))

    def last_of_the_best(X):  # noqa: N803
        scores = model.predict_proba(X)
        return 2 - scores[:, ::-1].argmax(1), scores

    def second_best(X):  # noqa: N803
        labels, scores = last_of_the_best(X)
        clear = np.argmax(scores.max(1) > 0.6)
        labels[clear] = (labels[clear] + 1) % 3
        return labels, scores

    tied = compare(model, last_of_the_best, rows, search="none")
    assert tied.verdict == "equivalent" and "equal but for rounding" in tied.notes[0], tied
    assert compare(model, second_best, rows, search="none").verdict == "different"
    assert compare(model, proto, rows).ok
    set_attribute(node_of(proto, "Tree"), "classlabels_int64s", [1, 0, 2])
    assert compare(model, proto, rows).verdict == "different"


def test_missing_values_are_told_by_row_column_and_tree_and_the_file_is_mended():
    names = ["income", "age", "debt", "kids"]
    model = ensemble.RandomForestClassifier(**SMALL).fit(pd.DataFrame(with_holes(TRAIN), columns=names), WORDS)
    proto, table = (
        converted(model),
        pd.DataFrame(ROWS, columns=names).assign(income=lambda each: each.income.where(each.index != 37)),
    )
    result = compare(model, proto, table[names[::-1]], fix="fixed.onnx")
    finding = only_finding(result, "export-mistranslation")
    assert re.match(
        r"Row 37: income is missing .* of tree \d, the model goes (left|right) and the file", finding.summary
    )
    assert finding.fix.verified and compare(model, "fixed.onnx", with_holes(ROWS)).ok
    assert "ZipMap" in [node.op_type for node in onnx.load("fixed.onnx").graph.node]


def test_missing_values_are_tried_only_if_the_rows_have_one_or_the_search_is_thorough():
    model = ensemble.RandomForestRegressor(**SMALL).fit(with_holes(TRAIN), TARGET)
    proto = converted(model)
    assert compare(model, proto, ROWS).ok
    assert compare(model, proto, ROWS, search="thorough").trigger.description == "missing values"
    unread = np.vstack([ROWS, [[9, 9, 9, np.nan]]]).astype(np.float32)
    assert compare(model, proto, unread, search="none").ok and not compare(model, proto, unread).ok


def test_the_search_finds_zeros_that_count_as_missing():
    model = lightgbm.LGBMRegressor(zero_as_missing=True, **QUIET).fit(np.nan_to_num(with_holes(TRAIN)), TARGET)
    result = compare(model, converted(model), ROWS)
    assert "is zero" in only_finding(result, "export-mistranslation").summary and result.trigger


@pytest.mark.parametrize(
    ("model", "target", "setting"),
    [
        (lightgbm.LGBMRegressor(linear_tree=True, **QUIET), TARGET, "linear_tree"),
        (lightgbm.LGBMClassifier(sigmoid=0.5, **QUIET), TWO, "sigmoid"),
    ],
)
def test_a_setting_that_the_converter_drops_is_named(model, target, setting):
    proto = converted(model.fit(TRAIN, target))
    assert setting in only_finding(compare(model, proto, ROWS), "export-mistranslation").summary
    leaves = "target_weights" if setting == "linear_tree" else "class_weights"
    set_attribute(node_of(proto, "Tree"), leaves, [1.5 * each for each in listed(node_of(proto, "Tree"), leaves)])
    assert setting not in str(compare(model, proto, ROWS))


def test_xgboost_behind_a_sparse_encoder_takes_zeros_for_missing():
    from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost
    from skl2onnx import update_registered_converter
    from skl2onnx.common.shape_calculator import calculate_linear_regressor_output_shapes as shapes

    update_registered_converter(xgboost.XGBRegressor, "XGBRegressor", shapes, convert_xgboost)
    codes = np.int64(TRAIN[:, :2].clip(-5, 5))
    model = Pipeline([("encode", OneHotEncoder(handle_unknown="ignore")), ("boost", xgboost.XGBRegressor(**SMALL))])
    proto = to_onnx(model.fit(codes, TARGET), codes[:1], target_opset={"": 17, "ai.onnx.ml": 3})
    finding = only_finding(compare(model, proto, codes[:50]), "export-mistranslation")
    assert finding.module == "boost" and "is zero" in finding.summary


def test_a_threshold_crossed_only_in_float32_fails_the_users_row_and_not_a_generated_one():
    model = lightgbm.LGBMRegressor(**QUIET).fit(np.float64(TRAIN) + 1e-9, TARGET)
    proto, root = converted(model), model.booster_.dump_model()["tree_info"][0]["tree_structure"]
    result = compare(model, proto, ROWS)
    assert result.ok and any("only in float32" in note for note in result.notes), result
    rows = np.float64(ROWS)
    rows[7, root["split_feature"]] = np.nextafter(root["threshold"], np.inf)
    assert re.match(r"Row 7: .* only in float32", only_finding(compare(model, proto, rows), "tie").summary)


def test_a_scaler_before_a_tree_rounds_a_row_across_a_threshold():
    wide = np.float64(TRAIN) + 1000
    model = make_pipeline(StandardScaler(), tree.DecisionTreeRegressor(max_depth=3)).fit(wide, TARGET)
    scaler, root = model[0], model[1].tree_
    rows, column = wide[:41].copy(), root.feature[0]
    rows[:, column] = root.threshold[0] * scaler.scale_[column] + scaler.mean_[column] + np.linspace(-3e-5, 3e-5, 41)
    finding = only_finding(compare(model, converted(model), rows), "tie")
    assert finding.module == "decisiontreeregressor" and "only in float32" in finding.summary


def test_another_comparison_at_the_threshold_is_no_tie():
    model = SOUND["xgboost's regressor"]()
    proto = converted(model)
    modes = [each.replace(b"_LT", b"_LEQ") for each in listed(node_of(proto, "Tree"), "nodes_modes")]
    set_attribute(node_of(proto, "Tree"), "nodes_modes", modes)
    result = compare(model, proto, ROWS)
    assert "equals a threshold" in only_finding(result, "export-mistranslation").summary
    assert result.trigger.description == "values at the trees' thresholds"


def test_a_moved_threshold_is_no_tie():
    model = SOUND["lightgbm's regressor"]()
    proto = converted(model)
    first, *others = listed(node_of(proto, "Tree"), "nodes_values")
    set_attribute(node_of(proto, "Tree"), "nodes_values", [first + 1e-4 * max(abs(first), 1), *others])
    only_finding(compare(model, proto, ROWS[:4]), "weights-differ")


def table_of(seed, count):
    rng = np.random.default_rng(seed)
    columns = {"zip code": rng.choice(["007", "7", "042"], count), "age": rng.uniform(18, 80, count)}
    return pd.DataFrame(columns | {"income": np.where(rng.random(count) < 0.1, np.nan, rng.normal(4e4, 9e3, count))})


def pipeline_of(table):
    numbers = Pipeline([("fill", SimpleImputer()), ("scale", StandardScaler())])
    columns = [("codes", OneHotEncoder(handle_unknown="ignore"), ["zip code"]), ("numbers", numbers, ["age", "income"])]
    steps = [("prepare", ColumnTransformer(columns)), ("classify", linear_model.LogisticRegression())]
    return Pipeline(steps).fit(table, np.where(table.age / 40 + (table["zip code"] == "007") > 1.5, "yes", "no"))


def converted_pipeline(model):
    return to_onnx(model, table_of(0, 1).astype({"age": "f4", "income": "f4", "zip code": object}))


@pytest.mark.parametrize(
    ("kind", "name", "module"),
    [
        ("Imputer", "imputed_value_floats", "prepare.numbers.fill"),
        ("Scaler", "offset", "prepare.numbers.scale"),
        ("LinearClassifier", "coefficients", "classify"),
    ],
)
def test_the_step_with_other_weights_is_named(kind, name, module):
    model = pipeline_of(table_of(0, 200))
    proto = converted_pipeline(model)
    set_attribute(node_of(proto, kind), name, [1.1 * each for each in listed(node_of(proto, kind), name)])
    finding = only_finding(compare(model, proto, table_of(1, 40)), "weights-differ")
    assert finding.module == module and finding.fix.verified


def test_an_unseen_category_is_tried():
    model = pipeline_of(table_of(0, 200))
    proto = converted_pipeline(model)
    assert compare(model, proto, table_of(1, 40)).ok
    set_attribute(node_of(proto, "OneHotEncoder"), "zeros", 0)
    result = compare(model, proto, table_of(1, 40))
    assert result.verdict == "crashed" and result.findings[0].module == "prepare.codes", result


def test_a_saved_pipeline_needs_trust_and_is_reproduced_from_a_table():
    joblib.dump(pipeline_of(table_of(0, 200)), "model.joblib")
    saved(converted_pipeline(pipeline_of(table_of(2, 200))), "model.onnx")
    table_of(1, 20).to_csv("rows.csv")
    arguments = "compare", "model.joblib", "model.onnx", "--inputs", "rows.csv", "--repro", "repro"
    refused = run(*arguments)
    assert refused.code == 2 and "--trust" in refused.err
    assert run(*arguments, "--trust").code == 1 and repro(next(Path("repro").rglob("repro.py")).parent) == 1
    saved(converted_pipeline(joblib.load("model.joblib")), "model.onnx")
    assert repro(next(Path("repro").rglob("repro.py")).parent) == 0


@pytest.mark.parametrize(
    ("model", "leaves"),
    [
        (ensemble.RandomForestRegressor(**SMALL), lambda model, rows: model.apply(rows)),
        (xgboost.XGBRegressor(**SMALL), lambda model, rows: model.apply(rows)),
        (xgboost.XGBRegressor(missing=0, **SMALL), lambda model, rows: model.apply(rows)),
        (lightgbm.LGBMRegressor(**QUIET), lambda model, rows: model.predict(rows, pred_leaf=True)),
        (
            lightgbm.LGBMRegressor(zero_as_missing=True, **QUIET),
            lambda model, rows: model.predict(rows, pred_leaf=True),
        ),
        (ensemble.HistGradientBoostingRegressor(max_iter=1), lambda model, rows: model.predict(rows)[:, None]),
    ],
)
def test_our_walk_reaches_the_leaves_that_the_framework_does(model, leaves):
    rows = with_holes(np.round(TRAIN[::-1]))
    train = np.c_[with_holes(np.round(TRAIN[:, :2])), np.round(TRAIN[:, 2:])]
    trees = Trees(**trees_of(model.fit(train, TARGET), False))
    for root, theirs in zip(trees.roots, leaves(model, rows).T, strict=True):
        nodes = np.full(len(rows), root)
        while (trees.feature[nodes] != LEAF).any():
            left = trees.goes_left(nodes, trees.seen(rows)[np.arange(len(rows)), trees.feature[nodes]])
            nodes = np.where(trees.feature[nodes] == LEAF, nodes, np.where(left, trees.left[nodes], trees.right[nodes]))
        assert len(set(zip(nodes, theirs, strict=True))) == len(set(nodes)) == len(set(theirs)) > 1


PAIRS = np.c_[TWO, THREE]


@pytest.mark.parametrize(
    ("model", "target", "options"),
    [
        (linear_model.LogisticRegression(), WORDS, {"zipmap": "columns"}),
        (linear_model.LogisticRegression(), TWO, {"raw_scores": True}),
        (linear_model.RidgeClassifier(), TWO, {}),
        (linear_model.RidgeClassifier(), THREE, {}),
        (multioutput.MultiOutputClassifier(linear_model.LogisticRegression()), PAIRS, {"zipmap": False}),
    ],
    ids=["columns", "raw scores", "ridge of two", "ridge of three", "several targets"],
)
def test_each_form_of_a_classifiers_scores_passes_and_its_twin_does_not(model, target, options):
    proto = converted(model.fit(TRAIN, target), options={id(model): options} if options else None)
    assert (result := compare(model, proto, ROWS)).ok, result
    assert ("raw_scores" in str(result)) == ("raw_scores" in options)
    node = node_of(proto, "LinearClassifier")
    set_attribute(node, "coefficients", [1.02 * each for each in listed(node, "coefficients")])
    assert compare(model, proto, ROWS).verdict == "different"


def test_lightgbms_model_txt_and_one_that_is_cut_off():
    model = SOUND["lightgbm's booster"]()
    model.save_model("model.txt")
    assert compare("model.txt", converted(model), ROWS, search="none").ok
    other = lightgbm.LGBMClassifier(**QUIET | {"max_depth": 2}).fit(TRAIN, TWO).booster_
    assert compare("model.txt", converted(other), ROWS).verdict == "different"
    Path("model.txt").write_text(model.model_to_string()[:2000])
    with pytest.raises(UsageError, match="no whole model"):
        compare("model.txt", converted(model), ROWS)


def test_lightgbms_categories_of_text_are_fed_as_their_codes():
    table = pd.DataFrame(TRAIN, columns=list("abcd")).assign(c=pd.Categorical(WORDS))
    model = lightgbm.LGBMRegressor(**QUIET).fit(table, THREE + TRAIN[:, 3])
    table.to_csv("rows.csv", index=False)
    result = compare(model, converted(model), "rows.csv")
    assert result.ok and any('codes of "c"' in note for note in result.notes), result
    renamed = table.assign(c=table.c.cat.reorder_categories(["mid", "high", "low"]))
    other = lightgbm.LGBMRegressor(**QUIET).fit(renamed, THREE + TRAIN[:, 3])
    assert compare(model, converted(other), "rows.csv").verdict == "different"


def test_an_objective_that_the_converter_takes_for_softmax():
    model = lightgbm.LGBMClassifier(objective="ova", **QUIET).fit(TRAIN, THREE)
    assert "objective" in only_finding(compare(model, converted(model), ROWS), "export-mistranslation").summary


def test_a_missing_category_agrees_once_it_is_spelt_as_the_file_has_it():
    case("onehot_missing_category")
    table = pd.read_csv("rows.csv")
    assert compare("model.py:build", "model.onnx", table.fillna({"City": "nan", "Plan": "nan"}), search="none").ok


def test_no_setting_is_blamed_for_other_weights():
    texts = np.array(["the red apple", "a green pear", "the red car", "fast green car"] * 5, object)
    model = make_pipeline(TfidfVectorizer(stop_words=["the"], sublinear_tf=True), linear_model.LogisticRegression())
    proto = to_onnx(model.fit(texts, [0, 0, 1, 1] * 5), texts[:1], options={TfidfVectorizer: {"locale": "C"}})
    node = node_of(proto, "TfIdfVectorizer")
    set_attribute(node, "ngram_indexes", listed(node, "ngram_indexes")[::-1])
    result = compare(model, proto, texts[:4])
    assert result.verdict == "different" and "setting" not in str(result)


def test_a_moved_threshold_beside_categories_is_no_tie():
    table = pd.DataFrame(TRAIN, columns=list("abcd")).assign(c=pd.Categorical(THREE))
    model = lightgbm.LGBMRegressor(**QUIET).fit(table, THREE + TRAIN[:, 3])
    proto, rows = converted(model), np.c_[ROWS[:4, :2], [0, 1, 2, 0], ROWS[:4, 3]].astype(np.float32)
    assert compare(model, proto, rows).ok
    node = node_of(proto, "Tree")
    splits = zip(listed(node, "nodes_values"), listed(node, "nodes_modes"), strict=True)
    set_attribute(node, "nodes_values", [value + 1e-4 * (mode == b"BRANCH_LEQ") for value, mode in splits])
    assert compare(model, proto, rows).verdict == "different"
