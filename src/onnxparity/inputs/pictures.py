"""Picture files as samples: read as a viewer shows them, and preprocessed for a model."""

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.scripts import SCRIPT, load_function, users_error
from onnxparity.tensors.values import Spec, is_float
from onnxparity.wording import listing, one_line, quoted

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP", ".webp": "WEBP"}
PRESETS = ("imagenet", "unit", "raw")
# ImageNet's evaluation: the central 87.5% of the picture, and each channel's mean and deviation.
_CROP, _SIZE = 0.875, 224
_MEAN, _DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_THUMBNAIL = 160


def preprocessor(how: Any, wanted: dict[str, Spec]) -> Callable[[Path], Any]:
    """Make the function that turns a picture file into a model's input, as `--preprocess` says."""
    if how in PRESETS:
        name = _image_input(wanted, how)
        return lambda path: {name: _preset(how, wanted[name], read_picture(path))}
    if callable(how):
        return partial(_users_own, how, "the preprocessing", wanted)
    if not (script := SCRIPT.fullmatch(str(how))):
        raise UsageError(f"--preprocess takes {listing([*PRESETS, 'file.py:function'], last='or')}, not {how}")
    return partial(_users_own, load_function(Path(script[1]), script[2] or "preprocess"), script[1], wanted)


def read_picture(path: Path) -> "Image":
    """Read a picture as a viewer shows it: upright, in RGB, and on white where it is transparent.

    16 bits of grey stay so, as a scan or a depth map may have all its signal in the lower eight.
    """
    try:
        from PIL import Image, ImageOps, UnidentifiedImageError
    except ImportError:
        raise UsageError('pictures need Pillow: pip install "onnxparity[pictures]"') from None
    try:
        with (
            warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning),
            Image.open(path, formats=list(FORMATS.values())) as stored,
        ):
            if not _is_deep(stored) and stored.format == "PNG" and ";16" in str(stored.tile[0][3]):
                raise UsageError(f"{path} has 16 bits of colour, of which Pillow reads 8: pass its array as a .npy")
            if _is_deep(picture := ImageOps.exif_transpose(stored)):
                return picture
            white = Image.new("RGBA", picture.size, "white")
            return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
    except UnidentifiedImageError:
        raise UsageError(f"{path} is no picture in {listing(dict.fromkeys(FORMATS.values()), last='or')}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UsageError(f"cannot read the picture {path}: {one_line(error)}") from error


def _is_deep(picture: "Image") -> bool:
    return picture.mode.startswith("I")


def thumbnail(path: Path) -> str:
    """Give a small copy of a picture, as a JPEG in base64."""
    picture, file = read_picture(path), io.BytesIO()
    if _is_deep(picture):  # which `convert` would clip, and not scale
        picture = picture.convert("F").point(lambda level: level / 257).convert("L")
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    picture.save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def _users_own(function: Callable[..., Any], source: str, wanted: dict[str, Spec], path: Path) -> Any:
    picture = read_picture(path)
    with users_error(source):
        result = function(picture)
    if not (hasattr(result, "shape") or hasattr(result, "items")):
        raise UsageError(f"{source} should return an array or a dict of arrays, not {type(result).__name__}")
    ranks = [len(spec.shape or ()) for spec in wanted.values()]
    lacks_batch = hasattr(result, "shape") and ranks == [len(result.shape) + 1]  # as torchvision's transforms give it
    return result[None] if lacks_batch else result


def _image_input(wanted: dict[str, Spec], how: str) -> str:
    if len(wanted) != 1 or len(next(iter(wanted.values())).shape or ()) not in (3, 4):
        takes = f"the model takes {quoted(wanted)}" if wanted else "no side declares its inputs"
        raise UsageError(f"--preprocess {how} is for a model of one image, but {takes}: pass file.py:function")
    ((name, spec),) = wanted.items()
    if how != "raw" and spec.dtype is not None and not is_float(spec.dtype):
        raise UsageError(f'"{name}" takes {spec.dtype} pixels, so it needs --preprocess raw')
    return name


def _preset(how: str, spec: Spec, picture: "Image") -> Any:
    """Size, scale and lay out a picture for an input that is declared as [batch,] channels and two sizes."""
    from PIL.Image import Resampling

    assert spec.shape
    is_last = spec.shape[-1] in (1, 3) and spec.shape[-3] not in (1, 3)
    channels, *sizes = (spec.shape[-1], *spec.shape[-3:-1]) if is_last else spec.shape[-3:]
    free = (_SIZE, _SIZE) if how == "imagenet" else picture.size[::-1]
    height, width = (size if isinstance(size, int) else other for size, other in zip(sizes, free, strict=True))
    box = None
    if how == "imagenet":
        scale = _CROP * min(picture.width / width, picture.height / height)
        left, top = (picture.width - scale * width) / 2, (picture.height - scale * height) / 2
        box = (left, top, picture.width - left, picture.height - top)
    mode, white = ("F", 65535) if _is_deep(picture) else ("L" if channels == 1 else "RGB", 255)
    resized = picture.convert(mode).resize((width, height), Resampling.BILINEAR, box)
    pixels = np.atleast_3d(np.asarray(resized, np.float32))
    takes_bytes = spec.dtype is not None and spec.dtype.itemsize == 1
    pixels = pixels / (white if how != "raw" else white / 255 if takes_bytes else 1)
    pixels = pixels if channels == 1 else np.broadcast_to(pixels, (height, width, 3))
    if how == "imagenet":
        pixels = (pixels - _MEAN.mean()) / _DEVIATION.mean() if channels == 1 else (pixels - _MEAN) / _DEVIATION
    pixels = pixels if is_last else pixels.transpose(2, 0, 1)
    return np.ascontiguousarray(pixels[None] if len(spec.shape) == 4 else pixels, spec.dtype or np.float32)
