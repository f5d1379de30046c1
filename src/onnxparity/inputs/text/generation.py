"""Decoding a prompt as an application does: each side keeps its own cache.

Both sides are first forced through the same varied tokens, since greedy ones can repeat and hide a fault. Then each
generates freely, which gives the texts to read, and no verdict: one near tie sends them different ways.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from onnxparity import policy, progress
from onnxparity.errors import RunError, UsageError
from onnxparity.findings import ROLES, Generated, Role
from onnxparity.inputs.text.feeds import (
    LOGITS,
    MASK,
    PAST,
    PRESENT,
    SOURCE_MASK,
    SOURCE_STATES,
    TOKENS,
    cached_length,
    carried,
    fitted,
    has_cache,
)
from onnxparity.inputs.text.prompts import Language
from onnxparity.sides.side import Side
from onnxparity.sides.trial import Pair, Trial, unchanged
from onnxparity.tensors.distance import signal_of
from onnxparity.tensors.values import Array, Values, precise
from onnxparity.verdict.judge import stands_out
from onnxparity.wording import count

DEFAULT_STEPS = 32
_SPEECH_STEPS = 224
"""A transcript goes on to its end, or so far. It is Whisper's own limit for 30 s of sound."""
_DECODERS = ("ForCausalLM", "LMHeadModel")
_STRETCH = 32
"""Positions whose error is taken together. The worst single one of hundreds would stand out by chance."""
_FROM_THE_CACHE = 4
"""A step that errs this many times more on its own cache than on the reference's was given a wrong cache."""


def generates(pair: Pair, language: Language) -> bool:
    """Say whether both sides score the next token, as decoders do. A masked language model has no cache."""
    named = [*pair.reference.outputs, *pair.candidate.outputs]
    is_decoder = any(name.startswith(PRESENT) for name in named) or language.setting("is_encoder_decoder")
    is_decoder = is_decoder or any(name.endswith(_DECODERS) for name in language.setting("architectures") or ())
    can_go_on = (TOKENS in side.inputs and LOGITS in side.outputs and not side.recording for side in pair.sides)
    return bool(is_decoder) and all(can_go_on)


@dataclass(frozen=True)
class _State:
    """Where one side's decoding stands."""

    tokens: Array
    """All so far, with the one that the next step takes."""
    kept: Values
    """The cache and the encoder's results, under the names by which a step takes them."""
    logits: Array
    """Of the latest step."""

    def then(self, token: int) -> "_State":
        return replace(self, tokens=np.append(self.tokens, [[token]], axis=1))


class _Decoder:
    """One side's steps."""

    def __init__(self, side: Side, prompt: Values) -> None:
        mask = {name: prompt[name] for name in prompt.keys() & {SOURCE_MASK}}
        self._prompt, self.start = prompt, self._state(prompt[TOKENS], mask, side, prompt)
        self.later = side.next_step()

    def sample(self, state: _State) -> Values:
        """What a step is made from: the last token and the cache or, for a side that keeps none, all tokens."""
        if has_cache(self.later.inputs) and cached_length(state.kept):
            return state.kept | {TOKENS: state.tokens[:, -1:]}
        return self.whole(state.tokens)

    def whole(self, tokens: Array) -> Values:
        """Put these tokens in the prompt's place, beside what the encoder takes and the empty cache."""
        kept = {name: each for name, each in self._prompt.items() if name.startswith(("encoder_", "input_", PAST))}
        return kept | {TOKENS: tokens}

    def step(self, state: _State, token: int) -> _State:
        """Raises `RunError` if the side fails."""
        state = state.then(token)
        return self._state(state.tokens, state.kept, self.later, self.sample(state))

    @staticmethod
    def _state(tokens: Array, kept: Values, side: Side, sample: Values) -> _State:
        outputs = side.run(fitted(sample, side.inputs))
        # A merged decoder gives an empty stand-in for the encoder's cache, which does not change.
        new = carried(outputs) | {name: outputs[name] for name in outputs.keys() & {SOURCE_STATES}}
        return _State(tokens, kept | {name: each for name, each in new.items() if each.size}, outputs[LOGITS])


@dataclass(frozen=True)
class Generator:
    """How prompts are decoded."""

    language: Language
    steps: int
    seed: int
    judges_all: bool = False
    """Whether every step is judged, as a tolerance demands."""


@dataclass(frozen=True)
class _Suspect:
    """A step that is to be judged, on the reference's cache."""

    number: int
    error: float
    """On each side's own cache."""
    sample: Values
    earlier: Values | None
    """The sample of the step before; None if that was the prompt."""
    usual: float
    """The largest error among the earlier steps that are judged."""


