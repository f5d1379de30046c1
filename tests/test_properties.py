"""Seeded property tests of the parts that everything else stands on."""

import io
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from helpers import chain, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from onnxparity import compare
from onnxparity.evidence.bisect import minimal, shortest_prefix
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.graph.load import model_from
from onnxparity.graph.model import in_order
from onnxparity.inputs.generate import Hints
from onnxparity.inputs.roles import Roles
from onnxparity.inputs.vary import Variations
from onnxparity.sides.workspace import Mappings
from onnxparity.tensors.distance import length_of_difference, signal_of
from onnxparity.tensors.files import read_samples, write_arrays
from onnxparity.tensors.values import Spec, cast, flatten, in_chunks, same_bits
from onnxparity.workers.wire import Channel

pytestmark = pytest.mark.quick

SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
PLAIN = arrays.arrays(st.sampled_from(["bool", "i1", "u2", "i8", "f2", "f4", "f8"]), SHAPES)
NARROW = st.builds(
    np.ndarray.astype,
    arrays.arrays("i1", SHAPES, elements=st.integers(-7, 7)),
    st.sampled_from([ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4]),
)
NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0\\"), min_size=1)


def contents(values):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in flatten(values).items()}


@given(st.dictionaries(NAMES, PLAIN | NARROW, min_size=1), st.sampled_from([".npz", ".safetensors"]))
def test_arrays_come_back_from_a_file_as_they_were(values, suffix):
    with tempfile.TemporaryDirectory() as folder:
        write_arrays(path := Path(folder, f"values{suffix}"), values)
        assert contents(read_samples(path)[0]) == contents(values)


@given(st.dictionaries(NAMES, PLAIN | NARROW | st.lists(PLAIN, max_size=2)), st.integers(0, 40_000))
def test_values_cross_the_wire_as_they_were(values, size):
    values["large"] = normal(size, 2).T
    with tempfile.TemporaryDirectory() as folder:
        pipe = io.BytesIO()
        Channel(pipe, pipe, Path(folder)).send(values)
        pipe.seek(0)
        assert contents(Channel(pipe, pipe, Path(folder), Mappings(1 << 20).own).receive()) == contents(values)


@given(PLAIN | NARROW)
def test_every_value_is_within_its_own_allowance(array):
    assert Allowance.around({"y": array}).score({"y": array.copy()}) == 0


@given(st.sets(st.integers(0, 39), min_size=1, max_size=4))
def test_bisection_finds_exactly_what_is_needed(needed):
    assert minimal(range(40), needed.issubset) == sorted(needed)
    assert shortest_prefix(range(40), needed.issubset)[-1] == max(needed)


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 9))
def test_quick_variations_stay_meaningful(seed, batch, length):
    ids = np.random.default_rng(seed).integers(0, 30, (batch, length))
    specs = {name: Spec(ids.dtype, ("batch", "length")) for name in ("ids", "mask")}
    sample = {"ids": ids, "mask": np.ones_like(ids)}
    for variation in Variations(sample, specs, Roles({"ids": 30}), Hints(), seed).quick():
        varied, mask = variation.sample.values()
        assert varied.shape == mask.shape and varied.dtype == mask.dtype == ids.dtype
        assert -30 <= varied.min() <= varied.max() < 30
        assert set(mask.flat) <= {0, 1} and (mask.size == 1 or mask.any(axis=-1).all())


@st.composite
def programs(draw):
    """Random graphs in which every value reaches the output."""
    lines = []
    for index in range(1, draw(st.integers(4, 20))):
        earlier = f"v{draw(st.integers(0, index - 1))}"
        call = draw(st.sampled_from(["Sin({0})", "Tanh({0})", "MatMul({0}, w)", "Add({0}, {1})", "Mul({0}, s)"]))
        lines.append(f"v{index} = {call.format(f'v{index - 1}', earlier)}")
    return ["v0 = Erf(x)", *lines, f"y = Neg(v{len(lines)})"]


def built(lines):
    return chain(" ".join(lines), w=np.linalg.qr(normal(8, 8))[0], s=1 + normal(8) / 4)


@given(programs(), st.randoms())
def test_any_order_of_nodes_is_sorted_into_one_that_runs(lines, random):
    nodes = list(model_from(built(lines), Path("model.onnx")).graph.nodes)
    random.shuffle(nodes)
    assert [node.label for node in in_order(nodes)] == [line.split()[0] for line in lines]


@settings(max_examples=12)
@given(programs(), st.data())
def test_one_changed_node_is_the_one_finding_under_other_names(lines, data):
    index = data.draw(st.integers(1, len(lines) - 2))
    changed = [*lines[:index], f"v{index} = Cos(v{index - 1})", *lines[index + 1 :]]
    result = compare(built(lines), built([line.replace("v", "other") for line in changed]), search="none")
    assert [finding.candidate_nodes for finding in result.findings] == [[f"other{index}"]], result


@given(st.integers(0, 200_000), st.integers(0, 9))
def test_work_in_chunks_gives_what_work_on_the_whole_does(size, seed):
    one, other = (normal(size, seed=seed + offset) + 3 for offset in (0, 10))
    np.testing.assert_array_equal(in_chunks(np.subtract, one, other), one - other)
    signal, error = signal_of(one, other), np.linalg.norm(np.float64(other) - one)
    assert length_of_difference(one, other) == pytest.approx(error)
    if size >= 8:
        assert (signal.spread, signal.noise) == pytest.approx((np.float64(one).std(), error / size**0.5))


def test_every_float16_widens_to_the_bits_that_numpy_gives():
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert cast(every, np.dtype(np.float32)).tobytes() == every.astype(np.float32).tobytes()


@pytest.mark.parametrize("others", [[np.inf, 65519.99, 65520, 1e30, 1e-45], [np.nan]])
def test_floats_at_and_beside_every_tie_narrow_to_the_bits_that_numpy_gives(others):
    finite = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    sizes = np.concatenate([finite, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.float32(others)])
    numbers = np.stack([sizes, -sizes]).T
    with np.errstate(over="ignore"):
        assert cast(numbers, np.dtype(np.float16)).tobytes() == numbers.astype(np.float16).tobytes()


@pytest.mark.parametrize("place", [0, 100_000, -1])
def test_one_changed_element_of_a_large_array_with_a_nan_is_not_the_same_bits(place):
    array = np.append(normal(100_003), np.float32([np.nan, *range(100_000)]))
    changed = array.copy()
    assert same_bits(array, changed)
    changed[place] += 1
    assert not same_bits(array, changed)
