"""`compare --app`, and `--fix` for a folder."""

import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import rewrites
from helpers import CASES, chain, model, normal, only_finding, report_of, run, saved, to_float16
from onnx import numpy_helper

from onnxparity import UsageError, compare

APP = [sys.executable, "app.py"]
HEAD = """import numpy as np, onnxruntime as ort
rng = np.random.default_rng(0)
def load(name): return ort.InferenceSession(f"before/{name}.onnx")
def frame(): return rng.standard_normal((4, 8), np.float32)
"""
STREAM = """tracker, state = load("tracker"), np.full((4, 8), 6, np.float32)
for _ in range(100):
    score, state = tracker.run(None, {"x": frame(), "state": state})
"""
TWO_STAGES = """first, second = load("first"), load("second")
for step in range(6):
    second.run(None, {"x": first.run(None, {"x": frame() * (1 + step)})[0]})
"""


def application(program, **files):
    """Write the program, and for each file its reference and its candidate."""
    for name, protos in files.items():
        for folder, proto in zip(("before", "after"), protos, strict=True):
            Path(folder).mkdir(exist_ok=True)
            saved(proto, f"{folder}/{name}.onnx")
    Path("app.py").write_text(HEAD + program)


def under_the_app(candidate="after", **options):
    return compare("before", candidate, app=APP, **options)


def halved(proto):
    return proto, to_float16(proto)


def layer(seed=0, after="y = Identity(h)", **more):
    return chain(f"h = MatMul(x, w) {after}", w=normal(8, 8, seed=seed), **more)


def tracker(keep):
    text = """(float[4,8] x, float[4,8] state) => (float[4,8] score, float[4,8] next) {
        decay = Mul(state, keep) learn = Mul(x, rate) next = Add(decay, learn) score = Sub(x, next) }"""
    return model(text, keep=keep, rate=1 - keep)


def drifting():
    """The state is so large that float16 loses what each step adds."""
    text = """(float[4,8] x, float[4,8] state) => (float[4,8] score, float[4,8] next) {
        next = Add(state, step) moved = Mul(next, gain) score = Sub(x, moved) }"""
    return model(text, step=0.0019, gain=1.0)


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()}


def test_a_fault_is_named_by_file_call_and_node_and_the_fixed_folder_passes():
    clipped = layer(1, "y = Clip(h, low, high)", low=-45.0, high=45.0)
    application(TWO_STAGES, first=halved(layer()), second=(layer(1), clipped))
    Path("after/settings.json").write_text("{}")
    before = contents("before", "after")
    result = under_the_app(fix="fixed", html="page.html")
    finding = only_finding(result, "graph-rewrite")
    assert (finding.file, finding.candidate_nodes) == ("second.onnx", ["y"]) and 0 < finding.call < 6
    assert f"second.onnx, call {finding.call}" in str(result) and "second.onnx, call" in Path("page.html").read_text()
    assert contents("before", "after") == before and result.fix.path == "fixed"
    assert Path("fixed/first.onnx").read_bytes() == before[Path("after/first.onnx")]
    assert Path("fixed/settings.json").exists() and under_the_app("fixed").verdict == "equivalent"
    with pytest.raises(UsageError, match="it exists"):
        under_the_app(fix="fixed")


def test_a_drift_is_found_though_each_call_agrees_and_the_state_is_kept_wide():
    program = 'front = load("front")\n' + STREAM.replace("frame()", 'front.run(None, {"x": frame()})[0]')
    application(program, front=halved(chain("y = Tanh(x)")), tracker=halved(drifting()))
    finding = only_finding(result := under_the_app(fix="fixed"), "precision")
    assert finding.file == "tracker.onnx" and 5 < finding.call < 99 and finding.reference_nodes == ["next"]
    assert finding.fix.verified and result.fix.path
    assert onnx.TensorProto.FLOAT16 in {each.data_type for each in onnx.load("fixed/tracker.onnx").graph.initializer}


def test_a_state_whose_values_are_alike_is_no_false_alarm_and_a_wrong_one_is_caught():
    application(STREAM, tracker=halved(tracker(0.97)))
    assert under_the_app().verdict == "equivalent"
    application(STREAM, tracker=(tracker(0.97), to_float16(tracker(0.96))))
    result = under_the_app()
    assert result.verdict == "different" and result.findings[0].cause != "precision"


def test_a_quantized_file_does_not_hide_the_drift_of_another():
    program = STREAM + 'other = load("other")\nfor _ in range(8): other.run(None, {"x": frame()})'
    application(program, tracker=halved(drifting()), other=(layer(), rewrites.dynamic_int8(layer(), reduce_range=True)))
    assert only_finding(under_the_app(), "precision").file == "tracker.onnx"


