"""A permutation of inputs or outputs removes the difference."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from onnxparity.causes.explanation import Explanation
from onnxparity.causes.problem import Problem, has_several_names, hypothesis, is_beyond_rounding
from onnxparity.errors import RunError
from onnxparity.evidence.rounding.allowance import Allowance
from onnxparity.graph.edit import renamed
from onnxparity.policy import MOST
from onnxparity.repair.fixes import GraphFix
from onnxparity.report.statement import statement
from onnxparity.sides.side import Run
from onnxparity.sides.trial import Pair, Trial
from onnxparity.tensors.distance import identical, norm_of_difference
from onnxparity.tensors.values import Spec, Values
from onnxparity.wording import listing

_MOST_ORDERS = 24


@hypothesis("names-swapped", has_several_names, is_beyond_rounding)
def in_trial(problem: Problem) -> list[Explanation]:
    return list(filter(None, [outputs(problem.trial, _allowance(problem))]))


@hypothesis("names-swapped", has_several_names, is_beyond_rounding)
def in_the_end(problem: Problem, found: list[Explanation]) -> list[Explanation]:
    """Try the inputs last: between two graphs, one node with its operands swapped is better told as that."""
    named = [len(each.nodes.get("candidate", ())) for each in found]
    if len(problem.trial.graph_runs) == 2 and named == [1]:
        return found
    return list(filter(None, [inputs(problem.trial, _allowance(problem))])) or found


def _allowance(problem: Problem) -> Allowance:
    return problem.experiments.noise().declared().centred_on(problem.trial.reference.outputs)


def outputs(trial: Trial, allowance: Allowance) -> Explanation | None:
    """Try the candidate's outputs in another order. `allowance` is around the reference's."""
    given = trial.candidate.outputs
    wrong = [name for name in given if name in allowance.expected and not allowance.only([name]).admits(given)]
    found = {
        name: next((other for other in wrong if allowance.only([name]).admits({name: given[other]})), None)
        for name in wrong
    }
    if not wrong or set(found.values()) != set(wrong):
        return None
    moves = {name: other for name, other in found.items() if other}
    if not _is_fixed_by(trial, allowance, given | {name: given[other] for name, other in moves.items()}):
        return None
    return _explanation(trial, "output", {name: trial.candidate.names[other] for name, other in moves.items()})


def inputs(trial: Trial, allowance: Allowance) -> Explanation | None:
    """Try the candidate's inputs in other orders. `allowance` is around the reference's outputs."""
    run = trial.candidate
    for moves in itertools.islice(_reorderings(run), _MOST_ORDERS):
        feeds = run.feeds | {run.inputs[target]: run.feeds[run.inputs[name]] for name, target in moves.items()}
        try:
            if not identical(feeds, run.feeds) and _is_fixed_by(trial, allowance, run.compared(run.side.run(feeds))):
                return _explanation(trial, "input", {name: run.inputs[target] for name, target in moves.items()})
        except RunError:
            continue
    return None


def _is_fixed_by(trial: Trial, allowance: Allowance, outputs: Values) -> bool:
    """Traded names spoil a whole output, so most of its whole error must go, and not only a few elements'."""
    before, after = (norm_of_difference(trial.reference.outputs, each) for each in (trial.candidate.outputs, outputs))
    is_most = any(after[name] < MOST * before[name] for name in before)
    return is_most and allowance.confirms_fix(trial.candidate.outputs, outputs)


def _reorderings(run: Run) -> Iterator[dict[str, str]]:
    """Give the permutations among inputs of one shape and type, swaps first."""
    feeds: Values = {name: run.feeds[own] for name, own in run.inputs.items()}
    for size in (2, 3, 4):
        for names in itertools.combinations(feeds, size):
            if len({Spec.of(feeds[name]) for name in names}) == 1:
                orders = (dict(zip(names, order, strict=True)) for order in itertools.permutations(names))
                yield from (moves for moves in orders if all(name != target for name, target in moves.items()))


def _explanation(trial: Trial, kind: str, moves: dict[str, str]) -> Explanation:
    """`moves` gives the candidate's name for the reference's, as it should be."""
    paired = getattr(trial.pair, f"{kind}s")

    def paired_anew(pair: Pair) -> Pair:
        return replace(pair, **{f"{kind}s": paired | moves})

    renaming = GraphFix("candidate", partial(renamed, names={own: paired[name] for name, own in moves.items()}))
    shown, fix = names_traded(kind, moves), renaming if trial.candidate.onnx else paired_anew
    return Explanation("names-swapped", shown, pair_names(kind, moves), fixes=[fix])


# What the report says


@statement
def names_traded(kind: str, pairs: Mapping[str, str]) -> str:
    places = listing(f'the reference\'s "{name}" is the candidate\'s "{own}"' for name, own in pairs.items())
    return f"The {kind}s have traded places: {places}. Paired so, the sides agree."


def pair_names(kind: str, pairs: Mapping[str, str]) -> str:
    flags = " ".join(f"--map {name}={own}" for name, own in pairs.items())
    return f"list {kind}_names in the model's own order, as exporters assign them by position; or use {flags}"
