"""A wanted answer that a model gives only once its input or its output is changed in a usual way."""

import numpy as np
import onnx
import pytest
from helpers import model, normal, only_finding, plain_run, run, saved
from PIL import Image

from onnxparity import compare

MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 3, 16, 16)).astype(np.float32)


def classifier(classes=40, seed=0, shape="1,3,16,16", first="Identity"):
    return model(
        f"""(float[{shape}] image) => (float[1,{classes}] logits) {{
            x = {first}(image) c = Conv<strides=[4, 4]>(x, kernel)
            r = Relu(c) f = Flatten(r) logits = MatMul(f, w) }}""",
        kernel=normal(6, 3, 4, 4) / 7,
        w=normal(96, classes, seed=seed) / 10,
    )


def logits(image, **options):
    return plain_run(classifier(**options).SerializeToString(), {"image": np.float32(image)})[0]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def against(wanted, given, **options):
    np.savez("wanted.npz", image=np.float32(given), logits=np.float32(wanted))
    return compare("wanted.npz", classifier(**options))


def after_the_fix(finding, **variables):
    """Runs the printed lines as a user would paste them."""
    variables |= {"np": np}
    exec("\n".join(finding.fix.code), variables)
    return variables


NORMALIZED = (PIXELS / 255 - MEAN) / DEVIATION
SLIPS = {
    "not divided": (PIXELS, "0..255"),
    "not normalized": (PIXELS / 255, "ImageNet's mean"),
    "BGR and signed": (PIXELS[:, ::-1] / 127.5 - 1, "RGB and BGR"),
    "reshaped and undivided": (PIXELS.transpose(0, 2, 3, 1).reshape(PIXELS.shape), "not by a reshape"),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_the_printed_line_turns_the_given_input_into_the_right_one(slip):
    given, words = SLIPS[slip]
    finding = only_finding(against(logits(NORMALIZED), given), "preprocessing")
    assert finding.fix.verified and words in finding.summary
    np.testing.assert_allclose(after_the_fix(finding, x=given)["x"], NORMALIZED, atol=1e-5)


def test_a_change_of_the_input_together_with_one_of_the_output():
    finding = only_finding(against(softmax(logits(NORMALIZED)), PIXELS[:, ::-1] / 255), "preprocessing")
    assert finding.fix.verified and all(words in finding.summary for words in ("BGR", "ImageNet", "softmax"))


def test_a_mean_and_a_deviation_of_the_users_own_are_fitted():
    right = (PIXELS / 255 - np.float32([0.3, 0.6, 0.45])[:, None, None]) / np.float32([0.2, 0.35, 0.3])[:, None, None]
    finding = only_finding(against(logits(right), PIXELS / 255), "preprocessing")
    assert finding.fix.verified and "[0.3, 0.6, 0.45]" in finding.summary


@pytest.mark.parametrize("seed", range(3))
def test_other_weights_are_not_called_preprocessing(seed):
    only_finding(against(logits(NORMALIZED, seed=seed + 1), PIXELS / 255), "unexplained")


def test_a_small_fault_beside_a_slip_is_not_cured_by_it():
    wanted = logits(NORMALIZED)
    wanted[0, 7] += 0.05
    finding = only_finding(against(wanted, PIXELS / 255), "unexplained")
    assert "The nearest leaves" in finding.summary and "ImageNet" in finding.summary


@pytest.mark.parametrize("classes", [1, 2, 4])
def test_six_free_numbers_are_not_fitted_to_a_few_values(classes):
    only_finding(against(logits(NORMALIZED, classes=classes) + 0.3, NORMALIZED, classes=classes), "unexplained")


def test_a_saturated_answer_that_many_inputs_give_confirms_nothing():
    answer = logits(NORMALIZED)
    only_finding(against(answer == answer.max(), PIXELS), "unexplained")


def test_pooling_that_the_file_leaves_to_its_user():
    table, ids, mask = (
        normal(20, 16),
        np.array([[3, 7, 1, 0, 0], [4, 9, 2, 8, 5]]),
        np.array([[1, 1, 1, 0, 0], [1] * 5]),
    )
    proto = model("(int64[2,5] ids, int64[2,5] mask) => (float[2,5,16] y) { y = Gather(table, ids) }", table=table)
    pooled = (table[ids] * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    np.savez("wanted.npz", ids=ids, mask=mask, y=np.float32(pooled / np.linalg.norm(pooled, axis=1, keepdims=True)))
    finding = only_finding(compare("wanted.npz", proto), "preprocessing")
    assert finding.fix.verified and "that the mask leaves on" in finding.summary and "length of 1" in finding.summary


def test_two_recordings_whose_inputs_differ():
    for name, image in (("python.npz", NORMALIZED), ("app.npz", NORMALIZED[:, ::-1])):
        np.savez(name, image=image, logits=logits(image))
    finding = only_finding(compare("python.npz", "app.npz"), "preprocessing")
    assert "RGB and BGR" in finding.summary and not finding.fix.verified


def test_a_picture_is_resized_and_cropped_in_the_usual_ways():
    def prepared(picture):
        return np.float32(picture).transpose(2, 0, 1)[None] / 255

    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 72, 3), np.uint8))
    picture.save("photo.png")
    cropped = picture.resize((24, 16), Image.Resampling.BICUBIC).crop((4, 0, 20, 16))
    np.savez("wanted.npz", logits=logits(prepared(cropped)))
    result = compare(
        "wanted.npz", classifier(), "photo.png", preprocess=lambda each: prepared(each.resize((16, 16), 0))
    )
    finding = only_finding(result, "preprocessing")
    assert finding.fix.verified and all(words in finding.summary for words in ("centre crop", "bicubic", "nearest"))
    np.testing.assert_allclose(after_the_fix(finding, picture=picture)["x"], prepared(cropped), atol=1e-5)