@dataclass
class Decoding:
    """Both sides' decoding of one prompt, on which neither failed."""

    generator: Generator
    first: Trial
    steps: int = 1
    """How many were made."""
    tokens: Array = field(init=False)
    logits: dict[Role, list[Array]] = field(init=False)
    _suspects: list[_Suspect] = field(default_factory=list)
    _judged: float = 0.0
    """The largest error among the steps that are judged."""

    def run(self) -> "Decoding":
        """Force both sides through the same tokens, which are drawn from the reference's probabilities."""
        self.tokens, self._judged = self.first.sample[TOKENS], error_of(self.first)
        self.logits = {run.role: [run.outputs[LOGITS]] for run in self.first.runs}
        rng, earlier = np.random.default_rng(self.generator.seed), None
        states = [decoder.start for decoder in self._decoders] if self._most_steps > 1 else []
        while self.steps < self._most_steps:
            self.steps += 1
            progress.say(f"decoding step {self.steps}")
            token = self._drawn(states[0], rng)
            sample = self._shared(states[0].then(token))
            try:
                states = [each.step(state, token) for each, state in zip(self._decoders, states, strict=True)]
            except RunError:
                self._suspects.append(_Suspect(self.steps, np.inf, sample, earlier, self._judged))
                break
            error = _error(*(state.logits[:, -1:] for state in states))
            is_usual = self.generator.judges_all or self.steps in (2, self._most_steps)
            if is_usual or stands_out(error, self._judged):
                self._suspects.append(_Suspect(self.steps, error, sample, earlier, self._judged))
                self._judged = max(self._judged, error)
            for role, state in zip(ROLES, states, strict=True):
                self.logits[role].append(state.logits[:, -1:])
            self.tokens, earlier = states[0].tokens, sample
        return self

    def as_one_trial(self) -> Trial:
        """Give each side's logits at all positions, with the tokens, as if one run had made them."""
        logits = {role: np.concatenate(steps, axis=1) for role, steps in self.logits.items()}
        scored = {TOKENS: self.tokens[:, -logits["reference"].shape[1] :]}  # of a prompt, perhaps only its end
        ours, theirs = (replace(run, sample=scored, outcome={LOGITS: logits[run.role]}) for run in self.first.runs)
        return replace(self.first, reference=ours, candidate=theirs)

    def on_own_caches(self) -> Iterator[Trial | None]:
        """Yield each step with both sides' logits; None where one gave no answer."""
        for logits in zip(*self.logits.values(), strict=True):
            ours, theirs = (
                replace(run, outcome={LOGITS: each}) for run, each in zip(self.first.runs, logits, strict=True)
            )
            yield replace(self.first, reference=ours, candidate=theirs)
        if len(self.logits["candidate"]) < self.steps:
            yield None

    def bare_steps(self) -> Iterator[tuple[int, Trial]]:
        """Yield those of them that are not audited, each with its number."""
        audited = {1, *(suspect.number for suspect in self._suspects)}
        return (
            (number, trial) for number, trial in enumerate(self.on_own_caches(), 1) if trial and number not in audited
        )

    def at_once(self) -> Trial:
        """Run both sides on the prompt and the forced tokens together, which gives the same logits in one step."""
        return self._trial(self._decoders[0].whole(self.tokens))

    def notes(self) -> list[str]:
        notes = [context_is_full(self.steps)] if self._most_steps < self.generator.steps else []
        if MASK in self.first.sample and "left" not in (ends := self.first.pair.padded_ends):
            notes.append(NO_LEFT_PADDING if ends else NO_PADDING)
        return notes

    def trials(self) -> Iterator[tuple[int, Trial, float]]:
        """Yield the steps to audit, each with its number and its error on each side's own cache.

        Both sides get the reference's cache, so that the step errs alone.
        """
        for suspect in self._suspects:
            trial = self._trial(suspect.sample)
            if failure := trial.reference.failure:
                raise UsageError(f"the reference {failure.how} at step {suspect.number} of decoding: {failure}")
            yield suspect.number, trial, suspect.error
            if not suspect.error <= _FROM_THE_CACHE * max(error_of(trial), suspect.usual, policy.LAST_BITS):
                earlier = self._trial(suspect.earlier) if suspect.earlier else self.first
                yield suspect.number - 1, _with_caches(earlier), 0

    def is_like_the_steps(self, variation: Trial) -> bool:
        """Say whether a trial of the search has no padding, which no step has had, and errs no more than the steps."""
        has_padding = MASK in variation.sample and not variation.sample[MASK].all()
        return not (self.generator.judges_all or has_padding or stands_out(error_of(variation), self._judged))

    def generated(self, prompt: str) -> Generated:
        """Let each side pick its likeliest token at every step."""
        progress.say("generating freely")
        (ours, scores), (theirs, _) = map(self._greedy, self._decoders)
        same = next((at for at, two in enumerate(zip(ours, theirs, strict=False)) if len(set(two)) > 1), None)
        text_of = self.generator.language.text_of
        found = Generated(prompt, text_of(ours), text_of(theirs), len(ours), min(len(ours), len(theirs)))
        if same is None:
            return found
        from scipy.special import softmax

        parting, chances = (ours[same], theirs[same]), softmax(precise(scores[same]))
        return replace(found, same=same, parting=[(text_of([token]), float(chances[token])) for token in parting])

    def _greedy(self, decoder: _Decoder) -> tuple[list[int], list[Array]]:
        state, tokens, scores = decoder.start, list[int](), []
        is_speech = self.generator.language.hears
        most = int(min(max(_SPEECH_STEPS, self.generator.steps), self._room)) if is_speech else self._most_steps
        while True:
            scores.append(state.logits[0, -1])
            tokens.append(int(scores[-1].argmax()))
            if len(tokens) >= most or tokens[-1] in self.generator.language.end_tokens:
                return tokens, scores
            try:
                state = decoder.step(state, tokens[-1])
            except RunError:
                return tokens, scores

    @cached_property
    def _most_steps(self) -> int:
        return int(min(self.generator.steps, self._room))

    @property
    def _room(self) -> float:
        return (self.generator.language.context_length or np.inf) - self.first.sample[TOKENS].shape[1] + 1

    @cached_property
    def _decoders(self) -> tuple[_Decoder, _Decoder]:
        ours, theirs = (_Decoder(side, self.first.sample) for side in self.first.pair.sides)
        for own, other in ((ours, theirs), (theirs, ours)):
            if own.later.folder and own.later.program:
                own.later = own.later.fitted_to(other.later, own.start.kept | {TOKENS: own.start.tokens})
        return ours, theirs

    def _shared(self, state: _State) -> Values:
        """Make a step's sample for both sides. Unless both keep the same cache, that is all the tokens, as at first."""
        ours, theirs = ({name for name in each.later.inputs if name.startswith("past")} for each in self._decoders)
        return self._decoders[0].sample(state) if ours == theirs else self._decoders[0].whole(state.tokens)

    def _trial(self, sample: Values) -> Trial:
        pair = self.first.pair
        if cached_length(sample):
            ours, theirs = (decoder.later for decoder in self._decoders)
            pair = Pair(ours, theirs, unchanged(theirs.inputs), pair.outputs)
        return pair.run(fitted(sample, pair.wanted), given=self.first.given)

    def _drawn(self, state: _State, rng: np.random.Generator) -> int:
        """Draw the next token, but never the last one again, or one that ends the text."""
        scores = np.nan_to_num(precise(state.logits[0, -1]), nan=-np.inf) + rng.gumbel(size=state.logits.shape[-1])
        banned = [state.tokens[0, -1], *self.generator.language.end_tokens]
        scores[[token for token in banned if token < len(scores)]] = -np.inf
        return int(scores.argmax())


