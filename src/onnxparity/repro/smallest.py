"""Shrinking a site: nodes, then sizes, then values, with the same symptom at every step."""

import time
from collections.abc import Callable, Container, Iterable
from functools import partial

import numpy as np

from onnxparity import progress
from onnxparity.causes.explanation import Site
from onnxparity.limits import MAX_SHRINK_SECONDS
from onnxparity.repro.nodes import with_fewer_nodes
from onnxparity.repro.symptom import Sighting, sighting_at
from onnxparity.repro.tensors import with_plainer_values, with_smaller_tensors
from onnxparity.repro.weights import (
    holders_of_weights,
    shared_weights,
    weights_of,
    with_random_inputs,
    with_random_weights,
)
from onnxparity.tensors.values import holds_floats


class Shrinker:
    """Holds the smallest site so far, and takes any step that keeps its symptom."""

    def __init__(self, site: Site, sighting: Sighting, blamed: Container[str]) -> None:
        self.site = site
        self.sighting = sighting
        self._fewer_nodes = partial(with_fewer_nodes, blamed=blamed)
        self._tries = 0
        self._deadline = time.monotonic() + MAX_SHRINK_SECONDS

    def shrink(self) -> None:
        """Shrink the site's tensors and nodes, and then round its inputs."""
        # A folded shape fixes a size, so sizes get a first turn before the nodes do.
        for steps in (with_smaller_tensors, self._fewer_nodes, with_smaller_tensors):
            self._repeat(steps)
        self._take_first(with_plainer_values(self.site))

    def disguise(self, seed: int) -> list[str]:
        """Put in random numbers wherever the fault survives that, and list what is still the user's own."""
        rng = np.random.default_rng(seed)
        self._repeat(self._fewer_nodes)  # so that no weight is counted which would have gone anyway
        weights = shared_weights(self.site)
        if not self._take_first([with_random_weights(self.site, weights, rng)]):
            weights = [each for each in weights if self._take_first([with_random_weights(self.site, [each], rng)])]
        kept = []
        for index, piece in enumerate(self.site.pieces.values()):
            kept += [f'"{name}"' for name in weights_of(piece.graph) if name not in [each[index] for each in weights]]
            kept += holders_of_weights(piece.graph)
        if not self._take_first(with_random_inputs(self.site, rng)):
            kept += [f'the input "{name}"' for name, value in self.site.inputs.items() if holds_floats(value)]
        kept += [f'the input "{name}"' for name, value in self.site.inputs.items() if not holds_floats(value)]
        return list(dict.fromkeys(kept))

    def _repeat(self, steps: Callable[[Site], Iterable[Site]]) -> None:
        while self._take_first(steps(self.site)):
            pass

    def _take_first(self, sites: Iterable[Site]) -> bool:
        symptom = self.sighting.symptom
        for site in sites:
            self._tries += 1
            if time.monotonic() > self._deadline:
                break
            progress.say(f"shrinking: try {self._tries}")
            sighting = sighting_at(site, checked=symptom.kind == "invalid")
            if sighting and sighting.symptom == symptom:
                self.site, self.sighting = site, sighting
                return True
        return False
