"""The comparison of two graphs region by region, and the test of the fixes that it suggests."""

from dataclasses import replace

from onnxparity.diagnose.diagnosis import Diagnose, Diagnosis
from onnxparity.diagnose.inner import first_finding_inside
from onnxparity.diagnose.ruler import Ruler
from onnxparity.errors import RunError
from onnxparity.explain import tie
from onnxparity.explain.causes import explain
from onnxparity.explain.finding import finding_in
from onnxparity.explain.precision import is_clipped
from onnxparity.findings import Finding
from onnxparity.graph.node import Node
from onnxparity.locate.align import align
from onnxparity.locate.faults import Fault, grouped, last_needed_repair, matters, repaired, with_values_spliced
from onnxparity.locate.flips import first_flip
from onnxparity.locate.links import Basis, Link, Links, can_feed
from onnxparity.locate.optimizer import optimizes
from onnxparity.locate.region import Region
from onnxparity.locate.replay import MOST_SUSPECTS, Survey, survey
from onnxparity.noise.allowance import LIMIT
from onnxparity.noise.coarseness import quantized_nodes
from onnxparity.sides.onnx_side import OnnxSide
from onnxparity.sides.recording import Recording
from onnxparity.trial.run import GraphRun, Run
from onnxparity.trial.trace import Trace
from onnxparity.trial.trial import Trial
from onnxparity.wording import count, listing

_AMPLIFIED_BEYOND_DOUBT = 100 * LIMIT
_CURED_BY_SPLICING = ("graph-rewrite", "weights-differ", "training-mode", "precision")


