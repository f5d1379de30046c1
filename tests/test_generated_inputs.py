from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from helpers import model, normal
from hypothesis import given
from hypothesis import strategies as st

from onnxparity import compare
from onnxparity.graph.load import model_from
from onnxparity.inputs.generate import Hints, generate
from onnxparity.inputs.roles import Roles
from onnxparity.inputs.vary import Variations

pytestmark = pytest.mark.quick


class Inputs:
    def __init__(self, *protos, seed=0, ranges=None):
        self.roles, self.hints, self.seed = Roles(), Hints(ranges=ranges or {}), seed
        for proto in protos:
            graph = model_from(proto, Path("model.onnx")).graph
            self.roles.learn(graph, {name: name for name in graph.inputs})
        self.specs = {name: graph.spec(name) for name in graph.inputs}
        self.attempts = list(generate(self.specs, self.roles, self.hints, seed))
        self.first = self.attempts[0]

    def variations(self, sample=None):
        return Variations(sample or self.first, self.specs, self.roles, self.hints, self.seed)

    def quick(self, sample=None):
        return {each.description: each.sample for each in self.variations(sample).quick()}


def quantized(scale, zero, before="a = Identity(x)", shape="n,3,64", **weights):
    body = f"{before}  q = QuantizeLinear(a, s, z)  y = DequantizeLinear(q, s, z)"
    return model(f"(float[{shape}] x) => (float[{shape}] y) {{ {body} }}", s=scale, z=np.uint8(zero), **weights)


@given(st.integers(0, 99), st.floats(1e-3, 10), st.integers(0, 255))
def test_generated_and_quick_values_lie_inside_the_calibrated_range(seed, scale, zero):
    inputs = Inputs(quantized(scale, zero), seed=seed)
    for sample in (*inputs.attempts, *inputs.quick().values()):
        steps = sample["x"] / scale + zero
        assert sample["x"].dtype == np.float32 and -0.01 <= steps.min() <= steps.max() <= 255.01
        assert np.mean((sample["x"] != 0) & (np.abs(steps - 127.5) > 127.49)) < 0.1


def test_a_range_around_zero_gives_a_bell_and_a_range_of_pixels_is_filled():
    assert Inputs(quantized(8 / 255, 128)).first["x"].std() == pytest.approx(1, abs=0.15)
    for white in (1, 255):
        assert Inputs(quantized(white / 255, 0)).first["x"].mean() == pytest.approx(white / 2, rel=0.1)


def test_the_range_is_traced_back_through_each_channels_normalization():
    mean, deviation = np.array([[5.0], [-300], [0]]), np.array([[0.1], [20], [-1]])
    inputs = Inputs(quantized(8 / 255, 128, "c = Sub(x, m)  d = Div(c, k)  a = Identity(d)", m=mean, k=deviation))
    for sample in (inputs.first, inputs.quick()["other values"], inputs.quick()["n=3"]):
        seen = (sample["x"] - mean) / deviation
        assert np.abs(seen).max() < 4.1 and np.allclose(seen.std(axis=(0, 2)), 1, atol=0.3)


def test_the_narrower_of_two_files_ranges_holds():
    assert Inputs(quantized(1.0, 128), quantized(0.01, 0)).first["x"].max() <= 2.55


def test_a_given_range_wins_and_extremes_leave_the_calibrated_one():
    inputs = Inputs(quantized(1 / 255, 0), ranges={"x": (5, 9)})
    assert all(sample["x"].min() >= 5 for sample in (inputs.first, *inputs.quick().values()))
    thorough = list(islice(Inputs(quantized(1 / 255, 0)).variations().thorough(), 40))
    assert {each.extreme for each in thorough if (each.sample["x"] > 1.001).any()} == {True}


def encoder(keys, values, default=-1):
    return model(
        f"(string[n] x) => (int64[n] y) {{ y = ai.onnx.ml.LabelEncoder<default_int64 = {default}, "
        f"keys_strings = {list(keys)}, values_int64s = {list(values)}>(x) }}".replace("'", '"')
    )


WORDS = [f"w{index}" for index in range(3000)]


