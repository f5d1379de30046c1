"""The sentences about language and speech models: what they generated, and the faults that only they have."""

from collections.abc import Iterator
from pathlib import Path

from onnxparity.findings import Generated, Role
from onnxparity.report.statement import statement
from onnxparity.wording import count, percent

_NEAR_TIE = 0.5
"""Two tokens are nearly tied if the reference gives the second at least this share of the first's probability."""
_MEANINGS = {
    "num_heads": "head count",
    "q_num_heads": "head count",
    "kv_num_heads": "count of key and value heads",
    "local_window_size": "sliding window",
    "rotary_interleaved": "rotary interleaving",
    "interleaved": "rotary interleaving",
    "do_rotary": "rotary embedding",
    "unidirectional": "causal mask",
    "is_causal": "causal mask",
    "scale": "scale of the scores",
    "softcap": "cap on the scores",
}
_COUNTING = {
    "restart": "start at 0 on every step, and do not go on from the cache",
    "with padding": "count padding too",
    "without padding": "leave padding out of the count",
    "one more": "are one too high",
    "one less": "are one too low",
}


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def texts(generated: Generated) -> Iterator[str]:
    """Show what each side generated from a prompt, and where the two part."""
    if not (generated.reference or generated.candidate):  # as in a saved report
        alike = f"the first {generated.same:,} of {count(generated.length, 'generated token')} are alike"
        yield f"From {excerpt(generated.prompt)}, {alike}."
        return
    if generated.same == generated.length:
        yield f"From {excerpt(generated.prompt)}, both generate {generated.reference!r}"
        return
    yield f"From {excerpt(generated.prompt)}:"
    yield f"reference: {generated.reference!r}"
    yield f"candidate: {generated.candidate!r}"
    if generated.parting:
        (ours, first), (theirs, second) = generated.parting
        tie = " That is a near tie." * (second >= _NEAR_TIE * first)
        chances = f"The reference gives them {percent(first)} and {percent(second)}."
        yield f"They part at token {generated.same + 1}: {ours!r} against {theirs!r}. {chances}{tie}"


def only_the_start(path: Path, seconds: float) -> str:
    return f"The model hears only the first {seconds:g} s of {path}."


def context_is_full(steps: int) -> str:
    return f"Decoding stopped after {count(steps, 'step')}, at the model's context length."


def sound_written(files: list[Path], rate: int) -> str:
    return f"Wrote {files[0]} and {files[1]}, at {rate:,} Hz. If their pitch is wrong, set --sample-rate."


FIRST_STEP_ONLY = "The graph for the later steps of decoding was not run: `compare` with --prompt tests it."
NO_SOUND = "Wrote no sound: a side gave no waveform."
DRIFTS = "the sides drift apart while they decode"
NO_LEFT_PADDING = "Left padding was not tried: onnxruntime-genai's models are made for padding on the right."
IN_SEVERAL_FILES = (
    "the candidate is put together from several graphs. Compare the file that the finding names by itself"
)


def in_file(names: list[str]) -> str:
    return f"In {' and '.join(names)}."


@statement
def attention_setting(role: Role, op: str, name: str, old: object, new: object) -> str:
    present = f"no {name}" if old is None else f"{name}={old}"
    return f"The {_MEANINGS[name]} differs. The {role}'s {op} has {present}, and agrees with {name}={new}."


@statement
def rotary_base(role: Role, old: float, new: float) -> str:
    return f"The {role}'s rotary base (rope_theta) is {old:,.0f}. With tables made from {new:,.0f}, it agrees."


@statement
def cache_in_wrong_order(role: Role) -> str:
    return f"The {role} puts the new keys or values before those in its cache. With the cache first, it agrees."


@statement
def positions_differ(role: Role, counting: str, takes_them: bool) -> str:
    lacking = " It takes no position_ids." * (not takes_them)
    return f"The {role}'s positions {_COUNTING[counting]}: given such position_ids, the other side agrees.{lacking}"


@statement
def right_padding_only(role: Role, op: str) -> str:
    return (
        f"The {role}'s fused {op} takes right padding only. With the same tokens padded on the right, the sides agree."
    )


@statement
def mask_ignored(role: Role, name: str) -> str:
    return f'The {role} does not apply "{name}" here, and so attends to padding. Without padding, the sides agree.'


@statement
def drifts(share: float | None) -> str:
    outcome = (
        "the candidate gives no usable answer"
        if share is None
        else f"the error grows to {percent(share)} of the spread"
    )
    return f"The steps that were judged agree on the reference's state. On each side's own, {outcome}."


def set_everywhere(name: str, value: object, op: str, number: int) -> str:
    return f"set {name}={value} on {f'all {number} {op} nodes' if number > 1 else f'that {op}'}"


def rebuild_tables(base: float) -> str:
    return f"make the rotary tables with rope_theta={base:.0f}"


CACHE_FIRST = "concatenate the cache first, and then the new keys or values"
EXPORT_POSITIONS = "export with position_ids as an input, and feed it"
EXPORT_WITH_PADDING = "a guess: export with a padded example, since Transformers skips a mask of all ones"
PAD_RIGHT = "pad on the right, or leave the attention unfused"
