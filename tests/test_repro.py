"""--repro: small, standalone, failing while the fault is there and passing once it is gone."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import upstream
from helpers import CASES, case, chain, model, normal, operators, repro, run, saved
from onnx.numpy_helper import to_array

from onnxparity import UsageError, check, compare

FAULTS = [path.name for path in sorted((CASES / "graphs").iterdir()) if not path.name.startswith("clean")]


@pytest.mark.parametrize("name", FAULTS)
def test_every_fault_between_two_files(name):
    known = case(name)
    result = compare(*known["args"][1:3], "inputs.npz", repro="repro")
    places = known["expect"].get("each_of") or [known["expect"]["nodes"]]
    for folder, nodes in zip(["repro", "repro/finding-2"], places, strict=False):
        assert repro(folder) == 1, result
        models = list(Path(folder).glob("*.onnx"))
        assert models and all(len(operators(path)) <= len(nodes) + 3 for path in models)
    report = Path("repro/report.md").read_text()
    assert "onnxruntime 1." in report and ("expected" in report or "checker" in report)


def linear(factor=1.0, activation="Tanh"):
    body = f"a = Sin(x) b = MatMul(a, w) c = {activation}(b) y = Mul(c, c)"
    return chain(body, "n,64", w=normal(64, 64) * np.float32(factor) / 8)


def test_it_shrinks_weights_too_and_passes_once_the_fault_is_gone():
    compare(linear(), linear(1.02), {"x": normal(16, 64)}, repro="repro")
    assert repro() == 1 and operators("repro/candidate.onnx") == ["MatMul"]
    assert np.load("repro/inputs.npz")["a"].size == 1
    onnx.checker.check_model("repro/candidate.onnx", full_check=True)
    shutil.copy("repro/reference.onnx", "repro/candidate.onnx")
    assert repro() == 0
    Path("repro/candidate.onnx").unlink()
    assert repro() == 2


def test_one_wrong_weight_is_kept_in_view():
    weights = normal(64, 64)
    wrong = weights.copy()
    wrong[41, 53] += 0.5
    compare(*(chain("y = MatMul(x, w)", "4,64", w=each) for each in (weights, wrong)), repro="repro")
    (kept,) = onnx.load("repro/candidate.onnx").graph.initializer
    assert repro() == 1 and wrong[41, 53] in to_array(kept) and to_array(kept).size <= 16


def test_random_weights_leave_none_of_the_users_numbers():
    weights, x = normal(16, 16, seed=5), normal(4, 16, seed=1)
    sides = [chain(f"y = Gemm<alpha={alpha}>(x, w)", "4,16", w=weights) for alpha in (1.0, 1.5)]
    result = compare(*sides, {"x": x}, repro="repro", random_weights=True)
    assert repro() == 1 and "The weights and inputs are random" in result.repro.summary
    for path in Path("repro").glob("*.onnx"):
        assert not np.isin(to_array(onnx.load(path).graph.initializer[0]), weights).any()


def test_weights_that_are_the_fault_stay_and_are_named():
    result = compare(linear(), linear(1.02), repro="repro", random_weights=True)
    assert repro() == 1 and 'still yours: "w"' in result.repro.summary


def test_weights_inside_a_body_are_named():
    def looping(trips):
        nodes = "d = Identity(c) k = Constant<value=float[4]{1,2,3,4}>() t = Mul(s, k)"
        body = f"b(int64 i, bool c, float[4] s) => (bool d, float[4] t) {{ {nodes} }}"
        return model(f"(float[4] x) => (float[4] y) {{ y = Loop<body={body}>(n, go, x) }}", n=trips, go=True)

    assert "still yours: Loop y" in compare(looping(2), looping(3), repro="repro", random_weights=True).repro.summary


@upstream.relies_on("ort_int_reciprocal_mul")
def test_a_runtimes_optimizer_is_reproduced_with_and_without_it():
    case("ort_int_reciprocal_mul")
    check("model.onnx", "inputs.npz", repro="repro")
    assert repro() == 1 and operators("repro/candidate.onnx") == ["Div", "Mul"]
    script = Path("repro/repro.py")
    cured = script.read_text().replace(", {})])", ", {})], disabled_optimizers=['DivMulFusion'])")
    script.write_text(cured)
    assert repro() == 0


@upstream.relies_on("ort_cast_div_mul_dangling")
def test_a_model_that_does_not_load():
    case("ort_cast_div_mul_dangling")
    assert check("model.onnx", "inputs.npz", repro="repro").verdict == "crashed" and repro() == 1


def test_rows_that_mix():
    case("gru_time_axis_as_batch")
    check("model.onnx", repro="repro")
    assert repro() == 1
    shutil.copy(CASES / "serving/clean_gru_batch_first/model.onnx", "model.onnx")
    assert repro() == 0


def test_a_module_gets_its_smallest_call():
    Path("model.py").write_text(
        "import torch\n"
        "class Shifted(torch.nn.Module):\n"
        "    def forward(self, x, *, gain=2.0):\n"
        "        return {'y': torch.relu(x) * gain}\n"
        "def build():\n"
        "    return Shifted()\n"
    )
    saved(chain("a = Abs(x) y = Add(a, a)", "batch,8"), "model.onnx")
    compare("model.py:build", "model.onnx", {"x": normal(32, 8)}, repro="repro")
    assert repro() == 1 and np.load("repro/inputs.npz")["x"].shape == (1, 8)
    saved(chain("a = Relu(x) y = Add(a, a)", "batch,8"), "model.onnx")
    assert repro() == 0


def test_a_live_module_leaves_its_answer():
    import torch

    compare(torch.nn.ReLU(), chain("y = Abs(x)"), repro="repro")
    assert repro() == 1 and "torch" not in Path("repro/repro.py").read_text()


def test_names_stay_text():
    name = '"""\nopen("touched", "w")#```<b>{{ 1 }}\'\\'
    sides = [model(f"(float[4] x) => (float[4] y) {{ y = {op}(x) }}") for op in ("Abs", "Neg")]
    for side in sides:
        side.graph.node[0].name = side.graph.node[0].input[0] = side.graph.input[0].name = name
    compare(*sides, repro="repro")
    assert repro() == 1 and not list(Path().rglob("touched"))
    assert all(line.startswith("    ") for line in Path("repro/report.md").read_text().splitlines() if "<b>" in line)


def test_only_an_earlier_reproduction_is_replaced():
    known = case("two_faults_among_folds")
    assert run(*known["args"], "--repro", "repro").code == 1 and Path("repro/finding-2/repro.py").exists()
    compare(linear(), linear(activation="Erf"), repro="repro")
    assert operators("repro/candidate.onnx") == ["Erf"] and not Path("repro/finding-2/repro.py").exists()
    with pytest.raises(UsageError, match=r"will not overwrite inputs\.npz"):
        compare("before.onnx", "after.onnx", repro=".")
    with pytest.raises(UsageError, match="this run reads that file"):
        compare("repro/reference.onnx", "repro/candidate.onnx", repro="repro")
    with pytest.raises(UsageError, match="two different outputs"):
        compare("before.onnx", "after.onnx", repro="repro", fix="repro/candidate.onnx")
    assert compare(linear(), linear(), repro="none").repro.path is None and not Path("none").exists()