def test_the_differing_keys_among_thousands_come_first_and_reach_given_inputs():
    values = [*range(2000), 7, *range(2001, 3000)]
    inputs = Inputs(encoder(WORDS, range(3000)), encoder([*WORDS[:-1], "new"], values))
    assert inputs.first["x"][:3].tolist() == ["w2999", "new", "w2000"] and set(inputs.first["x"][3:]) <= {*WORDS, "new"}
    assert set(inputs.attempts[-1]["x"]) <= set(WORDS[:-1])
    varied = [sample["x"][0] for sample in inputs.quick({"x": np.array(["w1"], object)}).values()]
    assert varied[:3] == ["w2999", "new", "w2000"]


def test_a_default_that_differs_is_still_met():
    assert compare(encoder("ab", [0, 1]), encoder("ab", [0, 1], default=0)).verdict == "different"


@pytest.mark.parametrize(
    "take",
    [
        "a = ai.onnx.ml.ArrayFeatureExtractor(x, one)  b = ai.onnx.ml.ArrayFeatureExtractor(x, two)",
        "a = Gather<axis = 1>(x, one)  b = Slice(x, two, three, one)",
        "free, a, b = Split<axis = -1>(x)",
        "both = Concat<axis = 1>(x, x)  a = Gather<axis = 1>(both, four)  b = Gather<axis = 1>(both, two)",
    ],
)
def test_each_column_gets_its_own_categories(take):
    text = f"""(float[n,3] x) => (float[n,1,2] y, float[n,1,2] z) {{ {take}  whole = Cast<to = 7>(b)
        y = ai.onnx.ml.OneHotEncoder<cats_int64s = [10, 20]>(a)
        z = ai.onnx.ml.OneHotEncoder<cats_int64s = [300, 400]>(whole) }}"""
    inputs = Inputs(model(text, one=[1], two=[2], three=[3], four=[4]))
    quick = inputs.quick()
    assert quick.pop("a key that no side lists")["x"][0, 1:].tolist() == [21, 401]
    assert np.abs(inputs.first["x"][:, 0]).max() < 5
    for sample in (inputs.first, *quick.values()):
        assert set(sample["x"][:, 1]) <= {10, 20} and set(sample["x"][:, 2]) <= {300, 400}


def test_a_special_token_stands_among_ordinary_ones():
    text = "(int64[1,16] ids) => (bool[1,16] y, float[1,16,2] z) { y = Equal(ids, pad)  z = Gather(table, ids) }"
    inputs = Inputs(*(model(text, pad=pad, table=normal(5000, 2)) for pad in (77, 78)))
    ids = inputs.quick()["keys that only the candidate lists"]["ids"]
    assert (ids == 78).sum() == 8 and np.unique(inputs.first["ids"]).size > 8


@pytest.mark.parametrize(
    "text",
    [
        """(string[n] x) => (float[3] y) { y = TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 2,
           max_skip_count = 0, ngram_counts = [0, 2], ngram_indexes = [0, 1, 2],
           pool_strings = ["p", "q", "r", "%s"]>(x) }""",
        """(map(string, float) x) => (float[1,2] y) {
           y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["p", "%s"]>(x) }""",
        """(string[n] x) => (int64[n] y) {
           y = ai.onnx.ml.CategoryMapper<cats_strings = ["p", "%s"], cats_int64s = [1, 2]>(x) }""",
    ],
    ids=["TfIdfVectorizer", "DictVectorizer", "CategoryMapper"],
)
def test_a_misspelt_word_is_found_without_inputs(text):
    assert compare(model(text % "oslo"), model(text % "Oslo")).verdict == "different"


@given(st.integers(0, 99))
def test_the_new_rows_of_a_larger_batch_differ_and_stay_valid(seed):
    text = """(float[batch,8] x, int64[batch,8] ids, int64[batch,8] mask) => (float[batch,8] y) {
        e = Gather(table, ids)  y = Add(e, x) }"""
    inputs = Inputs(model(text, table=normal(30)), seed=seed)
    sample = {"x": normal(1, 8), "ids": np.arange(2, 26, 3)[None], "mask": np.ones((1, 8), np.int64)}
    larger = inputs.quick(sample)["batch=2"]
    for name, array in larger.items():
        assert array.dtype == sample[name].dtype and (array[0] == sample[name]).all() and (array[1] != array[0]).any()
    assert 0 <= larger["ids"].min() <= larger["ids"].max() < 30 and larger["mask"][1].tolist() == [1] * 6 + [0] * 2
    (tiled,) = inputs.variations(sample).sizes()
    assert all((array == sample[name]).all() for name, array in tiled.sample.items())
