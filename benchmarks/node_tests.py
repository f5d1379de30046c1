"""Run ONNX's own node tests, from the installed package, as `compare test_data_set_0 model.onnx`.

Counts tracebacks, false alarms (ONNX Runtime passes the test, and is within 1e-6) and missed alterations (one float32
output element above 0.1, changed by 1%), and lists the tests that pass ONNX's own tolerance but not ours.
The exit code is 1 for any of those, but for two known tests in that list, or if no test passes.
"""

import tempfile
import traceback
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from harness import expect, parser_for, run
from onnx import numpy_helper

import onnxparity
from onnxparity.tensors.values import flatten, is_float

# As docs/benchmarks.md records: these pass ONNX's tolerance and not ours. Their recordings may have been rounded.
KNOWN_STRICTER = {"test_averagepool_2d_ceil_last_window_starts_on_pad", "test_gridsample_bicubic"}


def as_value(data):
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    return data if data is None or isinstance(data, list) else np.asarray(data)


def write_values(folder, kind, declared, values):
    for index, (info, value) in enumerate(zip(declared, values, strict=False)):
        convert = {"sequence_type": numpy_helper.from_list, "optional_type": numpy_helper.from_optional}
        proto = convert.get(info.type.WhichOneof("value"), numpy_helper.from_array)(value, info.name)
        (folder / f"{kind}_{index}.pb").write_bytes(proto.SerializeToString())


def matches(expected, actual, rtol, atol):
    def close(one, other):
        if one.shape != other.shape or not is_float(one.dtype):
            return np.array_equal(one, other)
        return np.allclose(other.astype(float), one.astype(float), rtol, atol, equal_nan=True)

    return all(name in actual and close(array, actual[name]) for name, array in expected.items())


def altered(outputs):
    for index, value in enumerate(outputs):
        if isinstance(value, np.ndarray) and value.dtype == np.float32:
            places = np.flatnonzero(np.isfinite(value) & (np.abs(value) > 0.1) & (np.abs(value) < 1e38))
            if places.size:
                changed = value.copy()
                changed.flat[places[places.size // 2]] *= 1.01
                return [*outputs[:index], changed, *outputs[index + 1 :]]
    return None


def classify(test, folder):
    model, data = folder / "model.onnx", folder / "test_data_set_0"
    data.mkdir()
    onnx.save(test.model, model)
    graph = test.model.graph
    inputs, outputs = ([as_value(value) for value in values] for values in test.data_sets[0])
    write_values(data, "input", graph.input, inputs)
    write_values(data, "output", graph.output, outputs)
    try:
        result = onnxparity.compare(data, model)
    except onnxparity.UsageError:
        return ["refused"]
    kinds = [result.verdict]
    if result.verdict in ("different", "invalid"):
        expected = flatten({info.name: value for info, value in zip(graph.output, outputs, strict=False)})
        actual = onnxparity.dump(model, data).arrays
        if matches(expected, actual, test.rtol, test.atol):
            kinds.append("FALSE ALARM" if matches(expected, actual, 1e-6, 1e-6) else "STRICTER than ONNX")
    if result.ok and (changed := altered(outputs)):
        write_values(data, "output", graph.output, changed)
        kinds.append("alteration MISSED" if onnxparity.compare(data, model).ok else "alteration caught")
    return kinds


def outcome(test):
    with tempfile.TemporaryDirectory() as folder:
        try:
            return test.name, classify(test, Path(folder))
        except Exception:
            print(test.name, traceback.format_exc(), flush=True)
            return test.name, ["TRACEBACK"]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--names", nargs="+", help="only the tests whose names hold one of these")
    parser.add_argument("--every", type=int, help="only every Nth test (default: 10, or 1 with --names)")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    every = options.every or (1 if options.names else 10)
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.loader import load_model_tests

        tests = load_model_tests(kind="node")[::every]
    tests = [test for test in tests if not options.names or any(part in test.name for part in options.names)]
    names = defaultdict(list)
    with ProcessPoolExecutor(options.jobs) as pool:
        for name, kinds in pool.map(outcome, tests):
            print(name, *kinds, flush=True)
            for kind in kinds:
                names[kind].append(name)
    print(f"\n{len(tests)} tests")
    for kind, found in sorted(names.items()):
        print(f"{kind}: {len(found)}", *(found if not kind.islower() else ()))
    expect(names["identical"] or names["equivalent"], f"none of {len(tests)} tests passes")
    for kind in ("TRACEBACK", "FALSE ALARM", "alteration MISSED"):
        expect(not names[kind], f"{kind}: {' '.join(names[kind])}")
    stricter = sorted(set(names["STRICTER than ONNX"]) - KNOWN_STRICTER)
    expect(not stricter, f"STRICTER than ONNX: {' '.join(stricter)}")


if __name__ == "__main__":
    run(main)
