"""Seeded records for the judge: complete ones that pass, and the same with one thing wrong by a factor of two."""

import math
import random
from collections import Counter
from dataclasses import replace

from onnxparity import policy
from onnxparity.findings import Exemption, Gap
from onnxparity.verdict.record import DEFAULT_BOUNDS, Answer, Entry, Evidence, Figure, OutputStats, Part, Replay, Scope

METRICS = {"classify": "top1", "embed": "cosine", "segment": "iou", "regress": "max_error"}
"""One for each task that the user may require."""


def ceiling(is_quantized):
    return policy.QUANTIZED_CEILING if is_quantized else policy.FLOAT_CEILING


def healthy(seed):
    """A reduced candidate with two to four outputs, each of a task of its own."""
    rng = random.Random(seed)
    tasks = {f"y{index}": task for index, task in enumerate(rng.sample(sorted(METRICS), rng.randint(2, 4)))}
    is_quantized, has_float16 = rng.random() < 0.5, rng.random() < 0.5

    def entry(name, kind, **more):
        answers = {
            output: Answer(
                Gap(output, True, 0.01, 0.1, 0, 100),
                score=rng.uniform(0.1, policy.LIMIT / 2),
                error_to_spread=rng.uniform(0.3, 0.5) * ceiling(is_quantized),
                is_quantized=is_quantized,
                keeps_its_parts=True,
                task=task,
                metrics=frozenset({METRICS[task]} if kind != "variation" else ()),
            )
            for output, task in tasks.items()
        }
        replay = Replay(is_complete=True)
        return Entry(name, kind, kind != "variation", True, False, True, False, tuple(tasks), answers, replay, **more)

    entries = [entry(f"sample {index}", "sample") for index in range(rng.randint(1, 4))]
    entries += [entry(f"step {index}", "step") for index in range(rng.randint(0, 2))]
    entries += [entry(f"variation {index}", "variation") for index in range(rng.randint(1, 3))]
    entries.append(replace(entry("a bare step", "step"), is_bare=True, replay=Replay()))
    if has_float16:
        entries.append(replace(entry("sample 0", "sample"), is_bare=True, is_as_written=True, replay=Replay()))

    def stats(output, task, is_as_written):
        parts = tuple(Part(rng.uniform(0, ceiling(is_quantized) / 2), 1.0, 0, (index,)) for index in range(3))
        figures = {each.metric: Figure((1 + each.bound) / 2, 200, each.bound, 1) for each in DEFAULT_BOUNDS[task]}
        figures[METRICS[task]] = Figure(0.5, 200)
        return OutputStats(output, task, parts, figures, True, is_quantized, is_as_written)

    pooled = [stats(output, task, way) for output, task in tasks.items() for way in {False, has_float16}]
    inputs = Counter((each.kind, each.is_as_written) for each in entries)
    scope = Scope(True, is_quantized, inputs, {(each.name, each.is_as_written) for each in pooled})
    return Evidence(entries, pooled, {"validity": True}, scope=scope)


def with_entry(evidence, place, **changes):
    entries = list(evidence.entries)
    entries[place] = replace(entries[place], **changes)
    return replace(evidence, entries=entries)


def with_answer(evidence, place, output, **changes):
    answers = evidence.entries[place].answers
    return with_entry(evidence, place, answers={**answers, output: replace(answers[output], **changes)})


def with_stats(evidence, place, **changes):
    stats = list(evidence.stats)
    stats[place] = replace(stats[place], **changes)
    return replace(evidence, stats=stats)


def exemption(kind, entry, output, score=0.0, error=0.0, regions=()):
    return Exemption(kind, entry.name, output, 1, "an experiment", score, error, frozenset(regions))


