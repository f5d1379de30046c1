"""Decoding over several steps: the outputs of one step become inputs of the next."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.sides.side import Run
from onnxparity.sides.trial import Pair, Trial
from onnxparity.tensors.values import Array, Values, cast, holds_floats, rounding_step
from onnxparity.wording import quoted

_CONVENTIONS = (("present*", "past_key_values*"), ("present*", "past*"), ("past_key_values*", "past_key_values*"))


class Decoder:
    """Feeds outputs back as inputs."""

    def __init__(self, pair: Pair, feedback: Mapping[str, str], steps: int) -> None:
        if steps < 2:
            raise UsageError("--feedback needs --steps, the number of steps to decode")
        self.steps = steps
        self._feedback: dict[str, str] = {}
        for output, target in feedback.items() or _CONVENTIONS:
            found = _matches(pair, output, target)
            if feedback and not found:
                raise UsageError(
                    f"--feedback {output}={target} matches no output and input\n"
                    f"  outputs: {quoted(pair.outputs.values())}\n  inputs: {quoted(pair.inputs.values())}"
                )
            self._feedback = found | self._feedback
        if not self._feedback:
            raise UsageError("--steps needs --feedback OUTPUT=INPUT, as no output is named like a key-value cache")

    def later_steps(self, first: Trial) -> Iterator[Trial]:
        """Run both sides on each step after the first, on the reference's state, so that each step errs alone."""
        trial = first
        for step in range(2, self.steps + 1):
            state = {name: cast(each, first.sample[name].dtype) for name, each in self._state(trial.reference).items()}
            trial = first.pair.run(self._others(trial.reference) | state, given=first.given, origin=first)
            if failure := trial.reference.failure:
                raise UsageError(f"the reference rejects step {step}, so this feedback does not suit it: {failure}")
            yield trial

    def on_own_state(self, first: Trial, *, is_nudged: bool = False) -> Iterator[Trial | None]:
        """Yield each step, with each side on its own state; None once one gives no answer.

        If `is_nudged`, the other side is the reference again, with its state moved by one rounding step each time.
        """
        rng, ours, theirs = np.random.default_rng(0), first.reference, first.reference if is_nudged else first.candidate
        yield replace(first, candidate=theirs)
        for _ in range(1, self.steps):
            sample = self._others(ours) | self._state(ours)
            # Integers are choices, and one tie would send the sides different ways for good.
            state = {name: each for name, each in self._state(theirs).items() if holds_floats(each)}
            for name, each in state.items() if is_nudged else ():
                state[name] = cast(each * (1 + rounding_step(each.dtype) * rng.choice([-1, 1], each.shape)), each.dtype)
            ours, theirs = ours.rerun(sample), theirs.rerun(sample | state)
            if ours.failure or theirs.failure:
                yield None
                return
            yield replace(first, reference=ours, candidate=theirs)

    def _state(self, run: Run) -> Values:
        return {name: run.outputs[output] for name, output in self._feedback.items()}

    def _others(self, run: Run) -> Values:
        """Give the next step's inputs that are not fed back."""
        others = {name: each for name, each in run.sample.items() if name not in self._feedback}
        return {name: _advanced(name, each, run.outputs) for name, each in others.items()}


def _matches(pair: Pair, output: str, target: str) -> dict[str, str]:
    """Map each input that `target` matches to the output that feeds it. Either side's names will do."""
    pattern = re.compile(re.escape(output).replace(r"\*", "(.*)"))
    inputs = {own: name for name, own in pair.inputs.items()} | {name: name for name in pair.wanted}
    found = {}
    for name, own in pair.outputs.items():
        for match in filter(None, map(pattern.fullmatch, (name, own))):
            if (fed := target.replace("*", match[1]) if match.groups() else target) in inputs:
                found[inputs[fed]] = name
    return found


def _advanced(name: str, array: Array, outputs: Values) -> Array:
    """Move an input on by one token if it is named as in Hugging Face's decoders. Any other stays as it is."""
    if "encoder" in name or not isinstance(array, np.ndarray) or not array.size:
        return array
    if name.endswith("input_ids"):
        scores = next((value for output, value in outputs.items() if "logits" in output and holds_floats(value)), None)
        is_greedy = scores is not None and scores.ndim == array.ndim + 1
        if scores is not None and is_greedy:
            return cast(scores[..., -1:, :].argmax(-1), array.dtype)
        return array[..., -1:]
    if name.endswith("attention_mask"):
        return np.concatenate([array, np.ones_like(array[..., :1])], axis=-1)
    if name in ("position_ids", "cache_position"):
        return array[..., -1:] + 1
    return array[..., -1:] if name == "token_type_ids" else np.ones_like(array) if name == "use_cache_branch" else array
