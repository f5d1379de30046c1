"""A plain Python function as a side."""

import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import case, chain, model, normal, only_finding, quantized, repro, run, saved, to_float16

from onnxparity import UsageError, check, compare

pytestmark = pytest.mark.quick

X = {"x": normal(4, 8)}
W = normal(8, 8, seed=1)
LAYER = chain("h = MatMul(x, w) y = Tanh(h)", "n,8", w=W)


def layer(x):
    return np.tanh(x @ W)


@pytest.mark.parametrize("inputs", [X, None], ids=["given", "generated"])
@pytest.mark.parametrize("swap", [False, True])
def test_it_is_judged_like_any_side(inputs, swap):
    def compared(function):
        return compare(*(function, LAYER)[:: -1 if swap else 1], inputs)

    assert compared(layer).ok
    assert compared(lambda x: np.tanh(x.astype(np.float64) @ W)).ok
    only_finding(compared(lambda x: layer(x) * 1.001), "unexplained")


def test_the_search_varies_its_inputs():
    result = compare(lambda x: layer(x[:4]), LAYER, X)
    assert result.verdict == "different" and len(result.failing_input["x"]) > 4


@pytest.mark.parametrize("reduce", [to_float16, lambda proto: quantized(proto, X["x"])], ids=["float16", "int8"])
def test_a_reduced_graph_gets_its_rounding_and_no_more(reduce):
    assert compare(layer, reduce(LAYER), X).verdict == "equivalent"
    assert compare(lambda x: layer(x[:, ::-1]), reduce(LAYER), X).verdict == "different"


def test_arguments_and_results_go_by_name_or_position():
    both = model("(float[3] a, float[3] b) => (float[3] total, float[3] gap) { total = Add(a, b) gap = Sub(a, b) }")
    assert compare(lambda b, a: {"gap": a - b, "total": a + b}, both).verdict == "identical"
    assert compare(lambda first, second: (first + second, (first - second).tolist()), both).ok
    only_finding(compare(lambda a, b: (a - b, a + b), both), "names-swapped")
    assert compare(np.tanh, chain("y = Tanh(x)"), X).ok


def test_two_functions_need_inputs():
    assert compare(layer, lambda x: np.tanh(np.einsum("ij,jk", x, W)), X).ok
    assert compare(layer, np.tanh, X).verdict == "different"
    with pytest.raises(UsageError, match="--inputs"):
        compare(layer, layer)


def test_writing_into_arguments_or_a_buffer_hides_no_difference():
    buffer = np.empty((4, 8), np.float32)

    def in_place(x):
        x *= 2
        return x

    assert compare(in_place, chain("y = Identity(x)"), X).verdict == "different"
    assert compare(in_place, chain("y = Add(x, x)"), X).verdict == "identical"
    pair = (lambda x: np.add(x, 1, out=buffer)), (lambda x: np.add(x, 2, out=buffer))
    assert compare(*pair, X, search="none").verdict == "different"


def test_check_finds_randomness_and_mixed_rows():
    generator = np.random.default_rng(0)
    assert check(layer, X, batch_axis=0).ok
    only_finding(check(lambda x: x + generator.random(), X), "nondeterminism")
    only_finding(check(lambda x: x - x.mean(0), X, batch_axis=0), "batch-dependence")


def test_an_exception_shows_the_users_line():
    with pytest.raises(UsageError, match=r"(?s)test_functions.py.*KeyError"):
        compare(lambda x: {}["scale"], LAYER, X)


@pytest.mark.parametrize(
    ("side", "told"),
    [(lambda: 0, 'the function takes no input "x"'), (lambda x: None, "no output"), (dict, "not type")],
)
def test_what_cannot_be_a_side_is_refused(side, told):
    with pytest.raises(UsageError, match=told):
        compare(side, LAYER, X)


def test_it_needs_no_pytorch_and_a_module_names_the_extra():
    hidden = "import sys\nsys.modules['torch'] = None\n"
    Path("plain.py").write_text(f"{hidden}import numpy\ndef build(): return numpy.tanh")
    Path("module.py").write_text(f"{hidden}import torch\n")
    graph = saved(chain("y = Tanh(x)"), "m.onnx")
    assert compare(f"plain.py@torch:python={sys.executable}", graph).ok
    with pytest.raises(UsageError, match=r"onnxparity\[torch\]"):
        compare("module.py", graph)


def test_a_reproduction_calls_it():
    assert run(*case("plain_function_differs")["args"], "--repro", "repro").code == 1
    assert repro() == 1
    Path("model.py").write_text(Path("model.py").read_text().replace("ddof=1", "ddof=0"))
    assert repro() == 0
