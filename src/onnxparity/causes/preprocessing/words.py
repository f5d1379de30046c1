"""The words for the usual changes of an input or an output."""

from collections.abc import Sequence

from onnxparity.report.statement import statement

# Reports store these keys, so they never change.
_SCALE_NAMES = {
    "unit": "0..1",
    "raw": "0..255",
    "signed": "-1..1",
    "centred": "-0.5..0.5",
    "imagenet": "ImageNet's mean and deviation",
    "imagenet reversed": "ImageNet's mean and deviation in BGR order",
    "clip": "CLIP's mean and deviation",
    "caffe": "0..255 less ImageNet's mean",
    "caffe reversed": "0..255 less ImageNet's mean in BGR order",
    "mean only": "0..1 less ImageNet's mean",
    "imagenet on raw": "ImageNet's mean and deviation on 0..255",
    "signed on raw": "a mean and deviation of 0.5 on 0..255",
    "divided twice": "pixels divided by 255 twice",
    "imagenet divided twice": "ImageNet's mean and deviation on pixels divided by 255 twice",
}
_STEPS = {
    "reversed": "its channels reversed, as between RGB and BGR",
    "RGB": "RGB order",
    "BGR": "BGR order",
    "transposed": "its channels moved by a transpose, not by a reshape",
    "reshaped": "a reshape of its channels",
    "swapped": "height and width swapped",
    "upright": "the usual order of axes",
    "channels first": "its channels first",
    "channels last": "its channels last",
    "standardized": "a mean of 0 and a deviation of 1",
    "stretch": "a stretch to the input's size",
    "fit": "a centre crop to the input's proportions",
    "letterbox": "a letterbox on grey",
    "black letterbox": "a letterbox on black",
    "corner letterbox": "a letterbox on grey, from the top left",
    "black corner letterbox": "a letterbox on black, from the top left",
    "less padding": "less padding, as when one letterbox fills a square and the other a multiple of the stride",
    "more padding": "more padding, as when one letterbox fills a square and the other a multiple of the stride",
    "reordered": "its elements in another order: on one side, a reshape or a view stands for a transpose",
    "softmax": "a softmax",
    "log_softmax": "a log-softmax",
    "sigmoid": "a sigmoid",
    "unit length": "each vector scaled to a length of 1",
    "mean": "mean pooling",
    "masked mean": "mean pooling over the tokens that the mask leaves on",
    "max": "max pooling",
    "first": "the first token alone",
    "last": "the last token alone",
}


@statement
def usual_step(name: str) -> str:
    return _STEPS.get(name, name)


@statement
def scaled_by(operator: str, number: float) -> str:
    return f"its values {'multiplied' if operator == '*' else 'divided'} by {number:g}"


@statement
def pixel_scale(name: str, mean: Sequence[float], deviation: Sequence[float]) -> str:
    return _SCALE_NAMES.get(name) or f"a mean of {mean} and a deviation of {deviation}"


@statement
def resized_and_cropped(size: int, keeps_proportions: bool) -> str:
    return f"a centre crop from {f'a shorter side of {size}' if keeps_proportions else f'{size} by {size}'}"


@statement
def resampling(name: str) -> str:
    return f"{name} resampling"
