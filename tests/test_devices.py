"""Devices that run on any machine: Qualcomm's simulator, WebGPU on a software GPU, and Arm under qemu."""

from importlib.util import find_spec

import numpy as np
import pytest
from helpers import case, chain, model, needs, normal, only_finding, operators, repro, saved, to_float16

from onnxparity import UsageError, check, compare, dump

NPU = "ort:provider=qnn,provider_option=soc_model:57,enable_htp_fp16_precision:1"
X = {"x": normal(32, 64)}
W = {"v": normal(64, 256, seed=1) / 8, "w": normal(256, 64, seed=2) / 16}
on_a_device = [pytest.mark.slow, pytest.mark.device]
SIDES = {"webgpu": "ort:provider=webgpu", "web": "web:provider=webgpu", "arm": "ort:python=arm-python"}


@pytest.fixture
def qnn():
    needs(find_spec("onnxruntime_qnn"), "onnxruntime-qnn is not installed")


def device_fixture(*names):
    @pytest.fixture(params=[pytest.param(name, marks=on_a_device) for name in names])
    def fixture(request):
        for name in {request.param, "arm" if request.param == "arm" else "webgpu"}:
            request.getfixturevalue(name)
        return SIDES[request.param]

    return fixture


device, gpu = device_fixture("webgpu", "web", "arm"), device_fixture("webgpu", "web")


def network(activation="Relu", **weights):
    return chain(f"a = MatMul(x, v) b = {activation}(a) c = MatMul(b, w) y = Add(c, x)", "32,64", **W | weights)


def test_a_plugin_is_found_by_its_library_too_and_its_nodes_are_counted(qnn):
    import onnxruntime_qnn

    saved(network(), "m.onnx")
    backend = f"provider_option=backend_path:{onnxruntime_qnn.get_qnn_htp_path()}"
    result = compare("m.onnx", f"m.onnx@ort:provider_library={onnxruntime_qnn.get_library_path()},{backend}", X)
    assert list(result.coverage.placement["candidate"].values()) == [3]  # two are fused
    with pytest.raises(UsageError, match="cannot load the provider"):
        compare("m.onnx", "m.onnx@ort:provider_library=missing.so", X)


def test_a_provider_that_takes_no_node_gives_no_pass(qnn):
    saved(chain("y = Tanh(x)", "n,8"), "m.onnx")  # QNN takes only fixed shapes
    sample = {"x": normal(4, 8)}
    for result in compare("m.onnx", "m.onnx@ort:provider=qnn", sample), check("m.onnx@ort:provider=qnn", sample):
        assert result.verdict == "inconclusive" and "took none of the nodes" in result.summary
        assert "0 nodes of the candidate ran on QNN, and 1 fell back to CPU" in " ".join(str(result).split())


def test_an_npu_that_computes_in_float16_is_one_finding_and_passes_once_that_is_declared(qnn):
    saved(network(), "m.onnx")
    finding = only_finding(compare("m.onnx", f"m.onnx@{NPU}", X, search="none"), "precision")
    assert "precision=float16" in finding.fix.summary and finding.fix.verified
    assert compare("m.onnx", f"m.onnx@{NPU},precision=float16", X, search="none").verdict == "equivalent"


@pytest.mark.parametrize("declared", ["", ",precision=float16"])
def test_a_fault_beside_the_npus_float16_comes_first(qnn, declared):
    wrong = saved(network(w=W["w"] * 1.03), "wrong.onnx")
    findings = compare(network(), f"{wrong}@{NPU}{declared}", X, search="none").findings
    assert [each.cause for each in findings] == ["weights-differ", *([] if declared else ["precision"])]
    assert findings[0].candidate_nodes == ["c"]


def test_a_kernel_that_errs_only_as_the_npu_fuses_it_is_named(qnn):
    """Behind a MatMul, the simulator's Tanh is off by 0.004, which is 30 times its error alone."""
    saved(network("Tanh"), "m.onnx")
    finding = only_finding(compare("m.onnx", f"m.onnx@{NPU},precision=float16", X, search="none"), "runtime-kernel")
    assert finding.candidate_nodes == ["b"] and "run together" in finding.details[-1]


def test_a_value_that_overflows_on_the_npu_is_no_kernels_fault(qnn):
    saved(chain("a = Mul(x, k) b = Mul(a, a) y = Sqrt(b)", "32,64", k=200.0), "m.onnx")
    first = compare("m.onnx", f"m.onnx@{NPU},precision=float16", X, search="none").findings[0]
    assert first.cause == "precision" and "overflows" in first.summary and first.candidate_nodes == ["b"]


