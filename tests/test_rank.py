"""`rank`, and the cost that `--fix` tells."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import rewrites
from helpers import chain, model, normal, plain_run, quantized, run, saved, to_float16
from onnxruntime.quantization import QuantFormat

from onnxparity import UsageError, compare, rank
from onnxparity.commands import rank as ranking
from onnxparity.evidence.timing import Timing
from onnxparity.findings import Ranked
from onnxparity.graph.load import load_model
from onnxparity.repair.recipes import Recipe
from onnxparity.sides.side import OnnxSide
from onnxparity.sides.workspace import Workspace

WEIGHTS = {name: normal(128, 128, seed=seed) / 11 for seed, name in enumerate("uvw")}
BODY = "a = MatMul(x, u) b = MatMul(a, v) y = MatMul(b, w)"
NETWORK, X = chain(BODY, "batch,128", **WEIGHTS), {"x": normal(60, 128, seed=7)}


@pytest.fixture
def files():
    np.savez("x.npz", **X)
    Path("junk.onnx").write_text("junk")
    unknown = chain("y = Tanh(x)", "batch,128")
    unknown.graph.node[0].domain = "com.microsoft"
    wrong = chain(BODY, "batch,128", **WEIGHTS | {"v": WEIGHTS["v"] * 1.2})
    models = {"half": to_float16(NETWORK), "int8": quantized(NETWORK, normal(512, 128)), "wrong": wrong, "odd": unknown}
    return [saved(NETWORK, "m.onnx"), *(saved(each, f"{name}.onnx") for name, each in models.items()), "junk.onnx"]


def test_each_candidate_is_a_row_with_the_verdict_of_compare_and_a_plain_scripts_figures(files):
    outcome = run("rank", *files, "--inputs", "x.npz", "--json", "rank.json")
    report = json.loads(Path("rank.json").read_text())
    rows = report["candidates"]
    assert outcome.code == 0 and report["best"] in ("half.onnx", "int8.onnx")
    assert [each["name"] for each in rows] == files[1:]
    assert [each["verdict"] for each in rows] == [
        *(compare("m.onnx", each, X).verdict for each in files[1:-2]),
        *["error"] * 2,
    ]
    for row in rows[:3]:
        ours, theirs = (plain_run(name, X)[0] for name in ("m.onnx", row["name"]))
        cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        assert row["quality"]["metrics"]["cosine"] == pytest.approx(cosines.mean(), abs=1e-6)
        assert row["bytes"] == Path(row["name"]).stat().st_size and row["seconds"] > 0
    assert rows[3]["seconds"] is None and "junk.onnx is not an ONNX model" in outcome.text
    shown = run("show", "rank.json")
    assert (shown.code, shown.out) == (0, outcome.out)


@pytest.mark.parametrize(
    ("names", "options", "code"),
    [
        (["wrong.onnx", "junk.onnx"], ["--inputs", "x.npz"], 1),
        (["wrong.onnx", "int8.onnx"], [], 3),
        (["half.onnx", "int8.onnx"], ["--inputs", "x.npz", "--require", "error_to_spread<1e-6"], 1),
        (["half.onnx", "int8.onnx"], ["--inputs", "missing.npz"], 2),
        (["half.onnx"], ["--json", "half.onnx"], 2),
    ],
)
def test_it_exits_0_only_if_one_passes(files, names, options, code):
    outcome = run("rank", "m.onnx", *names, *options)
    assert outcome.code == code and "BEST" not in outcome.out


def test_the_reference_answers_each_sample_once_and_a_generator_serves_every_candidate(files, monkeypatch):
    calls, plain = [], OnnxSide.run
    monkeypatch.setattr(OnnxSide, "run", lambda side, feeds: calls.append(side.name) or plain(side, feeds))
    samples = ({"x": normal(30, 128, seed=seed)} for seed in range(3))
    result = rank("m.onnx", ["half.onnx", "int8.onnx", Path("half.onnx")], samples, search="none")
    assert [each.quality.samples for each in result.candidates] == [3] * 3 and calls.count("m.onnx") == 3
    with pytest.raises(UsageError, match="a list"):
        rank("m.onnx", "half.onnx")


def test_the_best_is_the_fastest_that_passes_or_the_smallest_of_those_as_fast():
    rows = [
        Ranked("", verdict, bytes=size) for verdict, size in (("different", 1), ("equivalent", 9), ("equivalent", 5))
    ]
    fastest, fast = Timing([0.9, 1, 1.1]), Timing([1.9, 2, 2.1])
    assert ranking._best(rows, {0: fastest, 1: fast, 2: Timing([2.9, 3, 3.1])}) == (1, [])
    assert ranking._best(rows, {0: fastest, 1: fast, 2: Timing([2.4, 2.2, 2.05])}) == (2, [1])
    assert ranking._best(rows[:1], {0: fastest}) == (None, [])


def lopsided():
    """One scale for all channels spoils the second product."""
    weights = {name: each.copy() for name, each in WEIGHTS.items()}
    weights["v"][:, 0] *= 60
    weights["w"][0] /= 60
    return chain("a = MatMul(x, u) y = MatMul(a, v)", "batch,128", **weights)


def test_a_scale_for_each_channel_is_tried_first_and_the_printed_call_gives_the_written_model():
    (made := rewrites.dynamic_int8(lopsided(), reduce_range=True)).metadata_props.add(key="author", value="me")
    candidate = saved(made, "int8.onnx")
    options = {"require": "error_to_spread<=0.1", "search": "none"}
    result = compare(saved(lopsided(), "m.onnx"), candidate, X, fix="fixed.onnx", **options)
    assert result.verdict == "different" and "per_channel=True" in result.fix.code[-1]
    exec("\n".join(result.fix.code))
    assert np.array_equal(*(plain_run(name, X) for name in ("fixed.onnx", "fixed.by_tool.onnx")))
    assert {each.key: each.value for each in onnx.load("fixed.onnx").metadata_props}["author"] == "me"
    assert compare("m.onnx", "fixed.onnx", X, **options).ok
    costs = result.fix.costs
    assert costs["candidate"].bytes == Path(candidate).stat().st_size < costs["fixed"].bytes < costs["reference"].bytes
    assert all(each.seconds > 0 for each in costs.values()) and " ms for one sample" in result.fix.summary


def test_a_recipe_whose_model_fails_is_called_not_verified_and_a_slow_cure_says_so(monkeypatch):
    monkeypatch.setattr(Recipe, "by_channel", lambda recipe: None)
    monkeypatch.setattr(Recipe, "without", lambda recipe, nodes: recipe)
    monkeypatch.setattr(OnnxSide, "seconds", lambda side, _: 1.0 if side.name == "m.onnx" else 2.0)
    candidate = rewrites.dynamic_int8(lopsided(), reduce_range=True)
    fix = compare(saved(lopsided(), "m.onnx"), candidate, X, require="error_to_spread<=0.1", fix="fixed.onnx").fix
    assert fix.path and "Not verified" in fix.summary and "the reference is the better choice" in fix.summary


@pytest.mark.parametrize(
    "options",
    [{}, {"per_channel": True}, {"quant_format": QuantFormat.QOperator, "reduce_range": True}],
)
def test_the_recipe_that_is_read_from_a_file_makes_that_file_again(options):
    made = saved(quantized(NETWORK, X["x"], **options), "int8.onnx")
    with Workspace() as workspace:
        again = Recipe.like(load_model(Path(made)).graph).run(
            load_model(Path(saved(NETWORK, "m.onnx"))), [X], workspace
        )
        assert np.array_equal(plain_run(again, X), plain_run(made, X))
        assert len(onnx.load(again).graph.node) == len(onnx.load(made).graph.node)


def test_against_a_recording_the_candidates_are_timed_too(files):
    np.savez("answers.npz", y=plain_run("m.onnx", X)[0], **X)
    result = rank("answers.npz", ["m.onnx", "wrong.onnx"])
    assert result.best == "m.onnx" and result.candidates[0].seconds > 0 and result.reference.seconds is None


def test_a_candidates_note_names_it():
    weights, rows = np.abs(normal(2048, 8)) / 8, np.abs(normal(16, 2048, seed=1))
    exact = model("(float[16,2048] x) => (float[16,8] y) { y = MatMul(x, w) }", w=weights)
    result = rank(exact, [saved(to_float16(exact), "half.onnx"), exact], {"x": rows}, search="none")
    assert [note for note in result.notes if note.startswith("half.onnx: MatMul y adds 2,048 terms")]
