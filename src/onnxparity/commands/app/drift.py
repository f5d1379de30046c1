"""The program fails in its own loop, though each single call agrees: which file is to blame, and what mends it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxparity import progress
from onnxparity.causes.explanation import Explanation, record_verification
from onnxparity.commands.app.files import File
from onnxparity.commands.app.loop import Loop, Outcome
from onnxparity.evidence.experiments import Experiments
from onnxparity.evidence.ranking import can_rank
from onnxparity.findings import PASSING
from onnxparity.graph import Graph, Node
from onnxparity.graph.draws import has_fixed_draws
from onnxparity.graph.edit import fits_opsets, spliced
from onnxparity.repair.rescue import Met, fewest_wide
from onnxparity.report.sentences import keep_wide
from onnxparity.report.statement import statement
from onnxparity.wording import listing, percent


@dataclass
class Drift:
    """One finding."""

    files: Sequence[File]
    """One, or several that fail only together."""
    outcome: Outcome
    """Of the run with only those swapped in."""
    explanation: Explanation
    graph: Graph | None = None
    """The repaired candidate. Without one, the reference's file takes its place."""


def explain_drift(loop: Loop, files: Sequence[File], outcome: Outcome, drifts: list[Drift]) -> None:
    """Swap one file at a time, and add a finding to `drifts` for each that fails alone, as soon as it is known."""
    for file in files:
        progress.say(f"running the program with only {file.name} swapped in")
        if (alone := loop.judged({file.name: file.as_candidate()}) if files[1:] else outcome).fails:
            drifts.append(Drift([file], alone, _explained([file], alone)))
    if not drifts:
        drifts.append(Drift(files, outcome, _explained(files, outcome)))
        return
    stand_ins = {file.name: file.as_candidate() for file in files}
    for drift in drifts:
        del stand_ins[drift.files[0].name]
    if stand_ins and not _is_sound(loop.judged(stand_ins)):
        return
    record_verification([drift.explanation for drift in drifts], passed=True)
    for drift in (drift for drift in drifts if drift.explanation.cause == "precision"):
        file = drift.files[0]
        if met := _widened(file, loop, stand_ins):
            stand_ins[file.name], drift.graph = file.with_candidate(met.graph), met.graph
            drift.explanation.advice, drift.explanation.nodes = met.advice, {"reference": met.kept_wide}


def _is_sound(outcome: Outcome) -> bool:
    return outcome.verdict in PASSING and not outcome.parting


def _explained(files: Sequence[File], outcome: Outcome) -> Explanation:
    names = [file.name for file in files]
    advice = None if files[1:] else f"keep the reference's {names[0]}"
    if run := outcome.crash:
        return Explanation("unexplained", program_fails(names, str(run.failure), run.last_words), advice)
    errors = [gap.error_to_spread for _, gap in outcome.failing]
    details = [errors_add_up(names, max(filter(None, errors), default=None))]
    # A constant that is slightly wrong drifts too, and widening would mend that as well.
    proofs = (pair.proof for file in files if (pair := file.comparison.hearing.reduced))
    if all(file.kind for file in files) and not any(proof.edits for proof in proofs):
        kinds = list(dict.fromkeys(str(file.kind) for file in files))
        return Explanation("precision", rounding_adds_up(kinds), advice, at_fault="candidate", details=[*details])
    return Explanation("unexplained", details[0], advice)


def _widened(file: File, loop: Loop, others: Mapping[str, Path]) -> Met | None:
    """Find a few regions that keep the program right when they compute in float32."""

    def keeps_it_right(graph: Graph) -> bool:
        return _is_sound(loop.judged({**others, file.name: file.with_candidate(graph)}))

    if has_fixed_draws(file.graph("candidate")):
        return None
    if (met := _with_wide_states(file)) and keeps_it_right(met.graph):
        return met
    replay = Experiments(file.comparison.latest.trial).replay()
    if not (replay and can_rank(replay.replayer)):
        return None
    return fewest_wide(replay.replayer, keeps_it_right, "the program's outputs")


def _with_wide_states(file: File) -> Met | None:
    """Compute the states as the reference does. An error too small to rank in one call may be the one that adds up."""
    pair, reference = file.comparison.samples.pair, file.graph("reference")
    graph: Graph | None = file.graph("candidate")
    nodes: list[Node] = []
    for state in sorted(file.comparison.plan.states & pair.outputs.keys()):
        graft, own = reference.cut([state]), pair.outputs[state]
        if not (graph and fits_opsets(graft, graph.opsets) and pair.inputs.keys() >= set(graft.inputs)):
            return None
        if any(
            graph.spec(pair.inputs.get(name, own)).dtype != reference.spec(name).dtype
            for name in (*graft.inputs, state)
        ):
            return None  # the state would still be rounded between the calls
        graph = spliced(graph, graft, {name: (pair.inputs[name], None) for name in graft.inputs}, (own, None))
        nodes += [node for node in graft.nodes if node.op != "Identity" and node not in nodes]
    return Met(graph, f"{keep_wide(nodes)}, with the state that they compute", "", nodes) if graph and nodes else None


# What the report says


@statement
def program_fails(files: Sequence[str], how: str, last_words: str) -> str:
    told = f"Each single call agrees, but with the candidate's {listing(files)} the program {how}"
    return f"{told}: {last_words}." if last_words else f"{told}."


@statement
def errors_add_up(files: Sequence[str], share: float | None) -> str:
    swapped = f"{listing(files)} together, and no one of them alone," if files[1:] else f"only {files[0]}"
    outcome = (
        "the outputs are no longer usable" if share is None else f"the error grows to {percent(share)} of the spread"
    )
    return f"Each single call agrees. With {swapped} swapped in, {outcome}."


@statement
def rounding_adds_up(kinds: Sequence[str]) -> str:
    return f"The candidate is {listing(kinds)}, and its rounding builds up in the program's loop."
