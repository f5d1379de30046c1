"""Does the candidate do the job? Each metric against a plain computation, and what `--require` does to a verdict."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import case, chain, model, normal, only_finding, quality_of, quantized, run, swept, to_float16
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import spatial, special, stats

from onnxparity import UsageError, assert_parity, compare
from onnxparity.evidence.metrics.orders import word_errors
from onnxparity.report.quality import figures
from onnxparity.report.saved import read_report

pytestmark = pytest.mark.quick


def noisy(array, size=0.5):
    return array + size * normal(*array.shape, seed=9)


@pytest.mark.parametrize(
    ("name", "shape", "task"),
    [
        ("logits", (2, 10), "classify"),
        ("output", (1, 1000, 1, 1), "classify"),
        ("logits", (2, 8, 9), "classify"),
        ("logits", (2, 8, 96), "generate"),
        ("logits", (1, 5, 16, 16), "segment"),
        ("last_hidden_state", (2, 8, 48), "embed"),
        ("output", (2, 384), "embed"),
        ("boxes", (1, 20, 4), "detect"),
        ("waveform", (1, 4000), "audio"),
        ("y", (5, 1), "regress"),
        ("image", (1, 3, 8, 8), "regress"),
    ],
)
def test_the_task_is_guessed_and_only_its_metrics_are_given(name, shape, task):
    quality = quality_of(({name: normal(*shape)}, {name: noisy(normal(*shape))}, {"input_ids": np.ones((2, 8), int)}))
    assert (quality.task, quality.is_guessed) == (task, True)
    assert ("top1" in quality.metrics) == (task in ("classify", "generate")) and "error_to_spread" in quality.metrics


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 39), max_size=4, unique=True))
def test_the_figures_do_not_depend_on_how_rows_are_batched(cuts):
    ours, labels = normal(40, 5), np.arange(40) % 5
    theirs = noisy(ours)
    batches = zip(np.split(ours, sorted(cuts)), np.split(theirs, sorted(cuts)), strict=True)
    quality = quality_of(*(({"logits": one}, {"logits": other}) for one, other in batches), labels=labels)
    kept = int(np.sum(ours.argmax(1) == theirs.argmax(1)))
    chances = special.softmax(ours, 1)
    usual = np.argsort(np.square(ours - ours.mean(0)).sum(1))[:-1]
    errors = [np.sqrt(np.mean((theirs - ours)[rows] ** 2) / ours[rows].var(0).mean()) for rows in (slice(None), usual)]
    assert quality.metrics == pytest.approx(
        {
            "top1": kept / 40,
            "expected_accuracy": chances[np.arange(40), theirs.argmax(1)].sum() / chances.max(1).sum(),
            "accuracy": np.mean(theirs.argmax(1) == labels),
            "reference_accuracy": np.mean(ours.argmax(1) == labels),
            "error_to_spread": max(errors),
        },
        1e-5,
    )
    assert quality.intervals["top1"] == pytest.approx(tuple(stats.binomtest(kept, 40).proportion_ci()))


def test_padding_is_left_out_of_vectors_and_of_tokens():
    tokens, mask = np.arange(12).reshape(2, 6), np.array([[1] * 6, [0, 0, 1, 1, 1, 1]])
    ours = normal(2, 6, 40)
    theirs = noisy(ours) + 100 * normal(2, 6, 40, seed=3) * (mask == 0)[..., None]
    sample = ({"y": ours}, {"y": theirs}, {"input_ids": tokens, "attention_mask": mask})
    one, other = ours[mask == 1], theirs[mask == 1]
    cosines = (one * other).sum(1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1)
    assert quality_of(sample, padding=mask == 0, task="embed").metrics["cosine"] == pytest.approx(cosines.mean())

    def perplexity(logits):
        places = [(row, at) for row in (0, 1) for at in range(5) if mask[row, at]]
        return np.exp(-np.mean([special.log_softmax(logits[row, at])[tokens[row, at + 1]] for row, at in places]))

    metrics = quality_of(sample, padding=mask == 0, task="generate").metrics
    assert metrics["kl"] == pytest.approx(stats.entropy(*(special.softmax(x, 1) for x in (one, other)), axis=1).mean())
    assert metrics["perplexity_ratio"] == pytest.approx(perplexity(theirs) / perplexity(ours), 1e-5)


def test_iou_is_the_mean_over_the_classes_that_either_side_shows():
    ours, theirs = np.array([[[0, 0], [1, 1]]]), np.array([[[0, 3], [1, 1]]])
    assert quality_of(({"y": ours}, {"y": theirs}), task="segment").metrics["iou"] == pytest.approx((0.5 + 1 + 0) / 3)
    scores = [{"y": np.moveaxis(np.eye(4)[np.tile(each, (1, 3, 3))], -1, 1)} for each in (ours, theirs)]
    assert quality_of(scores, task="segment").metrics["iou"] == pytest.approx(0.5)


BOXES = np.float32(
    [[10.5, 10.5, 50.5, 50.5, 0.9, 1], [30.5, 60.5, 80.5, 90.5, 0.8, 2], [99.5, 9.5, 140.5, 40.5, 0.7, 2]]
)


@pytest.mark.parametrize(
    ("theirs", "share"),
    [
        (BOXES[::-1], 1),
        (BOXES[:2], 2 / 3),
        (BOXES[[0, 0, 1, 2]], 3 / 4),
        (BOXES * [1, 1, 1, 1, 1, 0] + [0, 0, 0, 0, 0, 2], 2 / 3),
        (BOXES + np.float32([[15, 0, 15, 0, 0, 0], [0] * 6, [0] * 6]), 2 / 3),
        (BOXES[:0], 0),
    ],
)
def test_detections_pair_one_to_one_by_class_and_overlap(theirs, share):
    def centred(rows):
        return np.concatenate([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]], 1)

    assert quality_of(({"dets": BOXES}, {"dets": theirs})).metrics["matched"] == pytest.approx(share)
    apart = [{"labels": rows[:, 5].astype(int), "boxes": centred(rows)} for rows in (BOXES, theirs)]
    quality = quality_of(apart)
    assert (quality.metrics["matched"], quality.box_layout) == (pytest.approx(share), "cxcywh")


def test_a_detector_that_loses_its_small_objects_has_a_worst_size():
    corners = np.stack(np.meshgrid(np.arange(20), np.arange(10)), -1).reshape(-1, 2) * 200.5 + 0.25
    sizes = np.where(np.arange(200) < 20, 9.5, 100.5)[:, None]
    boxes = np.concatenate([corners, corners + sizes], 1).astype("f")
    metrics = quality_of(({"boxes": boxes}, {"boxes": boxes[19:]})).metrics
    assert (metrics["matched"], metrics["worst_matched"]) == pytest.approx((181 / 200, 1 / 20))


def test_neighbours_are_counted_as_a_search_index_would():
    ours = normal(80, 16)
    theirs = noisy(ours, 0.3)

    def nearest(vectors):
        return np.argsort(spatial.distance.cdist(vectors, vectors, "cosine"))[:, 1:11]

    kept = np.mean([len({*one} & {*other}) for one, other in zip(nearest(ours), nearest(theirs), strict=True)]) / 10
    assert quality_of(({"embedding": ours}, {"embedding": theirs})).metrics["neighbours"] == pytest.approx(kept)
    assert "neighbours" not in quality_of(({"embedding": ours[:19]}, {"embedding": theirs[:19]})).metrics


def test_speech_that_is_only_slower_is_near_and_another_pitch_is_far():
    def tune(pitches, length):
        return {"wav": np.concatenate([np.sin(np.arange(length) * pitch) for pitch in pitches])[None]}

    slower, other = (
        quality_of((tune([0.1, 0.3], 8000), tune(*each))).metrics for each in (([0.1, 0.3], 10000), ([0.2, 0.6], 8000))
    )
    assert slower["length_ratio"] == 1.25 and slower["spectral_distance"] < other["spectral_distance"] / 4


def digits(name="clean_digits_int8", **options):
    case(name)
    return compare("before.onnx", "after.onnx", "inputs.npz", search="none", **options)


def test_a_requirement_takes_the_ceilings_place():
    assert digits(require="top1>=0.98").ok
    missed = digits(require=["top1 >= 100%", "error_to_spread<0.1"])
    assert missed.verdict == "different" and missed.summary.endswith("which misses top1>=1")
    assert [each.is_met for each in missed.quality.requirements] == [False, True]
    lax = digits("digits_calibrated_too_narrow", require="top1>=0.5")
    assert lax.ok and [gap.basis for gap in lax.outputs] == ["requirement"]
    only_finding(digits("digits_calibrated_too_narrow", require="top1>=0.9"), "calibration")
    with pytest.raises(AssertionError, match="top-1 kept on 175 of 297"):
        assert_parity("before.onnx", "after.onnx", "inputs.npz", require="top1>=0.9")


def test_a_requirement_excuses_no_fault_and_no_erased_part():
    only_finding(digits("dynamic_int8_one_layer_scaled", require="top1>=0.1"), "weights-differ")
    only_finding(digits("qdq_boxes_and_scores_one_scale", require="error_to_spread<0.1"), "calibration")


def test_a_requirement_that_the_reference_misses_is_not_blamed_on_rounding():
    found = only_finding(digits(labels="labels.npy", require="accuracy>=0.99"), "unexplained")
    assert found.evidence.kind == "reference_misses"


def test_reordered_detections_excuse_no_moved_box():
    assert digits("clean_detections_reordered").outputs[0].basis == "same detections"
    text = """(float[1,50,4] boxes, float[1,1,50] scores) => (float[1,?,4] dets) {{
        kept = NonMaxSuppression(boxes, scores, most, overlap) rows = Gather<axis=1>(kept, two)
        found = Gather<axis=1>(boxes, rows) dets = {}(found) }}"""
    corners = np.abs(normal(1, 50, 2)) * 300
    inputs = {"boxes": np.concatenate([corners, corners + 3], 2), "scores": 0.9 + normal(1, 1, 50) / 2000}
    reference, moved = (model(text.format(op), most=[50], overlap=[0.5], two=2) for op in ("Abs", "Sqrt"))
    assert compare(reference, to_float16(reference), inputs, search="none").outputs[0].basis == "same detections"
    assert not compare(reference, to_float16(moved), inputs, search="none").ok


W = normal(8, 8, seed=1)
ROWS = [{"x": normal(3, 8, seed=seed)} for seed in range(6)]
CLASSIFIER = chain("y = MatMul(x, w)", "batch,8", w=W)


def test_quality_is_over_all_samples_after_one_has_failed_and_a_sweep_agrees():
    Path("own.py").write_text(
        "def gap(reference, candidate, inputs):\n    return abs(candidate['y'] - reference['y']).sum()"
    )
    labels = np.concatenate([(each["x"] @ W).argmax(1) for each in ROWS])
    Path("labels.txt").write_bytes(b"\xef\xbb\xbf" + "".join(f"{each} \r\n" for each in labels).encode())
    candidate = chain("y = MatMul(x, w)", "batch,8", w=noisy(W))
    result = compare(CLASSIFIER, candidate, ROWS, labels="labels.txt", metric="own.py:gap")
    assert (result.coverage.samples, result.quality.samples) == (1, 6)
    gaps = [np.abs(each["x"] @ (noisy(W) - W)).sum() for each in ROWS]
    assert result.quality.metrics["gap"] == pytest.approx(np.mean(gaps), 1e-4)
    assert result.quality.metrics["reference_accuracy"] == 1 > result.quality.metrics["accuracy"]
    report, _ = swept(CLASSIFIER, candidate, ROWS, "--labels", "labels.txt", "--metric", "own.py:gap")
    assert report["quality"]["metrics"] == pytest.approx(result.quality.metrics)
    Path("report.json").write_text(result.to_json())
    assert read_report(Path("report.json")).quality == result.quality


def test_a_sweep_holds_its_total_to_a_requirement_and_no_row():
    candidate = quantized(CLASSIFIER, normal(200, 8))
    for bound, verdict in ((0.1, "equivalent"), (0.001, "different")):
        report, rows = swept(CLASSIFIER, candidate, ROWS, "--require", f"error_to_spread<{bound}")
        assert report["verdict"] == verdict and {row["verdict"] for row in rows} == {"equivalent"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"require": "top1"}, "in quotes"),
        ({"require": "top5>0.9"}, "no metric top5"),
        ({"require": "top1>=99"}, "write 99%"),
        ({"require": "accuracy>0.9"}, "--labels"),
        ({"require": "cosine>0.9", "task": "classify"}, "cosine fits no output"),
        ({"require": "top1<=0.9"}, "faces the wrong way"),
        ({"require": "max_error>1"}, "faces the wrong way"),
        ({"task": "audio"}, "no output has the shape"),
        ({"labels": [0] * 17}, "17 labels, but the samples have 18 rows"),
        ({"labels": [0] * 19}, "19 labels, but the samples have 18 rows"),
        ({"labels": [0.5] * 18}, "whole numbers"),
        ({"metric": lambda *_: [1, 2]}, "one number"),
        ({"metric": lambda *_: 1 / 0}, "ZeroDivisionError"),
        ({"require": "top1>0.9", "inputs": None}, "your own samples"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        compare(CLASSIFIER, CLASSIFIER, **{"inputs": ROWS} | options)


def test_the_error_names_its_output_if_that_is_not_the_tasks():
    expected = {"logits": normal(4, 10), "state": normal(4, 3, 5)}
    told = {name: figures(quality_of((expected, expected | {name: noisy(expected[name])}))) for name in expected}
    assert told["logits"].endswith("% of the spread") and told["state"].endswith('% of the spread of "state"')
    assert figures(quality_of((expected, expected))).endswith("of the spread")


def test_the_report_leads_with_quality_and_overwrites_no_labels():
    case("clean_digits_int8")
    command = ["compare", "before.onnx", "after.onnx", "--inputs", "inputs.npz", "--labels", "labels.npy"]
    outcome = run(*command, "--search", "none", "--require", "top1>=0.99", "--json", "report.json")
    assert outcome.out.split("\n\n")[1].startswith("Quality: top-1 kept on 29") and "too few to tell" in outcome.text
    assert json.loads(Path("report.json").read_text())["quality"]["task"] == "classify"
    assert run(*command, "--json", "labels.npy").code == 2 and np.load("labels.npy").shape == (297,)


def test_peak_distance_is_scipys_for_heatmaps_and_for_coordinates():
    from scipy.ndimage import maximum_position

    ours, theirs = (maps := normal(2, 15, 16, 12)), noisy(maps)
    peaks = [[maximum_position(each) for each in side.reshape(30, 16, 12)] for side in (ours, theirs)]
    expected = np.diag(spatial.distance.cdist(*peaks)).mean()
    for turn in ((0, 1, 2, 3), (0, 2, 3, 1)):
        picture = {"x": normal(2, 3, 64, 48).transpose(turn)}
        found = quality_of(({"y": ours.transpose(turn)}, {"y": theirs.transpose(turn)}, picture), task="keypoints")
        assert 0 < expected == pytest.approx(found.metrics["peak_distance"])
    ours, theirs = (points := normal(4, 17, 3)), noisy(points)
    expected = np.diag(spatial.distance.cdist(*(each.reshape(-1, 3)[:, :2] for each in (ours, theirs)))).mean()
    assert quality_of(({"y": ours}, {"y": theirs}), task="keypoints").metrics["peak_distance"] == pytest.approx(
        expected
    )


def test_a_keypoint_that_is_not_there_counts_only_if_the_candidate_finds_it():
    ours = np.zeros((1, 2, 8, 8), np.float32)
    ours[0, 0, 3, 3] = 1
    faint, found = ours.copy(), ours.copy()
    faint[0, 1, 6, 0], found[0, 1, 6, 0] = 0.01, 0.9
    distances = [
        quality_of(({"y": ours}, {"y": each}), task="keypoints").metrics["peak_distance"] for each in (faint, found)
    ]
    assert distances == [0, 3]


def test_a_vowel_sign_counts_and_a_chinese_character_is_a_word():
    assert word_errors("दाल दाल", "दिल दाल") == (1, 2) and word_errors("今天下雨。", "今天下雪") == (1, 4)


def test_coordinates_have_a_bound_in_their_own_units_and_maps_of_one_axis_their_own_peaks():
    points = model("(float[n,17,3] x) => (float[n,17,3] y) { y = Sigmoid(x) }")
    rows = {"x": normal(40, 17, 3)}
    fine, coarse = (quantized(points, rows["x"] * k) for k in (1, 30))
    assert compare(points, fine, rows, task="keypoints", search="none").ok
    assert "peak_distance" in compare(points, coarse, rows, task="keypoints", search="none").summary
    ours = np.eye(384, dtype=np.float32)[None, :17]
    assert quality_of(({"x": ours}, {"x": np.roll(ours, 3, -1)}), task="keypoints").metrics["peak_distance"] == 3


def test_a_task_that_the_user_has_set_is_not_met_where_it_measures_nothing():
    scorer = model("(float[n,8] x) => (float[n,1] logits) { logits = MatMul(x, w) }", w=normal(8, 1))
    rows = normal(40, 8, seed=1)
    verdicts = [
        compare(
            scorer, quantized(scorer, rows), [{"x": each} for each in np.split(rows, queries)], task="rerank"
        ).verdict
        for queries in (5, 40)
    ]
    assert verdicts == ["equivalent", "inconclusive"]


def test_the_worst_classes_go_by_the_models_names_or_the_users():
    weights = normal(8, 3)
    sides = [
        model("(float[n,8] x) => (float[n,3] logits) { logits = MatMul(x, w) }", w=weights * k) for k in (1, [1, 0, 1])
    ]
    sides[0].metadata_props.add(key="names", value="{0: 'cat', 1: 'dog', 2: 'owl'}")
    rows = {"x": normal(200, 8, seed=1)}
    ours, theirs = ((rows["x"] @ (weights * k)).argmax(1) for k in (1, [1, 0, 1]))
    worst = compare(*sides, rows, task="classify").quality.worst_classes[0]
    assert (worst.name, worst.kept, worst.count) == ("dog", ((ours == 1) & (theirs == 1)).sum(), (ours == 1).sum())
    Path("names.txt").write_bytes("\ufeffKatze\r\nHund\r\nEule\r\n".encode())
    assert "Hund (" in str(compare(*sides, rows, task="classify", classes="names.txt"))
    with pytest.raises(UsageError, match="4 names, and the model has 3"):
        compare(*sides, rows, task="classify", classes=np.array(["background", "cat", "dog", "owl"]))
