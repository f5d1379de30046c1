"""The comparison of two ONNX graphs region by region, and the test of the fixes that it suggests."""

from collections import Counter
from collections.abc import Iterator

from onnxparity.diagnose.comparison import Comparison
from onnxparity.diagnose.diagnosis import Diagnose, Diagnosis
from onnxparity.diagnose.inner import first_finding_inside
from onnxparity.diagnose.ruler import Ruler
from onnxparity.errors import RunError
from onnxparity.explain import tie
from onnxparity.explain.causes import explain
from onnxparity.explain.finding import finding_in
from onnxparity.explain.precision import is_clamped_mask, is_clipped
from onnxparity.findings import Finding
from onnxparity.locate.align import align
from onnxparity.locate.faults import Fault, grouped, last_needed_repair, matters, repaired
from onnxparity.locate.flips import first_flip
from onnxparity.locate.naming import nodes_to_name
from onnxparity.locate.survey import survey
from onnxparity.noise.allowance import LIMIT
from onnxparity.noise.coarseness import quantized_nodes
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.trial.run import GraphRun
from onnxparity.trial.trial import Trial
from onnxparity.wording import count, listing

_MAGNIFIED_BEYOND_DOUBT = 100 * LIMIT
_CURED_BY_SPLICING = ("graph-rewrite", "weights-differ", "training-mode", "precision")


class GraphComparison(Comparison):
    def __init__(self, trial: Trial, ruler: Ruler, diagnosis: Diagnosis, diagnose: Diagnose) -> None:
        base, subject = ruler.base, ruler.subject
        assert isinstance(base, GraphRun) and isinstance(subject, GraphRun)
        surveyed = survey(base, subject, align(base, subject), trust_twins=base.engine.computes_like(subject.engine))
        super().__init__(trial, ruler, surveyed, diagnosis)
        self._subject = subject
        self._diagnose = diagnose

    def findings(self) -> list[Finding]:
        observed = None if self._subject.failure else self._subject.outputs
        suspects = grouped(self.survey.suspects)
        harmless = [fault for fault in suspects if not matters(fault, self.ruler.wide, observed)]
        if harmless:
            self.notes.append(f"{_differ(harmless)} beyond rounding, but on this input that reaches no output.")
        faults = [fault for fault in suspects if fault not in harmless]
        # A range that was calibrated on real inputs is bound to clip made-up ones, and what follows is then moot.
        if clipped := [fault for fault in faults if not self.trial.given and is_clipped(fault.region)]:
            self.notes.append(f"On a generated input, {_differ(clipped)} by clipping to a calibrated range.")
            self.is_explained = True
            return []

        if masks := [fault for fault in faults if not self.trial.given and is_clamped_mask(fault.region)]:
            self.notes.append(f"On a generated input, {_differ(masks)} in wholly masked rows: the mask is clamped.")
            faults = [fault for fault in faults if fault not in masks]
            if not faults:
                self.is_explained = True
                return []

        findings = [self._explain(fault) for fault in faults]
        is_cured = bool(faults) and any(self._agrees(*fixed) for fixed in self._fixed_sides(faults, findings))
        for finding in findings:
            if finding.fix:
                finding.fix.verified = is_cured
        self.is_explained = is_cured
        return _without_repeats(findings)

    def _explain(self, fault: Fault) -> Finding:
        region = fault.region
        finding = explain(region)
        if finding.cause != "tie":
            reference, candidate = ((part, part.engine.as_written()) for part in region.by_role)
            finding = first_finding_inside(reference, candidate, self.trial, self._diagnose) or finding
        readers = {node for other in fault.regions[1:] for node in other.subject.graph.nodes[-1:]}
        if others := readers.difference(region.subject.graph.nodes):
            finding.details.append(f"The same change also reaches {count(len(others), 'other node')}.")
        return finding

    def _fixed_sides(self, faults: list[Fault], findings: list[Finding]) -> Iterator[tuple[GraphRun, OnnxSide]]:
        """Each run that the findings' fixes apply to, with its side as they would leave it."""
        advice = {finding.fix and finding.fix.summary for finding in findings}
        for run in self.trial.graph_runs:
            for remedy in run.engine.runtime.remedies(run.engine.options):
                if advice == {remedy.advice}:
                    yield run, run.side.with_engine(run.engine.with_options(**remedy.options))
        side = self._subject.side
        can_splice = all(finding.cause in _CURED_BY_SPLICING for finding in findings)
        if can_splice and (graph := repaired(side.graph, faults, self.survey.replayer.links)):
            yield self._subject, side.with_graph(graph)

    def _agrees(self, run: GraphRun, fixed: OnnxSide) -> bool:
        try:
            outputs = run.compared(fixed.run(run.feeds))
            if run is self._subject:
                return self.ruler.admits(outputs)
            return self.ruler.wide.centred_on(outputs).admits(self._subject.outputs)
        except RunError:
            return False

    def flip(self) -> Finding | None:
        flip = first_flip(self.survey.replayer, self.ruler.widest)
        return tie.of_flip(flip, self.survey.replayer) if flip else None

    def last_resort(self) -> list[Finding]:
        region = last_needed_repair(self.survey.replayer, self.ruler.widest)
        if not region.admits(region.actual):
            return [explain(region)]
        nodes = listing(nodes_to_name(region, region.subject))
        if quantized_nodes(self._subject.graph):
            self.notes.append("Every region agrees, but for a few values that are quantized one step apart.")
        elif self.trial.given and self.ruler.widest.score(self._subject.outputs) > _MAGNIFIED_BEYOND_DOUBT:
            summary = f"Every region agrees within rounding, but something after {nodes} magnifies its rounding error."
            return [finding_in(region, "unexplained", summary)]
        else:
            self.notes.append(f"Every region agrees, though the nodes after {nodes} magnify rounding unusually.")
        return []


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """A runtime's setting is one fault, however many nodes it spoils. Its findings say the same, with no node in it."""
    repeats = Counter(finding.summary for finding in findings if finding.cause in ("precision", "training-mode"))
    kept: dict[object, Finding] = {}
    for index, finding in enumerate(findings):
        key = finding.summary if finding.summary in repeats else index
        if kept.setdefault(key, finding) is finding and repeats[finding.summary] > 1:
            finding.details.append(f"The same holds for {count(repeats[finding.summary] - 1, 'later region')}.")
    return list(kept.values())


def _differ(faults: list[Fault]) -> str:
    regions = [fault.region for fault in faults]
    nodes = [node for each in regions for node in (nodes_to_name(each, each.subject) or each.base.graph.nodes)[:1]]
    return f"{listing(nodes, 3)} {'differs' if len(nodes) == 1 else 'differ'}"