def failures(evidence):
    """Yield each way to spoil a healthy record in its output "y0", with the verdict that this must give."""
    first, answer = evidence.entries[0], evidence.entries[0].answers["y0"]
    places = {each.kind: place for place, each in enumerate(evidence.entries) if not each.is_bare}
    bare = next(place for place, each in enumerate(evidence.entries) if each.is_bare)
    too_far, too_large = 2 * policy.LIMIT, 2 * ceiling(answer.is_quantized)

    for kind, place in places.items():
        yield f"a {kind} beyond rounding", "different", with_answer(evidence, place, "y0", score=too_far)
        yield f"a faulty region in a {kind}", "different", with_entry(evidence, place, replay=Replay({"h"}, True))
        yield f"a crash in a {kind}", "crashed", with_entry(evidence, place, has_crashed=True)
    yield "an unsteady side", "different", with_entry(evidence, 0, is_unsteady=True)
    yield "an erased part", "different", with_answer(evidence, 0, "y0", keeps_its_parts=False)
    yield "an invalid file", "invalid", replace(evidence, checks={"validity": False})
    yield "a lost output", "inconclusive", replace(evidence, lacking=("z",))
    yield "regions that were not all replayed", "inconclusive", with_entry(evidence, 0, replay=Replay())
    yield "a bare step that stands out", "inconclusive", with_answer(evidence, bare, "y0", error_to_spread=too_large)
    blank = {name: replace(each, is_identical=True, is_all_nan=True) for name, each in first.answers.items()}
    yield "a sample that gives only NaN", "inconclusive", with_entry(evidence, 0, answers=blank)
    if answer.is_quantized:
        generated = replace(evidence.scope, has_real_inputs=False)
        yield "no real inputs", "inconclusive", replace(evidence, scope=generated)
    else:
        for kind, place in places.items():
            yield f"a ruined {kind}", "different", with_answer(evidence, place, "y0", error_to_spread=too_large)

    beyond = with_answer(evidence, 0, "y0", score=too_far, is_float=False)
    for told, waiver in {
        "for another output": exemption("tie", first, "y1"),
        "for another input": replace(exemption("tie", first, "y0"), input="another"),
        "that leaves the error": exemption("tie", first, "y0", score=too_far),
        "that sets the user's sample aside": exemption("rejected", first, "y0"),
    }.items():
        yield f"an exemption {told}", "different", with_entry(beyond, 0, exemptions=(waiver,))
    tied = {"exemptions": (exemption("tie", first, "y0", regions=["h"]),), "replay": Replay({"h", "g"}, True)}
    yield "a fault beside a tie", "different", with_entry(beyond, 0, **tied)

    for place, stats in enumerate(evidence.stats):
        if stats.name == "y0":
            way = "as written" if stats.is_as_written else "as run"
            parts = (*stats.parts, Part(too_large * 1e-3, 1e-3, 0, (7,)))
            yield f"a ruined channel {way}", "different", with_stats(evidence, place, parts=parts)
            for bound in DEFAULT_BOUNDS[stats.task]:
                value = 1 - 2 * (1 - bound.bound)
                for verdict, high in (("different", value + 0.01), ("inconclusive", math.inf)):
                    figures = {**stats.figures, bound.metric: Figure(value, 200, value - 0.01, high)}
                    yield f"a missed metric {way}", verdict, with_stats(evidence, place, figures=figures)


def blanked(evidence):
    """Yield the record with each one thing that it shows taken out."""
    for place, entry in enumerate(evidence.entries):
        yield replace(evidence, entries=[each for each in evidence.entries if each is not entry])
        yield with_entry(evidence, place, answers={}, replay=Replay(), exemptions=(), has_crashed=False)
        for name, answer in entry.answers.items():
            others = {other: each for other, each in entry.answers.items() if other != name}
            yield with_entry(evidence, place, answers=others)
            yield with_entry(evidence, place, answers={**others, name: Answer(answer.gap)})
        if entry.kind == "sample" and not entry.is_bare:
            yield with_entry(evidence, place, replay=Replay())
    for place, stats in enumerate(evidence.stats):
        yield replace(evidence, stats=[each for each in evidence.stats if each is not stats])
        yield with_stats(evidence, place, parts=None)
        for bound in DEFAULT_BOUNDS[stats.task]:
            yield with_stats(evidence, place, figures={**stats.figures, bound.metric: None})
    yield replace(evidence, checks=dict.fromkeys(evidence.checks))
