"""The usual changes of an input or an output. Each is a line of Python, and that very line is what gets tested."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from onnxparity.causes.preprocessing.words import pixel_scale, resampling, resized_and_cropped, scaled_by, usual_step
from onnxparity.findings import Statement
from onnxparity.tensors.values import Array, precise, sample


@dataclass(frozen=True)
class Step:
    """One change. Its code assigns to `x`, and may read `picture` and `mask`. No text of the user's enters it."""

    code: str
    told: Statement


Factor = Sequence[Step]
"""Alternatives, of which one is taken."""


def step(name: str, code: str = "") -> Step:
    return Step(code, usual_step(name))


NOTHING = step("nothing")


def line_of(steps: Sequence[Step]) -> str:
    return "; ".join(each.code for each in steps if each.code)


def evaluate(line: str, **variables: Any) -> Array:
    """Run a line, and give its `x`."""
    with np.errstate(all="ignore"):
        exec(line, scope := {"np": np, **variables})
    return np.asarray(scope["x"])


def channel_axis(shape: Sequence[int]) -> int | None:
    """Find the channels of a picture, or of a batch of them, as -3 or -1; None for any other shape."""
    return next((axis for axis in (-3, -1) if len(shape) in (3, 4) and shape[axis] in (1, 3)), None)


# Scales of pixels


@dataclass(frozen=True)
class Scale:
    """A way to write pixels: those of 0..1 are multiplied by `factor`, and then normalized."""

    name: str
    factor: float = 1
    mean: tuple[float, ...] = (0,)
    deviation: tuple[float, ...] = (1,)

    @property
    def told(self) -> Statement:
        return pixel_scale(self.name, self.mean, self.deviation)

    def applied(self, axis: int) -> Step:
        return self._step(axis, ("*", (self.factor,)), ("-", self.mean), ("/", self.deviation))

    def undone(self, axis: int) -> Step:
        return self._step(axis, ("*", self.deviation), ("+", self.mean), ("/", (self.factor,)))

    def _step(self, axis: int, *operations: tuple[str, tuple[float, ...]]) -> Step:
        text = "x"
        for operator, numbers in operations:
            if numbers == (int(operator in "*/"),):
                continue
            if numbers == (1 / 255,):
                operator, numbers = "/" if operator == "*" else "*", (255,)
            operand = (
                f"np.float32({list(numbers)}){'[:, None, None]' if axis == -3 else ''}" if numbers[1:] else numbers[0]
            )
            is_sum = " - " in text or " + " in text
            text = f"{f'({text})' if is_sum else text} {operator} {operand}"
        return Step(f"x = {text}" if text != "x" else "", self.told)