class GraphComparison:
    def __init__(self, trial: Trial, ruler: Ruler, surveyed: Survey, diagnose: Diagnose) -> None:
        self._trial = trial
        self._ruler = ruler
        self._survey = surveyed
        self._diagnose = diagnose
        self._is_recorded = not isinstance(ruler.subject, GraphRun)
        self.is_explained = False
        """Whether the faults found account for the whole difference."""

    @classmethod
    def of(cls, trial: Trial, ruler: Ruler, diagnose: Diagnose) -> "GraphComparison | None":
        """None unless both sides show inner values."""
        base, subject = ruler.base, ruler.subject
        if not isinstance(base, GraphRun):
            return None
        if isinstance(subject, GraphRun):
            surveyed = survey(
                base, subject, align(base, subject), trust_twins=base.engine.computes_like(subject.engine)
            )
        elif isinstance(subject.side, Recording) and not subject.side.inner.keys().isdisjoint(base.graph.producer):
            surveyed = _survey_of_recording(trial, base, subject, subject.side)
        else:
            return None
        return cls(trial, ruler, surveyed, diagnose)

    def findings(self, diagnosis: Diagnosis) -> list[Finding]:
        subject = self._ruler.subject
        observed = None if subject.failure else self._ruler.base.outputs if self._is_recorded else subject.outputs
        allowance = self._ruler.wide.centred_on(subject.outputs) if self._is_recorded else self._ruler.wide
        faults: list[Fault] = []
        harmless: list[Fault] = []
        for fault in grouped(self._survey.suspects):
            (faults if matters(fault, allowance, observed) else harmless).append(fault)
        # A range that was calibrated on real inputs is bound to clip made-up ones.
        clipped = [fault for fault in faults if not self._trial.given and is_clipped(fault.region)]
        faults = [fault for fault in faults if fault not in clipped]

        diagnosis.regions_agreeing = self._survey.agreeing
        if harmless:
            diagnosis.notes.append(f"{_places(harmless)} beyond rounding, but on this input that reaches no output.")
        if clipped:
            diagnosis.notes.append(f"On a generated input, {_places(clipped)} by clipping to a calibrated range.")
        if not self._survey.complete:
            diagnosis.notes.append(
                f"The comparison stopped after {MOST_SUSPECTS} regions that differ; there may be more."
            )
        findings = [self._explain(fault) for fault in faults]
        if faults:
            self._test_fixes(faults, findings)
        self.is_explained |= bool(clipped)
        return findings

    def _explain(self, fault: Fault) -> Finding:
        region = fault.region
        if self._is_recorded:
            return finding_in(
                region,
                "unexplained",
                "Given the recorded inputs of these nodes, the model does not give the recorded result.",
            )
        finding = explain(region)
        reference, candidate = ((part, part.engine.as_written()) for part in region.by_role)
        if finding.cause != "tie" and (
            inner := first_finding_inside(reference, candidate, self._trial, self._diagnose)
        ):
            finding = replace(inner, fix=inner.fix and replace(inner.fix, verified=False))
        if others := {node for other in fault.regions[1:] for node in other.subject.graph.nodes[-1:]} - set(
            region.subject.graph.nodes
        ):
            finding.details.append(f"The same change also reaches {count(len(others), 'other node')}.")
        return finding

    def _test_fixes(self, faults: list[Fault], findings: list[Finding]) -> None:
        replayer = self._survey.replayer
        if self._is_recorded or not self._survey.complete:
            self.is_explained = True
            return
        subject = replayer.subject
        if all(finding.cause in _CURED_BY_SPLICING for finding in findings) and (
            graph := repaired(subject.side.graph, faults, replayer.links)
        ):
            self.is_explained = self._agrees(subject, subject.side.with_graph(graph))
        for run in self._trial.graph_runs:
            for remedy in run.engine.runtime.remedies(run.engine.options):
                if not self.is_explained and all(
                    finding.fix and finding.fix.summary == remedy.advice for finding in findings
                ):
                    self.is_explained = self._agrees(
                        run, run.side.with_engine(run.engine.with_options(**remedy.options))
                    )
        for finding in findings:
            if finding.fix:
                finding.fix.verified = self.is_explained
        if not self.is_explained:
            targets = [(region.subject.output, region.base.output) for fault in faults for region in fault.regions]
            try:
                spliced = with_values_spliced(replayer, targets)
            except RunError:
                return
            # That ran without the optimizer, so it only settles the matter where the optimizer is not in play.
            self.is_explained = self._ruler.admits(spliced) and not any(
                optimizes(run.engine) for run in self._trial.graph_runs
            )

    def _agrees(self, run: GraphRun, changed: OnnxSide) -> bool:
        try:
            outputs = run.compared(changed.run(run.feeds))
            if run is self._ruler.base:
                return self._ruler.wide.centred_on(outputs).admits(self._ruler.subject.outputs)
        except RunError:
            return False
        return self._ruler.admits(outputs)

    def flip(self) -> Finding | None:
        flip = None if self._is_recorded else first_flip(self._survey.replayer, self._ruler.widest)
        return tie.of_flip(flip, self._survey.replayer) if flip else None

    def last_resort(self, diagnosis: Diagnosis) -> list[Finding]:
        """Every region seemed to agree, and yet the outputs do not."""
        replayer = self._survey.replayer
        if self._is_recorded:
            return [
                Finding(
                    "unexplained", "Each recorded inner value follows from the ones before it, but the outputs differ."
                )
            ]
        region = last_needed_repair(replayer, self._ruler.widest)
        if not region.admits(region.actual):
            return [explain(region)]
        nodes = listing(region.nodes_to_name(region.subject))
        if quantized_nodes(replayer.subject.graph):
            diagnosis.notes.append(
                "Every region agrees, but for a few values on a rounding boundary that are quantized one step apart."
            )
        elif self._trial.given and self._ruler.widest.score(self._ruler.subject.outputs) > _AMPLIFIED_BEYOND_DOUBT:
            summary = f"Every region agrees within rounding, but something after {nodes} magnifies its rounding error."
            return [finding_in(region, "unexplained", summary)]
        else:
            diagnosis.notes.append(
                f"Every region agrees, though the nodes after {nodes} magnify rounding more than was measured."
            )
        return []


def _places(faults: list[Fault]) -> str:
    nodes = [node for fault in faults for node in _named(fault.region)[:1]]
    return f"{listing(nodes, 3)} {'differs' if len(nodes) == 1 else 'differ'}"


def _named(region: Region) -> list[Node]:
    return region.nodes_to_name(region.subject) or region.nodes_to_name(region.base)


def _survey_of_recording(trial: Trial, live: GraphRun, run: Run, recording: Recording) -> Survey:
    """A dump shares the model's names, so it stands in as the trace of a second copy, with no need to align."""
    recorded = {name: value for name, value in recording.inner.items() if name in live.graph.producer}
    recorded |= {own: run.outputs[name] for name, own in live.names.items()}
    copy = GraphRun(run.role, live.side, trial.sample, live.inputs, live.names)
    copy.trace = Trace(live.glance.values | recorded)
    known = live.feeds | recorded
    links = Links(
        {
            name: Link(name, getattr(live.glance.values.get(name), "dtype", None), Basis.ALIKE, can_feed(value, None))
            for name, value in known.items()
        }
    )
    return survey(copy, live, links, trust_twins=False)