def test_a_program_that_does_not_repeat_itself_can_fail_but_not_pass():
    program = "rng = np.random.default_rng()\n" + TWO_STAGES
    application(program, first=halved(layer()), second=(layer(1), layer(1)))
    result = under_the_app()
    assert result.verdict == "inconclusive" and "seed" in result.summary
    application(program, second=(layer(1), layer(2)))
    assert under_the_app().findings[0].file == "second.onnx"


def test_random_nodes_get_the_same_draws_and_threads_may_take_any_order():
    program = """from concurrent.futures import ThreadPoolExecutor
import random
first, second, frames = load("first"), load("second"), [frame() for _ in range(8)]
random.shuffle(frames)
list(ThreadPoolExecutor(4).map(lambda x: second.run(None, {"x": first.run(None, {"x": x})[0]}), frames))
import threading; thread = threading.Thread(target=lambda: second.run(None, {"x": first.run(None, {"x": frame()})[0]}))
thread.start(); thread.join(); second.run(None, {"x": first.run(None, {"x": frame()})[0]})
"""
    noisy = layer(after="noise = RandomNormalLike(h) y = Add(h, noise)")
    application(program, first=(noisy, noisy), second=halved(layer(1)))
    result = under_the_app()
    assert result.verdict == "equivalent" and result.coverage.swapped_calls == 20, result


def test_a_chaotic_loop_is_no_false_alarm_and_a_fault_in_it_is_caught():
    def logistic(rate):
        return chain("rest = Sub(one, x) both = Mul(x, rest) y = Mul(both, rate)", one=1.0, rate=rate)

    program = 'step, x = load("step"), np.float32(rng.uniform(0.2, 0.8, (4, 8)))\n'
    program += 'for _ in range(90): (x,) = step.run(None, {"x": x})'
    reordered = chain("rest = Sub(one, x) more = Mul(x, rate) y = Mul(more, rest)", one=1.0, rate=3.9)
    application(program, step=(logistic(3.9), reordered))
    result = under_the_app()
    assert result.ok and any("magnifies" in note for note in result.notes), result
    application(program, step=(logistic(3.9), logistic(3.89)))
    assert under_the_app().verdict == "different"


def test_another_path_is_no_pass_unless_a_requirement_allows_other_answers():
    program = """first, second = load("first"), load("second")
for _ in range(6):
    (scores,) = first.run(None, {"x": frame()})
    second.run(None, {"ids": np.int64(np.abs(scores) * 3000) % 8})
"""
    lookup = model("(int64[4,8] ids) => (float[4,8] y) { y = Gather(table, ids) }", table=normal(8))
    application(program, first=halved(layer()), second=(lookup, lookup))
    result = under_the_app()
    assert result.verdict == "inconclusive" and "another path at call 0 of second.onnx" in result.summary
    assert under_the_app(require="error_to_spread<=0.1").verdict == "inconclusive"
    assert under_the_app(require="top1>=0.9").ok


def test_a_requirement_holds_in_the_loop_too():
    application(STREAM, tracker=halved(drifting()))
    assert under_the_app(require="error_to_spread<=0.02").verdict == "different"
    assert under_the_app(require="error_to_spread<=5").ok


def test_a_candidate_with_other_names_and_types_is_adapted_and_one_that_breaks_the_program_is_named():
    half = numpy_helper.to_array(layer().graph.initializer[0]).astype(np.float16)
    renamed = model("(float16[4,8] a) => (float16[4,8] b) { b = MatMul(a, w) }", w=half)
    application(TWO_STAGES, first=(layer(), renamed), second=(layer(1), layer(1)))
    result = under_the_app()
    assert result.ok and any("was adapted" in note for note in result.notes), result
    onnx.helper.set_model_props(described := layer(1), {"labels": "a b"})
    application(TWO_STAGES + 'second.get_modelmeta().custom_metadata_map["labels"]', second=(described, layer(1)))
    finding = only_finding(under_the_app(), "unexplained", "crashed")
    assert finding.file == "second.onnx" and "KeyError" in finding.summary


def test_accepting_one_files_finding_does_not_accept_anothers():
    application(TWO_STAGES, first=(layer(), layer(5)), second=halved(layer(1)))
    Path("known.json").write_text(under_the_app().to_json())
    assert under_the_app(accept="known.json").ok
    application(TWO_STAGES, second=(layer(1), layer(5)))
    result = under_the_app(accept="known.json")
    assert not result.ok and {each.file: each.accepted for each in result.findings} == {
        "first.onnx": True,
        "second.onnx": False,
    }