_MEAN, _DEVIATION, _CAFFE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), (123.68, 116.779, 103.939)
_SCALES = (
    Scale("unit"),
    Scale("raw", 255),
    Scale("imagenet", 1, _MEAN, _DEVIATION),
    Scale("signed", 1, (0.5,), (0.5,)),
    Scale("clip", 1, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    Scale("caffe", 255, _CAFFE),
    Scale("caffe reversed", 255, _CAFFE[::-1]),
    Scale("centred", 1, (0.5,)),
    # No model is trained on the rest. They are what a slip makes of those above.
    Scale("imagenet reversed", 1, _MEAN[::-1], _DEVIATION[::-1]),
    Scale("mean only", 1, _MEAN),
    Scale("imagenet on raw", 255, _MEAN, _DEVIATION),
    Scale("signed on raw", 255, (0.5,), (0.5,)),
    Scale("divided twice", 1 / 255),
    Scale("imagenet divided twice", 1 / 255, _MEAN, _DEVIATION),
)


def scales(channels: int) -> list[Scale]:
    return [each for each in _SCALES if len(each.mean) in (1, channels)]


def likely_scales(array: Array, axis: int) -> list[Scale]:
    """List the scales in which an array could be a picture. The one whose range it fills best comes first."""
    spans = {}
    # A slip of layout mixes the channels, so each value is read as each channel.
    for scale in scales(array.shape[axis]):
        pixels = evaluate(scale.undone(axis).code, x=array)
        is_mixed = len(scale.mean) > 1 and pixels.min() > -0.1 and pixels.max() < 1.1
        if is_mixed or (pixels.min() > -1e-3 and pixels.max() < 1 + 1e-3):
            spans[scale] = float(pixels.max().clip(max=1) - pixels.min().clip(min=0))
    # No photograph keeps to a sixteenth of the range.
    return sorted((each for each in spans if spans[each] > 1 / 16), key=lambda each: -spans[each]) or scales(1)[:2]


# Inputs


def channel_orders(shape: Sequence[int], axis: int, *, of_picture: bool = False) -> Factor:
    """The order of a picture's channels is known, and that of an array's is not."""
    flip = "x = x[..., ::-1, :, :]" if axis == -3 else "x = x[..., ::-1]"
    return [
        step("RGB" if of_picture else "nothing"),
        *([step("BGR" if of_picture else "reversed", flip)] if shape[axis] == 3 else []),
    ]


def layout_repairs(shape: Sequence[int], axis: int) -> Factor:
    """What undoes a reshape that should have been a transpose, or a mix-up of height and width."""
    if axis == -3:
        mend = "x = np.moveaxis(x.reshape(-1, *x.shape[-2:], x.shape[-3]), -1, -3).reshape(x.shape)"
    else:
        mend = "x = np.moveaxis(x.reshape(-1, x.shape[-1], *x.shape[-3:-1]), -3, -1).reshape(x.shape)"
    return [NOTHING, *([step("transposed", mend)] if shape[axis] > 1 else reorderings(shape)[1:]), _swapped(axis)]


def layout_slips(shape: Sequence[int], axis: int) -> Factor:
    spoil = f"x = np.moveaxis(x, {axis}, {-4 - axis}).reshape(x.shape)"
    return [step("upright"), *([step("reshaped", spoil)] if shape[axis] > 1 else []), _swapped(axis)]


def _swapped(axis: int) -> Step:
    return step("swapped", "x = x.swapaxes(-1, -2)" if axis == -3 else "x = x.swapaxes(-2, -3)")


def reorderings(shape: Sequence[int]) -> Factor:
    """For a tensor of any kind: its memory read with the last two axes, or the channels and the rest, swapped."""
    sizes = [f"x.shape[{axis}]" for axis, size in enumerate(shape) if size > 1]
    views = [("-1", *sizes[-2:])] if len(sizes) > 1 else []
    views += [("len(x)", "x.shape[1]", "-1")] if len(shape) > 3 and len(sizes) > 2 else []
    code = "x = x.reshape({}, {}, {}).swapaxes(1, 2).reshape(x.shape)"
    orders = [(first, *two) for first, *both in views for two in (both[::-1], both)]
    return [NOTHING, *(step("reordered", code.format(*order)) for order in orders)]


def rescalings() -> Factor:
    """For values that are no picture: between 8 or 16 bits and the range of 1, or to a deviation of 1 as for speech."""
    usual = product((255, 32768), "/*")
    by_number = [Step(f"x = x {operator} {number}", scaled_by(operator, number)) for number, operator in usual]
    standard = "x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-7)"
    return [NOTHING, *by_number, step("standardized", standard)]


# Pictures


def resamplings() -> Factor:
    names = "bilinear", "bicubic", "nearest", "lanczos", "box"
    code = "from PIL import Image, ImageOps; how = Image.Resampling.{}"
    return [Step(code.format(name.upper()), resampling(name)) for name in names]


def geometries(width: int, height: int) -> Factor:
    size = width, height
    found = [
        step("stretch", f"x = picture.resize({size}, how)"),
        step("letterbox", f"x = ImageOps.pad(picture, {size}, how, (114, 114, 114))"),
        step("black letterbox", f"x = ImageOps.pad(picture, {size}, how)"),
        step("corner letterbox", f"x = ImageOps.pad(picture, {size}, how, (114, 114, 114), (0, 0))"),
        step("black corner letterbox", f"x = ImageOps.pad(picture, {size}, how, 0, (0, 0))"),
    ]
    if width != height:
        return [*found, step("fit", f"x = ImageOps.fit(picture, {size}, how)")]
    # The shares of the picture that torchvision and timm keep. They round the corner, and Transformers rounds it down.
    sides = [math.floor(width / share) for share in (0.875, 0.9, 0.95, 0.965, 1)]
    for side, corner in product(sides, (f"round((n - {width}) / 2)", f"(n - {width}) // 2")):
        crop = f"left, top = ({corner} for n in x.size); x = x.crop((left, top, left + {width}, top + {width}))"
        resize = f"x = picture.resize([{side} * n // min(picture.size) for n in picture.size], how)"
        found.append(Step(f"{resize}; {crop}", resized_and_cropped(side, True)))
    square = f"x = picture.resize({sides[0], sides[0]}, how)"
    return [*found, Step(f"{square}; {crop}", resized_and_cropped(sides[0], False))]


def as_array(shape: Sequence[int], axis: int) -> Step:
    """Turn a picture into values of 0..1, laid out as this shape is."""
    pixels = "np.float32(x)" if shape[axis] == 3 else 'np.float32(x.convert("L"))[..., None]'
    return step(
        "nothing",
        f"x = {pixels}{'.transpose(2, 0, 1)' if axis == -3 else ''}{'[None]' if len(shape) == 4 else ''} / 255",
    )


# Outputs


def output_changes(have: Array, wanted: Array, mask: Array | None) -> Iterator[tuple[Step, ...]]:
    """Yield the ways to give an output the wanted one's shape and kind. The first, if it has that shape, is none."""
    for shaping in _shapings(have.shape, wanted.shape, mask):
        if evaluate(shaping.code, x=have, mask=mask).shape == wanted.shape:
            yield from ((shaping, last) for last in (NOTHING, *activations(wanted), *_as_pixels(wanted)))


def _shapings(have: Sequence[int], wanted: Sequence[int], mask: Array | None) -> Iterator[Step]:
    yield from reorderings(have)
    if (axis := channel_axis(have)) and axis == channel_axis(wanted) and len(have) == len(wanted) and have != wanted:
        yield from _letterboxes(have, wanted)
    if len(have) == len(wanted) > 2:
        yield step("channels last", "x = np.moveaxis(x, 1, -1)")
        yield step("channels first", "x = np.moveaxis(x, -1, 1)")
    if len(have) == len(wanted) + 1 == 3:
        if mask is not None and mask.shape == have[:2]:
            yield step("masked mean", "x = (x * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)")
        yield from (step("mean", "x = x.mean(1)"), step("max", "x = x.max(1)"))
        yield from (step("first", "x = x[:, 0]"), step("last", "x = x[:, -1]"))
    if len(have) == len(wanted) + 2 == 4:
        yield from (step("mean", "x = x.mean((2, 3))"), step("max", "x = x.max((2, 3))"))


def _letterboxes(have: Sequence[int], wanted: Sequence[int]) -> Iterator[Step]:
    """Yield what takes padding from a picture or adds it, on both ends or at the far ones."""
    spare = [own - size for own, size in zip(have, wanted, strict=True)]
    for starts in ([abs(each) // 2 for each in spare], [0] * len(spare)):
        if min(spare) >= 0:
            cuts = (f"{at}:{at + size}" if more else ":" for at, size, more in zip(starts, wanted, spare, strict=True))
            yield step("less padding", f"x = x[{', '.join(cuts)}]")
        elif max(spare) <= 0:
            widths = [(at, -more - at) for at, more in zip(starts, spare, strict=True)]
            for colour in ("x.flat[-1]", "114 / 255", "114", "0"):
                yield step("more padding", f"x = np.pad(x, {widths}, constant_values={colour})")


def is_distribution(values: Array, axis: int = -1) -> bool:
    return bool(values.ndim and values.min() >= 0 and _is_one(precise(values).sum(axis)))


def _is_one(values: Array) -> bool:
    # A hundredth leaves room for float16, and for numbers that were printed and typed in again.
    return bool(np.abs(values - 1).max() < 0.01)


def activations(result: Array) -> Iterator[Step]:
    """Yield the last steps that could have given this result, going by its range and its sums."""
    values = precise(result)
    for axis in dict.fromkeys((-1, 1 if values.ndim > 2 else -1)) if values.ndim else ():
        shifted, total = f"x - x.max({axis}, keepdims=True)", f"sum({axis}, keepdims=True)"
        if is_distribution(values, axis):
            yield step("softmax", f"x = np.exp({shifted}); x = x / x.{total}")
        if values.max() <= 0 and is_distribution(np.exp(values), axis):
            yield step("log_softmax", f"x = {shifted}; x = x - np.log(np.exp(x).{total})")
        if _is_one(np.linalg.norm(values, axis=axis)):
            yield step("unit length", f"x = x / np.linalg.norm(x, axis={axis}, keepdims=True)")
    if values.min() >= 0 and values.max() <= 1:
        yield step("sigmoid", "x = 1 / (1 + np.exp(-x))")


def _as_pixels(result: Array) -> Sequence[Step]:
    axis = channel_axis(result.shape) if result.ndim == 4 else None
    return [*rescalings()[1:3], *channel_orders(result.shape, axis)[1:]] if axis else []


def telling_values(array: Array) -> int:
    """Count the values that a wrong input would hardly give too. A saturated probability is not one of them."""
    values = np.unique(precise(sample(array, 4096)))
    sizes = np.abs(values[np.isfinite(values)])
    is_telling = (sizes > 1e-3 * sizes.max(initial=0)) & (np.abs(sizes - 1) > 1e-3)
    return int(is_telling.sum())
