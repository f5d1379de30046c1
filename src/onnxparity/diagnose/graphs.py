"""The comparison of two ONNX graphs region by region, and the test of the fixes that it suggests."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from onnxparity import progress
from onnxparity.diagnose.comparison import Comparison
from onnxparity.diagnose.diagnosis import Diagnose, Diagnosis
from onnxparity.diagnose.doubt import excused_on_made_up_input
from onnxparity.diagnose.inner import first_finding_inside
from onnxparity.diagnose.ruler import Ruler
from onnxparity.errors import RunError
from onnxparity.explain import tie
from onnxparity.explain.causes import explain
from onnxparity.explain.finding import finding_in, picture_of, restore, role_to_repair
from onnxparity.explain.located import Located, Site, located
from onnxparity.findings import Finding, Fix, Role
from onnxparity.graph.edit import Edit, applied
from onnxparity.locate.align import align
from onnxparity.locate.faults import Fault, grouped, last_needed_repair, matters
from onnxparity.locate.flips import first_flip, region_behind
from onnxparity.locate.naming import nodes_to_name
from onnxparity.locate.region import Region
from onnxparity.locate.survey import survey
from onnxparity.noise.allowance import LIMIT
from onnxparity.noise.coarseness import coarseness_rank, quantized_nodes
from onnxparity.repair.settings import retuned
from onnxparity.repair.splice import splice
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.trial.run import GraphRun
from onnxparity.trial.trial import Trial
from onnxparity.wording import count, listing

_MAGNIFIED_BEYOND_DOUBT = 100 * LIMIT
_CURED_BY_SPLICING = ("graph-rewrite", "weights-differ", "training-mode", "precision", "tie")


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
        if not self.trial.given:
            excused, reason = excused_on_made_up_input(faults)
            if excused:
                self.notes.append(f"On a generated input, {_differ(excused)} {reason}.")
                faults = [fault for fault in faults if fault not in excused]
                self.is_explained = not faults

        if not faults:
            return []
        findings = [self._explain(fault) for fault in faults]
        self.is_explained = any(self._agrees(*fixed) for fixed in self._fixed_sides(faults, findings))
        for finding in findings:
            if finding.fix:
                finding.fix.verified = self.is_explained
        return _without_repeats(findings)

    def _explain(self, fault: Fault) -> Located:
        region = fault.region
        progress.say("finding the cause")
        finding = located(explain(region))
        if finding.cause != "tie":
            reference, candidate = ((part, part.engine.as_written()) for part in region.by_role)
            finding = located(first_finding_inside(reference, candidate, self.trial, self._diagnose) or finding)
        readers = {node for other in fault.regions[1:] for node in other.subject.graph.nodes[-1:]}
        if others := readers.difference(region.subject.graph.nodes):
            finding.details.append(f"The same change also reaches {count(len(others), 'other node')}.")
        finding.edits = self._edits(fault, finding, "candidate") if _to_repair(fault, finding) == "candidate" else []
        return finding

    def _edits(self, fault: Fault, finding: Finding, role: Role) -> list[Edit]:
        if finding.cause not in _CURED_BY_SPLICING or not _files_differ(fault.region, finding):
            return []
        edits = [splice(region, self.survey.replayer.links, role) for region in fault.regions]
        if None not in edits:
            return list(filter(None, edits))
        if role == "candidate" and (setting := retuned(fault.region)):
            finding.fix = Fix(setting[0])
            return [setting[1]]
        return []

    def _fixed_sides(self, faults: list[Fault], findings: list[Located]) -> Iterator[tuple[GraphRun, OnnxSide]]:
        """Each run that the findings' fixes apply to, with its side as they would leave it."""
        advice = {finding.fix and finding.fix.summary for finding in findings}
        for run in self.trial.graph_runs:
            for remedy in run.engine.runtime.remedies(run.engine.options):
                if advice == {remedy.advice}:
                    yield run, run.side.with_engine(run.engine.with_options(**remedy.options))
        pairs = list(zip(faults, findings, strict=True))
        for run in self.trial.graph_runs:
            if all(_to_repair(fault, finding) == run.role and finding.cause != "tie" for fault, finding in pairs):
                edits = [finding.edits or self._edits(fault, finding, run.role) for fault, finding in pairs]
                if all(edits) and (graph := applied(run.side.graph, chain(*edits))):
                    yield run, run.side.with_graph(graph)

    def _agrees(self, run: GraphRun, fixed: OnnxSide) -> bool:
        try:
            outputs = run.compared(fixed.run(run.feeds))
            if run is self._subject:
                return self.ruler.admits(outputs)
            return self.ruler.wide.centred_on(outputs).admits(self._subject.outputs)
        except RunError:
            return False

    def flip(self) -> Finding | None:
        replayer = self.survey.replayer
        if not (flip := first_flip(replayer, self.ruler.widest)):
            return None
        finding = tie.of_flip(flip, replayer)
        if region := region_behind(flip, replayer):
            finding.site, finding.picture = Site.in_region(region), picture_of(region, finding)
            candidate = self.trial.graph_runs[1]
            edit = splice(region, replayer.links, "candidate") if region.changes else None
            graph = edit and edit(candidate.side.graph)
            if edit and graph and self._agrees(candidate, candidate.side.with_graph(graph)):
                finding.fix, finding.edits = Fix(f"{restore(region)}, which rounds the same way", verified=True), [edit]
        return finding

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


def _files_differ(region: Region, finding: Finding) -> bool:
    """Otherwise the cure is a runtime's setting, or there is none."""
    ours, theirs = region.by_role
    is_retyped = coarseness_rank(ours.graph) != coarseness_rank(theirs.graph)
    return bool(region.changes) or is_retyped or finding.cause == "graph-rewrite"


def _to_repair(fault: Fault, finding: Finding) -> Role:
    is_too_narrow = finding.cause == "precision" and finding.at_fault == "reference"
    return "reference" if is_too_narrow else role_to_repair(fault.region)


def _without_repeats(findings: list[Located]) -> list[Finding]:
    """A runtime's setting is one fault, however many nodes it spoils. Its findings say the same, with no node in it."""
    repeats = Counter(finding.summary for finding in findings if finding.cause in ("precision", "training-mode"))
    kept: dict[object, Located] = {}
    for index, finding in enumerate(findings):
        key = finding.summary if finding.summary in repeats else index
        if kept.setdefault(key, finding) is not finding:
            kept[key].edits += finding.edits
        elif repeats[finding.summary] > 1:
            finding.details.append(f"The same holds for {count(repeats[finding.summary] - 1, 'later region')}.")
    return list(kept.values())


def _differ(faults: list[Fault]) -> str:
    regions = [fault.region for fault in faults]
    nodes = [node for each in regions for node in (nodes_to_name(each, each.subject) or each.base.graph.nodes)[:1]]
    return f"{listing(nodes, 3)} {'differs' if len(nodes) == 1 else 'differ'}"