def test_two_files_from_the_command_line_and_a_file_that_is_never_called():
    application(TWO_STAGES, first=(layer(), layer(5)), second=(layer(1), layer(1)), spare=(layer(), layer(3)))
    command = f'"{sys.executable}" app.py'
    code, report = report_of(
        "compare", "before/first.onnx", "after/first.onnx", "--app", command, "--fix", "fixed.onnx"
    )
    assert code == 1 and (report["findings"][0]["file"], report["findings"][0]["call"]) == ("first.onnx", 0)
    Path("fixed.onnx").replace("after/first.onnx")
    assert "Not compared, as the program makes no call to it: spare.onnx." in under_the_app().notes
    shutil.copy("before/first.onnx", "after")
    assert under_the_app().verdict == "inconclusive"
    for output in ("app.py", "after/spare.onnx"):
        assert "this run reads" in run("compare", "before", "after", "--app", command, "--json", output).err


@pytest.mark.parametrize(
    ("program", "options", "told"),
    [
        ("raise KeyError('oops')", {}, "exits with 1 with the reference's files(.|\n)*oops"),
        ('ort.InferenceSession("after/first.onnx").run(None, {"x": frame()})', {}, "none of the reference's files"),
        ("", {"app": "python app.py > log"}, "no shell"),
        ("", {"inputs": {"x": normal(4, 8)}, "steps": 2}, "leave out --inputs and --steps"),
        ("", {"fix": "after/fixed"}, "lies in after"),
        ('load("first").run(None, {"x": frame()})', {"outputs": "z"}, "z fits none"),
    ],
)
def test_a_mistake_gets_a_clear_error(program, options, told):
    application(program, first=halved(layer()))
    with pytest.raises(UsageError, match=told):
        compare("before", "after", **{"app": APP} | options)


def with_larger_weights(path, part):
    proto = onnx.load(path)
    weight = [each for each in proto.graph.initializer if part in each.name and len(each.dims) == 2][-1]
    weight.CopyFrom(numpy_helper.from_array(1.5 * numpy_helper.to_array(weight), weight.name))
    saved(proto, path)


@pytest.mark.parametrize(
    ("case", "files"),
    [
        ("clean_optimum_t5", ["encoder_model.onnx"]),
        ("clean_optimum_t5", ["decoder_model.onnx", "decoder_with_past_model.onnx"]),
        ("clean_genai_export", ["model.onnx"]),
    ],
)
def test_a_language_models_folder_is_written_whole(case, files):
    export, options = CASES / "language" / case / "export", {"prompt": "5 17 33 2 40", "steps": 3, "search": "none"}
    shutil.copytree(export, "broken")
    for file in files:
        with_larger_weights(f"broken/{file}", "MatMul")
    result = compare(export, "broken", fix="fixed", **options)
    assert result.verdict == "different" and result.fix.path and all(file in result.fix.summary for file in files), (
        result
    )
    assert {path.name for path in Path("fixed").iterdir()} == {path.name for path in export.iterdir()}
    assert compare(export, "fixed", **options).ok


def test_files_behind_links_are_followed_and_told_apart():
    application(TWO_STAGES.replace('"second"', '"linked/second"'), first=halved(layer()))
    for folder, seed in (("before", 0), ("after", 1)):
        Path(f"{folder}.elsewhere").mkdir()
        Path(folder, "linked").symlink_to(f"../{folder}.elsewhere")
        Path(folder, "circle").symlink_to(".")
        Path(folder, "linked/second.onnx").symlink_to(Path(saved(layer(seed), f"{seed}.onnx")).absolute())
    Path("before/first.onnx").unlink()
    Path("before/first.onnx").symlink_to("../0.onnx")
    result = under_the_app(fix="fixed")
    assert [finding.file for finding in result.findings] == ["linked/second.onnx"] and result.fix.path


def test_a_model_that_the_program_builds_from_a_changed_file_is_no_pass():
    program = """import onnx
load("first").run(None, {"x": frame()})
(proto := onnx.load("before/second.onnx")).doc_string = "edited"
ort.InferenceSession(proto.SerializeToString()).run(None, {"x": frame()})
"""
    application(program, first=halved(layer()), second=(layer(1), layer(2)))
    assert under_the_app().verdict == "inconclusive"


