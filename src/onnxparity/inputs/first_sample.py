"""The generated sample that a comparison starts from, where the user gives none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxparity.inputs.generate import Hints, as_pixels, generate
from onnxparity.inputs.load import bind
from onnxparity.inputs.roles import Roles, misfit
from onnxparity.inputs.text.feeds import SOURCE_MASK, SOURCE_STATES, SOURCE_TOKENS, SWITCH, TOKENS, fitted, has_cache
from onnxparity.inputs.text.prompts import Language
from onnxparity.inputs.text.variations import drawn_prompt
from onnxparity.sides.trial import Pair, Trial
from onnxparity.tensors.values import Values


@dataclass(frozen=True)
class FirstSample:
    pair: Pair
    roles: Roles
    language: Language
    hints: Hints
    seed: int

    @property
    def head_size(self) -> int | None:
        return self.roles.head_size or self.language.setting("head_size")

    @property
    def is_a_prompt(self) -> bool:
        """Whether it must be a prompt: other tokens, masks and caches would not fit each other."""
        wanted, hints = self.pair.wanted, self.hints
        is_whole = any(side.folder for side in self.pair.sides) and not wanted.keys() & {SOURCE_STATES}
        is_whole = is_whole and (SOURCE_TOKENS in wanted or SOURCE_MASK not in wanted)
        return TOKENS in wanted and bool(is_whole or self.roles.head_size) and not (hints.dims or hints.shapes)

    def trial(self, notes: list[str]) -> Trial:
        """Run the first attempt that both sides accept, or else the first that the reference does, or the first."""
        fallback = None
        for sample in self._attempts():
            trial = self.pair.run(bind(sample, self.pair.wanted, notes), given=False, at_once=True)
            if not any(run.failure and run.failure.is_refusal for run in trial.runs):
                return self._like_calibration(trial)
            if fallback is None or (fallback.reference.failure and not trial.reference.failure):
                fallback = trial
        assert fallback
        return fallback

    def _attempts(self) -> Iterator[Values]:
        wanted, seed = self.pair.wanted, self.seed
        if self.is_a_prompt:
            vocabulary = self.roles.index_limits.get(TOKENS) or self.language.setting("vocab_size") or 2
            prompt = drawn_prompt(wanted, vocabulary, seed)
            yield fitted(prompt if TOKENS in prompt else prompt | self.language.start(), wanted, self.head_size)
            return
        # A merged decoder must use its cache just if the other side does.
        switch = (
            {SWITCH: np.full(1, all(has_cache(side.inputs) for side in self.pair.sides))} if SWITCH in wanted else {}
        )
        yield from (sample | switch for sample in generate(wanted, self.roles, self.hints, seed))

    def _like_calibration(self, trial: Trial) -> Trial:
        """Choose among the usual ranges of inputs by the quantizers inside the model, where none reads the input."""

        def unlikeness(each: Trial) -> float:
            runs = (run for run in each.graph_runs if run.role in roles)
            return math.inf if each.has_failed() else sum(misfit(run.graph, run.trace().values) for run in runs)

        roles = [run.role for run in trial.graph_runs if any(node.op == "QuantizeLinear" for node in run.graph.nodes)]
        samples = list(as_pixels(trial.sample, self.roles, self.hints, self.seed)) if roles else []
        if not samples or trial.has_failed():
            return trial
        return min([trial, *(self.pair.run(sample, given=False) for sample in samples)], key=unlikeness)