def test_a_recording_in_float16_is_told_from_one_with_a_small_fault():
    case("device_runs_in_float16")
    assert compare("model.onnx", "device.npz@recording:precision=float16").verdict == "equivalent"
    values = dict(np.load("device.npz"))
    np.savez("wrong.npz", **values | {"y": (values["y"] * 1.02).astype(np.float16).astype(np.float32)})
    assert compare("model.onnx", "wrong.npz@recording:precision=float16").verdict == "different"
    assert [each.cause for each in compare("model.onnx", "wrong.npz").findings] == ["unexplained", "precision"]
    # An error of float16's size, from a side that computes in float32.
    exact = {"x": values["x"], **dump("model.onnx", {"x": values["x"]}).arrays}
    np.savez("small.npz", **exact | {"y": exact["y"] * np.float32(1.0003)})
    only_finding(compare("model.onnx", "small.npz"), "unexplained")


def test_healthy_float16_passes_and_a_small_fault_is_found(device):
    healthy, wrong = (saved(to_float16(network(w=W["w"] * k)), f"{k}.onnx") for k in (1, 1.1))
    assert compare(network(), f"{healthy}@{device}", X).verdict == "equivalent"
    assert only_finding(compare(network(), f"{wrong}@{device}", X), "weights-differ").reference_nodes == ["c"]


def long_sum(terms):
    text = f"(float[16,{terms}] x) => (float[16,8] y) {{ pool = MatMul(x, w) y = Sub(pool, mean) }}"
    weights, rows = np.abs(normal(terms, 8)) / 8, np.abs(normal(16, terms, seed=1))
    return model(text, w=weights, mean=(rows @ weights).mean(0)), {"x": rows}


@pytest.mark.parametrize("terms", [2048, 16384])
def test_a_long_sum_is_ruined_on_the_device_and_fixed_there(device, terms):
    exact, rows = long_sum(terms)
    side = f"{saved(to_float16(exact), 'half.onnx')}@{device}"
    result = compare(exact, side, rows, fix="fixed.onnx", search="none")
    finding = only_finding(result, "precision")
    assert finding.candidate_nodes == ["pool"] and finding.fix.verified
    assert compare(exact, f"fixed.onnx@{device}", rows, search="none").ok


def test_the_allowance_for_a_devices_long_sums_hides_no_wrong_weight(device):
    text, weights = "(float[16,2048] x) => (float[16,8] y) { y = MatMul(x, w) }", normal(2048, 8)
    exact, rows = model(text, w=weights), {"x": normal(16, 2048, seed=1)}
    healthy, wrong = (saved(to_float16(model(text, w=weights * k)), f"{k}.onnx") for k in (1, 1.02))
    assert compare(exact, f"{healthy}@{device}", rows, search="none").ok
    only_finding(compare(exact, f"{wrong}@{device}", rows, search="none"), "weights-differ")


def test_a_long_sum_is_a_note_on_x86():
    exact, rows = long_sum(2048)
    result = compare(exact, to_float16(exact), rows)
    assert result.ok and [note for note in result.notes if "MatMul pool adds 2,048 terms" in note]
    assert not compare(network(), to_float16(network()), X).notes


@pytest.mark.parametrize(("half", "scale", "advice"), [(True, 12, "in float32"), (False, 100, "forceCpuNodeNames")])
def test_a_wrong_kernel_is_named_reproduced_and_avoided(gpu, half, scale, advice):
    """WebGPU's ReduceLogSumExp does not take the largest term out first, and so overflows."""
    body = "t = Sin(x) a = Mul(t, k) total = ReduceLogSumExp<axes=[1]>(a) y = Add(total, a)"
    exact = chain(body, "32,64", k=float(scale))
    side = f"{saved(to_float16(exact) if half else exact, 'm.onnx')}@{gpu}"
    result = compare(exact, side, X, repro="repro", fix="fixed.onnx", search="none")
    finding = only_finding(result, "runtime-kernel")
    assert finding.candidate_nodes == ["total"] and advice in finding.fix.summary and finding.fix.verified
    assert repro() == 1 and "ReduceLogSumExp" in operators("repro/candidate.onnx")
    assert compare(exact, f"fixed.onnx@{gpu}" if half else f"{side},cpu_nodes=total", X, search="none").ok


def test_a_side_that_is_declared_float16_is_judged_so_though_its_runtime_computes_in_float32():
    saved(network(), "m.onnx")
    saved(chain("a = Mul(x, k) b = Mul(a, a) y = Sqrt(b)", "32,64", k=1000.0), "loud.onnx")
    assert compare("m.onnx", "m.onnx@ort:precision=float16", X).ok
    finding = only_finding(compare("loud.onnx", "loud.onnx@ort:precision=float16", X), "precision")
    assert "overflows" in finding.summary and finding.candidate_nodes == ["b"]
