"""From a trial to the regions at fault: those beyond their own rounding whose error reaches an output."""

from dataclasses import dataclass

from onnxparity.locate.align import align
from onnxparity.locate.faults import Fault, grouped, matters
from onnxparity.locate.links import Basis, Link, Links, can_feed
from onnxparity.locate.modules import reaches_an_output
from onnxparity.locate.replay import Replayer
from onnxparity.locate.survey import Survey, survey
from onnxparity.noise.model import NoiseModel
from onnxparity.sides.recording import Recording
from onnxparity.tensors.values import Values
from onnxparity.trial.module_run import ModuleRun
from onnxparity.trial.run import GraphRun, Run
from onnxparity.trial.trace import Trace
from onnxparity.trial.trial import Trial


@dataclass
class Localization:
    survey: Survey
    faults: list[Fault]
    """Earliest first."""
    harmless: list[Fault]
    """Those that differ, but reach no output on this input."""

    @property
    def replayer(self) -> Replayer:
        return self.survey.replayer


def localize(trial: Trial, noise: NoiseModel) -> Localization | None:
    """None unless both sides show inner values. Raises `RunError` if a module's cannot be recorded."""
    if not trial.graph_runs:
        return None
    graph = trial.graph_runs[0]
    other = trial.other(graph)
    if isinstance(noise.base, GraphRun) and isinstance(noise.subject, GraphRun):
        base, subject = noise.base, noise.subject
        found = survey(base, subject, align(base, subject), trust_twins=base.engine.computes_like(subject.engine))
    elif isinstance(other, ModuleRun) and not other.failure:
        found = survey(other, graph, align(other, graph), trust_twins=False)
    elif isinstance(other.side, Recording) and not graph.failure and other.side.inner.keys() & graph.graph.producer:
        found = _against_dump(trial, graph, other, other.side.inner)
    else:
        return None

    def reaches(fault: Fault) -> bool:
        base, subject = found.replayer.base, found.replayer.subject
        if isinstance(base, ModuleRun):
            observed = None if subject.failure else base.outputs
            return reaches_an_output(fault.region, found.replayer, noise.declared(), observed)
        allowance = noise.declared().centred_on(trial.other(subject).outputs)
        return matters(fault, allowance, None if subject.failure else subject.outputs)

    suspects = grouped(found.suspects)
    faults = list(filter(reaches, suspects))
    return Localization(found, faults, [fault for fault in suspects if fault not in faults])


def _against_dump(trial: Trial, live: GraphRun, recorded: Run, inner: Values) -> Survey:
    """A dump shares the model's names, so it stands in as the trace of a second copy, with no need to align."""
    values = {name: value for name, value in inner.items() if name in live.graph.producer}
    values |= {own: recorded.outputs[name] for name, own in live.names.items()}
    copy = GraphRun(recorded.role, live.side, trial.sample, live.inputs, live.names)
    copy.trace = Trace(live.glance.values | values)
    links = Links()
    for name, value in (live.feeds | values).items():
        dtype = getattr(live.glance.values.get(name), "dtype", None)
        links[name] = Link(name, dtype, Basis.ALIKE, can_feed(value, dtype))
    return survey(copy, live, links, trust_twins=False)
