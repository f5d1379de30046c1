"""The five laws of the verdict, on generated records. Then the judge is broken on purpose, and a law must notice."""

import inspect
import random
import sys
from dataclasses import replace
from types import ModuleType

import pytest
import records
from records import METRICS, blanked, failures, healthy

from onnxparity.findings import Requirement
from onnxparity.verdict import judge as the_judge
from onnxparity.verdict.record import Criteria, Part

pytestmark = pytest.mark.quick

SEEDS = range(12)
DEFAULTS = Criteria()


def a_complete_record_passes_and_each_failure_has_its_verdict(judge, seed):
    assert judge(healthy(seed), DEFAULTS).verdict == "equivalent"
    for told, verdict, evidence in failures(healthy(seed)):
        assert judge(evidence, DEFAULTS).verdict == verdict, told


def blanking_never_gives_a_pass(judge, seed):
    assert not any(judge(each, DEFAULTS).passes for each in blanked(healthy(seed)))
    for told, _, evidence in random.Random(seed).sample(list(failures(healthy(seed))), 4):
        assert not any(judge(each, DEFAULTS).passes for each in blanked(evidence)), told


def a_larger_error_cures_no_miss_of_a_ceiling(judge, seed):
    rng = random.Random(seed)
    for told, verdict, evidence in failures(healthy(seed)):
        for _ in range(6 if "ruined" in told else 0):
            place = rng.randrange(len(evidence.entries))
            name, answer = rng.choice(sorted(evidence.entries[place].answers.items()))
            evidence = records.with_answer(evidence, place, name, error_to_spread=3 * answer.error_to_spread)
            place = rng.randrange(len(evidence.stats))
            parts = tuple(replace(part, error=3 * part.error) for part in evidence.stats[place].parts)
            evidence = records.with_stats(evidence, place, parts=parts)
            assert judge(evidence, DEFAULTS).verdict == verdict, told


def more_that_is_sound_cures_nothing(judge, seed):
    sound = healthy(seed)
    loud = [replace(each, parts=(*each.parts, Part(1.0, 1e6, 0, (9,)))) for each in sound.stats]
    for told, verdict, evidence in failures(sound):
        louder = [replace(each, parts=(Part(1.0, 1e6, 0, (9,)), *each.parts)) for each in evidence.stats]
        others = [replace(each, name=f"another {each.name}") for each in loud]
        more = replace(evidence, entries=[*sound.entries[:1] * 9, *evidence.entries], stats=others + louder)
        assert judge(more, DEFAULTS).verdict == verdict, told


def order_and_names_change_nothing(judge, seed):
    rng = random.Random(seed)

    def renamed(entry):
        exemptions = tuple(replace(each, input=each.input[::-1]) for each in entry.exemptions)
        return replace(entry, name=entry.name[::-1], exemptions=exemptions)

    for told, verdict, evidence in [("nothing", "equivalent", healthy(seed)), *failures(healthy(seed))]:
        entries, stats = (rng.sample(each, len(each)) for each in (evidence.entries, evidence.stats))
        assert (
            judge(replace(evidence, entries=list(map(renamed, entries)), stats=stats), DEFAULTS).verdict == verdict
        ), told


def a_requirement_lifts_only_the_bounds_of_what_it_measures(judge, seed):
    sound = healthy(seed)

    def requiring(output, bound):
        metric = METRICS[sound.entries[0].answers[output].task]
        return Criteria([Requirement(metric, ">=", bound)])

    assert judge(sound, requiring("y1", 0.25)).passes and judge(sound, requiring("y1", 1)).verdict == "different"
    for told, verdict, evidence in failures(sound):
        assert judge(evidence, requiring("y1", 0.25)).verdict == verdict, told
        is_a_loss = told.startswith(("a ruined channel", "a missed metric", "a ruined sample", "a ruined step"))
        assert judge(evidence, requiring("y0", 0.25)).verdict == ("equivalent" if is_a_loss else verdict), told


LAWS = [
    a_complete_record_passes_and_each_failure_has_its_verdict,
    blanking_never_gives_a_pass,
    a_larger_error_cures_no_miss_of_a_ceiling,
    more_that_is_sound_cures_nothing,
    order_and_names_change_nothing,
    a_requirement_lifts_only_the_bounds_of_what_it_measures,
]


@pytest.mark.parametrize("law", LAWS, ids=lambda law: law.__name__)
def test_a_law_holds(law):
    for seed in SEEDS:
        law(the_judge.judge, seed)


BREAKS = {
    "the best verdict counts": ("worst = min(found,", "worst = max(found,"),
    "a missing entry is no matter": ("if evidence.scope else ()", "if False else ()"),
    "a missing output is no matter": ("if evidence.lacking:", "if False:"),
    "a missing figure is no matter": ('yield replace(miss, doubt="incomplete")', "continue"),
    "an unmeasured output passes": (
        'elif answer.score is None:\n        return "unknown"',
        'elif answer.score is None:\n        return "passes"',
    ),
    "regions need no replay": ("and needs_replay(entry) else None", "and False else None"),
    "a faulty region is no matter": ("bool(entry.replay.faults - explained)", "False"),
    "one tie excuses every region": (
        "bool(entry.replay.faults - explained)",
        "bool(entry.replay.faults and not explained)",
    ),
    "an exemption covers every output": ("for each in exemptions if each.output == name]", "for each in exemptions]"),
    "an exemption covers every input": ("each.input == entry.name and ", ""),
    "an exemption need not remove the error": (" and each.score <= policy.LIMIT]", "]"),
    "the user's sample may be set aside": ("if unfair and _can_set_aside(entry, unfair):", "if unfair:"),
    "a requirement lifts every output's bounds": (
        "any(each.metric not in lifts_nothing for each in required)",
        "bool(criteria.requirements)",
    ),
    "the best part stands for an output": ("Figure(max((part.error_to_spread", "Figure(min((part.error_to_spread"),
    "a bare step is not held against the audited": ("not audited.covers(entry, name)", "False"),
    "quantization needs no real inputs": ('yield "no real inputs"', "pass"),
    "float16 has the ceiling of int8": ("if is_quantized else policy.FLOAT_CEILING", ""),
}


@pytest.mark.parametrize("told", BREAKS)
def test_a_broken_judge_is_caught(told, monkeypatch):
    source, (old, new) = inspect.getsource(the_judge), BREAKS[told]
    assert source.count(old) == 1
    broken = ModuleType("broken_judge")
    monkeypatch.setitem(sys.modules, broken.__name__, broken)
    exec(source.replace(old, new), vars(broken))
    with pytest.raises(AssertionError):
        for law in LAWS:
            for seed in SEEDS:
                law(broken.judge, seed)
