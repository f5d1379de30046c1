"""What must hold of the verdict on any pair, tried on seeded random graphs in float32, float16 and int8."""

from collections import Counter
from functools import cache

import numpy as np
import pytest
from helpers import swept
from random_pairs import answers, random_pair

from onnxparity import compare

QUICK_SEEDS, SEEDS = range(2000, 2004), range(2007, 2011)
SOME = [pytest.param(seed, marks=pytest.mark.quick) for seed in QUICK_SEEDS] + list(SEEDS)
pair_of = cache(random_pair)


def samples_of(pair):
    """One of the pair's own, a flat one that leaves little but rounding, and a loud one."""
    x = pair.samples[0]
    return [x, *({name: change(array) for name, array in x.items()} for change in (flat, loud))]


def flat(array):
    return np.full_like(array, array.mean()) if array.dtype.kind == "f" else array


def loud(array):
    return array * 5 if array.dtype.kind == "f" else array


@pytest.mark.parametrize("seed", SOME)
@pytest.mark.slow
def test_each_sample_is_judged_alone_in_compare_and_in_a_sweep(seed):
    pair = pair_of(seed)
    samples = samples_of(pair)
    for candidate in (each.model for each in pair.copies.values()):
        report, rows = swept(pair.reference, candidate, samples)
        alone = [compare(pair.reference, candidate, sample, search="none") for sample in samples]
        together = [compare(pair.reference, candidate, order, search="none") for order in (samples, samples[::-1])]
        assert {result.verdict for result in together} == {report["verdict"]}
        for row, result in zip(rows, alone, strict=True):
            # The one exception: the tests of all samples together decide no row.
            if row["verdict"] != "equivalent" or row["measured"] is None:
                assert row["verdict"] == result.verdict, result
                assert result.verdict != "different" or report["verdict"] == "different"
        for result in (result for result in alone + together if result.ok):
            assert all(gap.agrees or gap.basis == "tie" for gap in result.outputs), result


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_the_search_finds_the_same_in_any_order_of_samples(seed):
    pair = pair_of(seed)
    samples = samples_of(pair)[:2]
    one, other = (compare(pair.reference, pair.copies["clean"].model, order) for order in (samples, samples[::-1]))
    assert (one.verdict, one.coverage.variations) == (other.verdict, other.coverage.variations)


@pytest.mark.parametrize("seed", SOME)
def test_another_output_never_turns_a_failure_into_a_pass(seed):
    pair = pair_of(seed)
    for candidate in (each.model for each in pair.copies.values()):
        options = {"inputs": samples_of(pair)[2], "search": "none"}
        names = [output.name for output in pair.reference.graph.output]
        if compare(pair.reference, candidate, **options).ok:
            assert all(compare(pair.reference, candidate, outputs=[name], **options).exit_code != 1 for name in names)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_verified_fix_passes_afresh(seed):
    pair = pair_of(seed)
    result = compare(
        pair.reference, pair.copies.get("faulty", pair.copies["clean"]).model, pair.samples, fix="fixed.onnx"
    )
    if any(finding.fix and finding.fix.verified for finding in result.findings) or result.fix.path:
        assert result.fix.path, result
        assert (afresh := compare(pair.reference, "fixed.onnx", pair.samples)).ok, afresh


def test_no_fault_passes_and_few_clean_copies_fail():
    """A small share of benchmarks/verdicts.py, whose bounds of 1% and 5% come to one pair here."""
    wrong = [answer for seed in range(2016, 2036) for answer in answers(pair_of(seed)) if answer.mistake]
    mistakes = Counter(answer.mistake for answer in wrong)
    assert mistakes <= Counter({"false alarm": 1, "inconclusive": 1}), list(map(str, wrong))


def test_the_tails_of_a_saturated_softmax_blame_no_optimizer_and_excuse_no_fault():
    """On a loud input, a fusion moves this int8 model's probabilities of 1e-17 a hundredfold."""
    assert {answer.kind: answer.mistake for answer in answers(pair_of(3111))} == {"clean": None, "faulty": None}
