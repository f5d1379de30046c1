"""The comparison of a PyTorch module with an ONNX graph."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice

from onnxparity.diagnose.comparison import Comparison
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.ruler import Ruler
from onnxparity.explain import tie
from onnxparity.explain.export import Export, placed
from onnxparity.explain.finding import finding_in
from onnxparity.findings import Finding
from onnxparity.inputs.axes import dynamic_axes, resized
from onnxparity.inputs.generate import Hints
from onnxparity.inputs.roles import Roles
from onnxparity.inputs.vary import Variations
from onnxparity.locate.align import align
from onnxparity.locate.faults import grouped, last_needed_repair, with_values_spliced
from onnxparity.locate.flips import Flip
from onnxparity.locate.modules import blame, reaches_an_output
from onnxparity.locate.region import Region
from onnxparity.locate.survey import survey
from onnxparity.noise.allowance import Allowance
from onnxparity.noise.shake import choices_of
from onnxparity.tensors.values import Values, cast, same_bits
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.run import GraphRun
from onnxparity.trial.trial import Trial

_MOST_TRIES = 16


class ModuleComparison(Comparison):
    def __init__(self, trial: Trial, ruler: Ruler, module: ModuleRun, graph: GraphRun, diagnosis: Diagnosis) -> None:
        super().__init__(trial, ruler, survey(module, graph, align(module, graph), trust_twins=False), diagnosis)
        self._module = module
        self._graph = graph
        self._export = Export(trial, module, self._agreeing)
        self._found_agreeing: list[ModuleRun | None] = []

    @cached_property
    def _around_module(self) -> Allowance:
        return self.ruler.wide.centred_on(self._module.outputs)

    def findings(self) -> list[Finding]:
        replayer = self.survey.replayer
        observed = None if self._graph.failure else self._module.outputs
        suspects = [fault.region for fault in grouped(self.survey.suspects)]
        regions = [region for region in suspects if reaches_an_output(region, replayer, self.ruler.wide, observed)]
        findings: dict[object, Finding] = {}
        for finding in map(self._export.explain, regions):
            # A module that is called twice, or a loop that was unrolled, is still one fault.
            findings.setdefault((finding.cause, finding.module, finding.source), finding)
        self.is_explained = bool(findings)
        return list(findings.values())

    def _agreeing(self, region: Region) -> ModuleRun | None:
        if not self._found_agreeing:
            trials = (
                Trial(self.trial.pair, sample, given=False)
                for sample in islice(self._other_samples(region), _MOST_TRIES)
            )
            found = self.trial.origin or next(filter(_agrees, trials), None)
            self._found_agreeing.append(
                next(run for run in found.runs if isinstance(run, ModuleRun)) if found else None
            )
        return self._found_agreeing[0]

    def _other_samples(self, region: Region) -> Iterator[Values]:
        """Guesses at the example that the model was exported with: first the sizes that the graph holds."""
        sample, wanted = self.trial.sample, self.trial.pair.wanted
        constants = [
            each for each in region.subject.graph.used_constants.values() if each.dtype.kind == "i" and each.size <= 8
        ]
        sizes = {int(size) for constant in constants for size in constant.array().flat if 1 < size <= 4096}
        for axis in dynamic_axes(wanted, sample):
            yield from (resized(sample, axis, size) for size in sorted(sizes - {axis.size})[:4])
        yield from (variation.sample for variation in Variations(sample, wanted, Roles(), Hints(), 0).gentler())

    def flip(self) -> Finding | None:
        """Every region agrees, so a choice that differs in a free run was flipped by rounding."""
        replayer, graph, values = self.survey.replayer, self._graph.graph, self._graph.glance.values
        choices = [name for node in graph.nodes for name in choices_of(graph, node, values) if name in replayer.links]
        targets = [(name, replayer.links[name].base) for name in choices]
        for own, theirs in targets:
            ours, other = values[own], cast(replayer.values[theirs], values[own].dtype)
            if not same_bits(ours, other) and self._around_module.admits(with_values_spliced(replayer, targets)):
                region = replayer.region((own, theirs), ours)
                flipped = int((ours != other).sum()) if ours.shape == other.shape else other.size
                finding = tie.of_flip(Flip(None, graph.producer[own], flipped, other.size, (own, theirs)), replayer)
                return placed(finding, blame(region, self._module), self._module)
        return None

    def last_resort(self) -> list[Finding]:
        region = last_needed_repair(self.survey.replayer, self._around_module)
        if not region.admits(region.actual):
            return [self._export.explain(region)]
        if not self.trial.given or Allowance.assumed(self._module.outputs).admits(self._graph.outputs):
            self.notes.append("Every region agrees, though the model magnifies rounding more than was measured.")
            return []
        finding = finding_in(
            region, "unexplained", "Every region agrees within rounding, but from here on the sides drift apart."
        )
        return [placed(finding, blame(region, self._module), self._module)]


def _agrees(trial: Trial) -> bool:
    return not any(run.failure for run in trial.runs) and Allowance.assumed(trial.reference.outputs).admits(
        trial.candidate.outputs
    )