def test_a_requirement_does_not_excuse_a_path_that_no_choice_explains_or_another_files_drift():
    program = """first, second = load("first"), load("second")
(scores,) = first.run(None, {"x": frame()})
second.run(None, {"x": np.float32(np.abs(scores) * 3000 % 8)})
"""
    application(program, first=halved(layer()), second=(layer(1), layer(1)))
    assert under_the_app(require="top1>=0.9").verdict == "inconclusive"
    lookup = model("(int64[4,8] x) => (float[4,8] y) { y = Gather(table, x) }", table=normal(8))
    text = "(float[4,8] x, float[4,8] state) => (float[32] score, float[4,8] next) { %s }"
    adding = model(
        text % "next = Add(state, step) both = Sub(x, next) score = Reshape(both, flat)", step=0.0019, flat=[32]
    )
    application(
        program.replace("np.float32(", "np.int64(")
        + STREAM.replace("np.full((4, 8), 6, np.float32)", "6 + frame() / 9"),
        second=(lookup, lookup),
        tracker=halved(adding),
    )
    assert not under_the_app(require="top1>=0.9").ok


def test_a_second_stream_does_not_hide_a_ruined_state():
    program = """adder = load("adder")
for start, calls in ((2048, 30), (0, 3)):
    state = np.full((4, 8), start, np.float32)
    for _ in range(calls):
        _, state = adder.run(None, {"x": np.float32(rng.uniform(0, 0.9, (4, 8))), "state": state})
"""
    text = "(float[4,8] x, float[4,8] state) => (float[4,8] y, float[4,8] next) { next = Add(state, x) y = Tanh(x) }"
    application(program, adder=halved(model(text)))
    assert under_the_app(diagnosis_time=0).verdict == "different"


def test_outputs_in_another_order_pass_only_if_the_program_asks_by_name():
    text = "(float[4,8] x) => (float[4,8] %s, float[4,8] %s) { a = Tanh(x) b = Erf(x) }"
    pair = model(text % ("a", "b")), model(text % ("b", "a"))
    for asked, verdict in (("None", "inconclusive"), ('["a", "b"]', "identical")):
        application(f'load("first").run({asked}, {{"x": frame()}})', first=pair)
        assert under_the_app().verdict == verdict


def test_an_input_with_a_default_may_be_fed_at_times_and_another_default_is_no_pass():
    def scaled(default):
        return model("(float[4,8] x, float t) => (float[4,8] y) { y = Mul(x, t) }", t=default)

    program = 'for t in ({}, {"t": np.array(3, np.float32)}, {}): load("first").run(None, {"x": frame()} | t)'
    application(program, first=(scaled(1.0), scaled(1.0)))
    onnx.helper.set_model_props(other := scaled(1.0), {"made": "later"})
    saved(other, "after/first.onnx")
    assert under_the_app().coverage.samples == 3
    saved(scaled(2.0), "after/first.onnx")
    with pytest.raises(UsageError, match="other defaults"):
        under_the_app()


@pytest.mark.parametrize("start", ["np.full((4, 8), 6, np.float32)", "np.float32([5.99, 6.01])"])
def test_a_state_of_few_or_equal_values_that_stops_moving_fails_though_no_answer_shows_it(start):
    text = "(float[4,8] x, float[] state) => (float[4,8] y, float[] next) { next = Add(state, step) y = Tanh(x) }"
    text = text.replace("[]", "[4,8]" if "full" in start else "[2]")
    program = STREAM.replace("np.full((4, 8), 6, np.float32)", start)
    application(program, tracker=halved(model(text, step=0.0019)))
    assert under_the_app(diagnosis_time=0).verdict == "different"
    application(program, tracker=halved(model(text, step=0.25)))
    assert under_the_app().ok


def test_a_detectors_confidence_is_for_its_own_file_and_holds_in_the_loop():
    """Twenty objects are sure. Twenty weak ones pass 0.05 as the state grows, which float16 keeps it from doing."""
    corners = np.random.default_rng(0).uniform(0, 400, (1, 40, 2))
    rows = np.concatenate([corners, corners + 30, np.full((1, 40, 4), 0.01)], -1)
    rows[0, :20, 4], gain = 0.9, np.zeros_like(rows)
    gain[0, 20:, 4] = 1
    text = """(float[32] state) => (float[1,40,8] boxes, float[32] next) { next = Add(state, step)
        least = ReduceMin<keepdims=0>(next) grown = Sub(least, four)
        more = Mul(grown, gain) boxes = Add(rows, more) }"""
    program = """detector, state = load("detector"), np.arange(4, 36, dtype=np.float32)
load("front").run(None, {"x": state})
for _ in range(30): _, state = detector.run(None, {"state": state})
"""
    detector = model(text, step=0.0019, four=4.0, gain=gain, rows=rows)
    application(program, front=halved(chain("y = Sin(x)", "32")), detector=halved(detector))
    options = {"require": ["matched>=0.95"], "diagnosis_time": 0}
    assert under_the_app(**options).ok
    result = under_the_app(confidence=0.05, **options)
    assert result.verdict == "different" and "own loop" in result.summary
