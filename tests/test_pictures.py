"""Pictures as inputs."""

import base64
import io
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import model, run, saved, to_float16
from PIL import Image

from onnxparity import UsageError, compare, dump
from onnxparity.findings import Report
from onnxparity.report.saved import json_of

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 3), np.uint8)


def copy(shape="1,3,h,w", dtype="float"):
    return model(f"({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")


def fed(picture, how="raw", name="a.png", network=None, **options):
    picture.save(name, **options)
    dump(network or copy("1,h,w,3"), name, preprocess=how, output="fed.npz")
    return np.load("fed.npz")["x"][0]


def test_a_picture_comes_out_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x0112] = 6  # a viewer turns it clockwise
    assert (fed(Image.fromarray(PIXELS), exif=turned) == np.rot90(PIXELS, -1)).all()
    grey = PIXELS[..., 0]
    assert (fed(Image.fromarray(grey)) == grey[..., None]).all()
    assert (fed(Image.fromarray(PIXELS).quantize(256)) == PIXELS).all()
    clear = np.dstack([PIXELS, np.where(grey > 128, 255, 0).astype(np.uint8)])
    assert (fed(Image.fromarray(clear)) == np.where(clear[..., 3:], PIXELS, 255)).all()
    assert np.abs(fed(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), name="a.JPG") - [255, 0, 0]).max() < 4


def test_the_presets_suit_the_models_input():
    picture = Image.fromarray(PIXELS)
    assert np.allclose(fed(picture, "unit", network=copy()), PIXELS.transpose(2, 0, 1) / 255)
    assert fed(picture, "unit", network=copy("1,1,8,9")).shape == (1, 8, 9)
    assert fed(picture, "raw", network=copy("1,h,w,3", "uint8")).dtype == np.uint8


def test_imagenet_is_torchvisions_evaluation():
    from torchvision.models import ResNet18_Weights

    picture = Image.fromarray(PIXELS).resize((384, 512), Image.Resampling.BICUBIC)
    expected = ResNet18_Weights.IMAGENET1K_V1.transforms()(picture).numpy()
    assert np.abs(fed(picture, "imagenet", network=copy()) - expected).mean() < 0.017  # one level of 256


def photos():
    Path("photos/more").mkdir(parents=True)
    for index, name in enumerate(["10.png", "2.png", "more/<b>.jpeg"]):
        Image.fromarray(np.roll(PIXELS, index)).save(Path("photos", name))
    Path("photos/notes.txt").write_text("no picture")
    network = model("(float[1,3,4,4] x) => (float[1,48] y) { f = Flatten(x) y = Sin(f) }")
    return saved(network, "a.onnx"), saved(to_float16(network), "b.onnx")


def test_a_folder_gives_the_worst_samples_with_their_pictures_and_names_other_files():
    sides = photos()
    Path("own.py").write_text("import numpy\ndef f(p):\n    return numpy.float32(p.resize((4, 4))).T / 255")
    result = compare(*sides, "photos", preprocess="own.py:f", search="none")
    assert result.ok and sorted(Path(each.name).name for each in result.quality.worst) == [
        "10.png",
        "2.png",
        "<b>.jpeg",
    ]
    assert Image.open(io.BytesIO(base64.b64decode(result.quality.worst[0].thumbnail))).size == (4, 6)
    thumbnail = result.quality.worst[0].thumbnail
    assert thumbnail not in result.to_json() and thumbnail in result.to_html()
    Path("old.json").write_text(json_of(result, Report))
    assert run("show", "old.json", "--html", "old.html").code == 0 and thumbnail in Path("old.html").read_text()
    assert any("notes.txt" in note for note in result.notes)
    swept = run("sweep", *sides, "--inputs", "photos", "--preprocess", "unit")
    assert swept.code == 0 and "3 samples" in swept.text and "notes.txt" in swept.text


def test_bad_pictures_are_named():
    sides = photos()
    with pytest.raises(UsageError, match="holds pictures: say how"):
        compare(*sides, "photos")
    with pytest.raises(UsageError, match="takes imagenet, unit, raw or"):
        compare(*sides, "photos", preprocess="ImageNet")
    whole = Path("photos/2.png").read_bytes()
    for content, message in ((b"<html>", r"3\.png is no picture"), (whole[:60], r"cannot read the picture .*3\.png")):
        Path("photos/3.png").write_bytes(content)
        with pytest.raises(UsageError, match=message):
            compare(*sides, "photos", preprocess="unit")
    Image.new("1", (12000, 12000)).save("photos/3.png")
    with pytest.raises(UsageError, match="exceeds limit"):
        compare(*sides, "photos", preprocess="unit")


def test_sixteen_bits_of_grey_are_all_kept_and_of_colour_are_refused():
    depth = PIXELS[..., 0].astype(np.uint16) * 3
    assert (fed(Image.fromarray(depth)) == depth[..., None]).all()
    np.testing.assert_allclose(fed(Image.fromarray(depth), "unit")[..., 0], depth / 65535, 1e-6)
    Image.fromarray(PIXELS).save("colour.png")
    stored = bytearray(Path("colour.png").read_bytes())
    stored[24] = 16  # the depth, in the header
    stored[29:33] = zlib.crc32(stored[12:29]).to_bytes(4)
    Path("colour.png").write_bytes(stored)
    with pytest.raises(UsageError, match="16 bits of colour"):
        dump(copy(), "colour.png", preprocess="unit", output="fed.npz")