def test_a_pass_names_preprocessing_as_the_next_suspect():
    file = saved(classifier(), "model.onnx")
    assert "Suspect preprocessing" in run("compare", file, f"{file}@reference").text


def channels_last(**options):
    return classifier(shape="1,16,16,3", first="Transpose<perm=[0, 3, 1, 2]>", **options)


def test_a_twin_with_its_channels_last_agrees_and_a_fault_in_it_is_found():
    assert (result := compare(classifier(), channels_last(), {"image": NORMALIZED})).ok, result
    result = compare(classifier(), channels_last(seed=1), {"image": NORMALIZED}, fix="fixed.onnx")
    assert only_finding(result, "weights-differ").candidate_nodes == ["logits"]
    assert onnx.load("fixed.onnx").graph.input[0].type == channels_last().graph.input[0].type
    (fixed,) = plain_run("fixed.onnx", {"image": NORMALIZED.transpose(0, 2, 3, 1)})
    np.testing.assert_allclose(fixed, logits(NORMALIZED), atol=1e-5)


def test_a_twin_that_swaps_height_and_width_is_different():
    twin = classifier(shape="1,16,16,3", first="Transpose<perm=[0, 3, 2, 1]>")
    assert compare(classifier(), twin, {"image": NORMALIZED}).verdict == "different"


def test_a_twins_outputs_are_turned_too():
    def conv(shapes, before="Identity", after="Identity"):
        body = f"a = {before}(x) b = Conv(a, kernel) y = {after}(b)"
        return model(f"(float[{shapes[0]}] x) => (float[{shapes[1]}] y) {{ {body} }}", kernel=normal(5, 3, 1, 1))

    twin = conv(("1,6,6,3", "1,6,6,5"), "Transpose<perm=[0, 3, 1, 2]>", "Transpose<perm=[0, 2, 3, 1]>")
    assert (result := compare(conv(("1,3,6,6", "1,5,6,6")), twin)).ok and len(result.notes) == 2, result
