"""The five laws of the verdict, on seeded networks whose quantized or float16 copy misses its ceiling twice over."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import model, normal

from onnxparity import compare

pytestmark = pytest.mark.parametrize("seed", range(6))

COLUMNS, ROWS = 6, 24


class Network:
    """A linear layer whose result goes through one grid or, for odd seeds, through float16.

    Its first column is the quiet one that this ruins, unless `spreads` and `levels` say otherwise.
    """

    def __init__(self, seed):
        self.seed, self.is_half = seed, seed % 2 == 1
        self.samples = [{"x": normal(ROWS, COLUMNS, seed=10 * seed + index)} for index in range(3)]
        # A grid errs by its step over the root of 12. Float16 has a step of 1 at a level of 1,500.
        self.spread = 12**-0.5 / (2 * (0.05 if self.is_half else 0.5))

    def sides(self, *, spreads=(), offset=0.0, step=1.0, input_name="x", second_output=False):
        spreads = [self.spread * each for each in (1.0, *spreads, *[1.0] * COLUMNS)][:COLUMNS]
        turn = np.linalg.qr(normal(COLUMNS, COLUMNS, seed=self.seed))[0]
        weights = {"w": turn * spreads, "level": 1500.0 * step * self.is_half, "offset": offset, "step": step}
        weights |= {"zero": np.int16(0), "v": normal(COLUMNS, 10, seed=self.seed)}
        outputs = f"float[n,{COLUMNS}] estimate" + (", float[n,10] logits" if second_output else "")
        rounding = "q = QuantizeLinear(h, step, zero) r = DequantizeLinear(q, step, zero)"
        rounding = "q = Cast<to=10>(h) r = Cast<to=1>(q)" if self.is_half else rounding

        def built(middle):
            body = f"p = MatMul({input_name}, w) h = Add(p, level) {middle} estimate = Add(r, offset)"
            body += f" logits = MatMul({input_name}, v)" if second_output else ""
            return model(f"(float[n,{COLUMNS}] {input_name}) => ({outputs}) {{ {body} }}", 21, **weights)

        return built("r = Identity(h)"), built(rounding)

    def compared(self, sides=None, samples=None, **options):
        return compare(*sides or self.sides(), samples or self.samples, search="none", diagnosis_time=5, **options)


def is_ruined(result):
    return result.verdict == "different" and result.exit_code == 1


def test_the_network_fails_and_its_finer_twin_passes(seed):
    network = Network(seed)
    assert is_ruined(network.compared()) and network.compared(network.sides(step=1 / 8)).ok


def test_leaving_evidence_out_gives_no_pass(seed):
    network = Network(seed)
    reference, candidate = network.sides(second_output=True)
    del candidate.graph.output[0]
    assert network.compared((reference, candidate)).verdict == "inconclusive"
    assert network.compared((reference, candidate), outputs="logits").ok
    assert not compare(*network.sides(), search="none").ok


def test_a_larger_error_cures_nothing(seed):
    network = Network(seed)
    assert all(is_ruined(network.compared(network.sides(step=step))) for step in (2.0, 16.0))


def test_an_output_an_offset_a_loud_channel_or_an_outlier_cures_nothing(seed):
    network = Network(seed)
    offsets = 1000.0 * np.arange(COLUMNS)
    for change in ({"second_output": True}, {"offset": offsets}, {"spreads": [30.0] * (COLUMNS - 1)}):
        assert is_ruined(network.compared(network.sides(**change))), change
    for rows in (1, ROWS):
        outlier = {"x": 40 * normal(rows, COLUMNS, seed=99)}
        assert is_ruined(network.compared(samples=[*network.samples, outlier])), rows


def test_order_and_names_change_nothing(seed):
    network = Network(seed)
    for step in (1.0, 1 / 8):
        usual = network.compared(network.sides(step=step))
        reference, candidate = network.sides(step=step, input_name="padding_mask")
        for index, node in enumerate(candidate.graph.node):
            node.name = f"mask{index}"
        samples = [{"padding_mask": each["x"]} for each in reversed(network.samples)]
        other = network.compared((reference, candidate), samples)
        assert other.verdict == usual.verdict
        assert other.quality.metrics == pytest.approx(usual.quality.metrics, 1e-6)


def test_no_option_lifts_a_bound_of_an_output_that_it_does_not_measure(seed):
    network = Network(seed)
    sides = network.sides(second_output=True)
    labels = np.concatenate([(each["x"] @ normal(COLUMNS, 10, seed=seed)).argmax(1) for each in network.samples])

    def same_logits(reference, candidate, inputs):
        return float(np.allclose(reference["logits"], candidate["logits"]))

    for options in (
        {"require": "top1>=0.5"},
        {"task": "classify"},
        {"labels": labels, "require": "accuracy>=0.5"},
        {"metric": same_logits, "require": "same_logits>=1"},
    ):
        assert is_ruined(network.compared(sides, **options)), options
    assert network.compared(sides, require="error_to_spread<=2").ok

    # A finding on the logits is accepted, which says nothing of the estimate.
    def with_other_logits(candidate):
        candidate.graph.node[-1].output[0] = "product"
        candidate.graph.node.append(onnx.helper.make_node("Neg", ["product"], ["logits"], "negate"))
        return candidate

    fine = network.sides(second_output=True, step=1 / 8)
    known = network.compared((fine[0], with_other_logits(fine[1])))
    Path("known.json").write_text(known.to_json())
    assert not known.ok and network.compared(fine, accept="known.json").ok
    assert not network.compared((sides[0], with_other_logits(sides[1])), accept="known.json").ok