def _with_caches(trial: Trial) -> Trial:
    if trial.has_failed():
        return trial
    ours, theirs = (run.side.outputs or run.side.run(run.feeds) for run in trial.runs)
    kept = unchanged(name for name in ours if name in theirs and name.startswith((PRESENT, SOURCE_STATES)))
    return replace(trial.pair, outputs=trial.pair.outputs | kept).run(trial.sample, given=trial.given)


def error_of(trial: Trial) -> float:
    return np.inf if trial.has_failed() else _error(*(run.outputs[LOGITS] for run in trial.runs))


def _error(ours: Array, theirs: Array) -> float:
    """Give the error over the spread in the stretch of positions where that is largest."""
    if ours.shape != theirs.shape or not np.array_equal(np.isfinite(ours), np.isfinite(theirs)):
        return np.inf
    parts = math.ceil(ours[..., 0].size / _STRETCH)
    rows = (np.array_split(each.reshape(-1, each.shape[-1]), parts) for each in (ours, theirs))
    return max(signal_of(one, other).error_to_spread for one, other in zip(*rows, strict=True))


# What the report says

NO_LEFT_PADDING = "Left padding was not tried: onnxruntime-genai's models are made for padding on the right."
NO_PADDING = "Padded batches were not tried: ONNX Runtime takes none with a cache of a sliding window's size."


def context_is_full(steps: int) -> str:
    return f"Decoding stopped after {count(steps, 'step')}, at the model's context length."
