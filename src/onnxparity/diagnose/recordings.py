"""The comparison of a graph with a dump of inner values."""

from onnxparity.diagnose.comparison import Comparison
from onnxparity.diagnose.diagnosis import Diagnosis
from onnxparity.diagnose.ruler import Ruler
from onnxparity.explain.finding import finding_in
from onnxparity.findings import Finding
from onnxparity.locate.faults import grouped, matters
from onnxparity.locate.links import Basis, Link, Links, can_feed
from onnxparity.locate.survey import survey
from onnxparity.tensors.values import Values
from onnxparity.trial.run import GraphRun
from onnxparity.trial.trace import Trace
from onnxparity.trial.trial import Trial


class RecordingComparison(Comparison):
    """A dump shares the model's names, so it stands in as the trace of a second copy, with no need to align."""

    def __init__(self, trial: Trial, ruler: Ruler, live: GraphRun, inner: Values, diagnosis: Diagnosis) -> None:
        self._live, self._recorded = live, trial.other(live)
        values = {name: value for name, value in inner.items() if name in live.graph.producer}
        values |= {own: self._recorded.outputs[name] for name, own in live.names.items()}
        copy = GraphRun(self._recorded.role, live.side, trial.sample, live.inputs, live.names)
        copy.trace = Trace(live.glance.values | values)
        links = Links()
        for name, value in (live.feeds | values).items():
            dtype = getattr(live.glance.values.get(name), "dtype", None)
            links[name] = Link(name, dtype, Basis.ALIKE, can_feed(value, dtype))
        super().__init__(trial, ruler, survey(copy, live, links, trust_twins=False), diagnosis)

    def findings(self) -> list[Finding]:
        allowance = self.ruler.wide.centred_on(self._recorded.outputs)
        faults = [fault for fault in grouped(self.survey.suspects) if matters(fault, allowance, self._live.outputs)]
        self.is_explained = bool(faults)
        summary = "Given the recorded inputs of these nodes, the model does not give the recorded result."
        return [finding_in(fault.region, "unexplained", summary) for fault in faults]

    def last_resort(self) -> list[Finding]:
        return [Finding("unexplained", "Each recorded value follows from the ones before it, yet the outputs differ.")]
