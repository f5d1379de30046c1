"""The words for the usual changes of an input or an output, and the findings that they make."""

from collections.abc import Iterable, Sequence

from onnxparity.findings import Role
from onnxparity.report.statement import Text, statement
from onnxparity.wording import listing, quoted

# Reports store these keys, so they never change.
_SCALES = {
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
    return _SCALES.get(name) or f"a mean of {mean} and a deviation of {deviation}"


@statement
def resized_and_cropped(size: int, keeps_proportions: bool) -> str:
    return f"a centre crop from {f'a shorter side of {size}' if keeps_proportions else f'{size} by {size}'}"


@statement
def resampling(name: str) -> str:
    return f"{name} resampling"


@statement
def in_place_of(wanted: Text, present: Text) -> str:
    return f"{wanted} (it has {present})"


@statement
def value_needs(role: Role, kind: str, name: str, steps: Sequence[Text]) -> str:
    return f'The {role}\'s {kind} "{name}" needs{":" * (len(steps) > 1)} {"; ".join(map(str, steps))}.'


@statement
def prepared_differently(needs: Sequence[Text]) -> str:
    return f"{' '.join(map(str, needs))} The sides then agree."


@statement
def recorded_differently(name: str, needs: Sequence[Text], others: Iterable[str]) -> str:
    rest = f" If that is an input, it may be why {quoted(others)} differs too; only the model can tell."
    return f'{" ".join(map(str, needs))} The recordings then agree on "{name}".{rest * bool(others)}'


@statement
def nearly_preprocessing(needs: Sequence[Text], share: float) -> str:
    nearest = f"The nearest leaves {share:.1%} of the error, and is a guess. {' '.join(map(str, needs))}"
    return f"No usual change of the inputs or outputs makes the sides agree. {nearest}"


@statement
def recorded_on_other_inputs(names: Iterable[str]) -> str:
    return f"The recording was made on another {quoted(names)} than the one given. On its own inputs, the sides agree."


@statement
def read_differently(reader: str, sample: str, name: str, how: Text) -> str:
    return f'Each side\'s own {reader} makes another "{name}" of {sample}. {how}'


@statement
def made_in_other_shapes(ours: Sequence[int] | None, theirs: Sequence[int] | None) -> str:
    reference, candidate = ("is missing" if shape is None else f"has the shape {shape}" for shape in (ours, theirs))
    return f"The reference's {reference}, and the candidate's {candidate}."


@statement
def made_with_other_numbers(position: int, ours: int, theirs: int) -> str:
    return f"At position {position}, the reference's has {ours} and the candidate's {theirs}."


@statement
def made_with_other_values(error: float, allowed: float) -> str:
    return f"They are {error:.2g} apart (root mean square), where rounding explains {allowed:.2g}."


def folders_read_differently(reader: str) -> str:
    return f"each side's own {reader} gives its model another input"


def copy_the_reader(reader: str, source: object, target: object, option: str) -> str:
    return f"copy the {reader}'s files from {source} to {target}; or name one for both sides with {option}"


def run_these_lines(meanings: Iterable[str]) -> str:
    return f"run this, where {listing(meanings, 6)}"


def meaning(variable: str, role: Role, name: str) -> str:
    if variable == "picture":
        return "picture is the RGB image from Pillow"
    return f'{variable} is the {role}\'s "{name}"'


NEXT_SUSPECT = "Still wrong in use? Suspect preprocessing: compare with a .npz of your input and the wanted output."
