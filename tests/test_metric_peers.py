"""Metrics against the libraries that are known for them, which the quick tier does without."""

import jiwer
import numpy as np
import pytest
import torch
from helpers import quality_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import ndcg_score
from torchvision.ops import batched_nms

from onnxparity.evidence.metrics.orders import word_errors

scores = st.lists(st.tuples(st.integers(-5, 5), st.integers(-5, 5)), min_size=2, max_size=12)


@given(st.lists(scores, min_size=1, max_size=3))
def test_ndcg_is_scikit_learns_with_gains_by_the_references_order(queries):
    queries = [np.float32(each).T for each in queries]
    found = quality_of(*(({"logits": a[:, None]}, {"logits": b[:, None]}) for a, b in queries), task="rerank")
    expected = [ndcg_score([1 / stats.rankdata(-a, "min")], [b]) for a, b in queries]
    assert found.metrics["ndcg"] == pytest.approx(np.mean(expected))
    assert found.metrics["top1"] == np.mean([(a[b == b.max()] == a.max()).all() for a, b in queries])


@given(*[st.lists(st.sampled_from(["a", "b", "it's", "dog"]), min_size=1, max_size=9).map(" ".join)] * 2)
def test_the_word_error_rate_is_jiwers(ours, theirs):
    errors, words = word_errors(f" {ours.title()}.", theirs.replace(" ", ", "))
    assert errors / words == pytest.approx(jiwer.wer(ours, theirs))


def test_the_applications_confidence_and_suppression_are_torchvisions():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 40, (300, 2))
    boxes, scores = np.hstack([corners, corners + rng.uniform(20, 40, (300, 2))]), rng.random((300, 5)) ** 3
    head = {"boxes": np.float32(np.hstack([boxes, scores]))[None]}
    is_confident = scores.max(1) >= 0.6
    kept = batched_nms(*(torch.tensor(each[is_confident]) for each in (boxes, scores.max(1), scores.argmax(1))), 0.45)
    assert quality_of((head, head), confidence=0.6).counts["matched"] == is_confident.sum()
    assert quality_of((head, head), confidence=0.6, iou=0.45).counts["matched"] == len(kept) < is_confident.sum()
    # An object that the default confidence hides is lost.
    weak = {"boxes": np.float32([[[0.5, 0.5, 9.5, 9.5, 0.1, 0.01, 0.01, 0.01]]])}
    lost = {"boxes": weak["boxes"] * np.float32([1, 1, 1, 1, 0.2, 1, 1, 1])}
    assert [quality_of((weak, lost), confidence=each).metrics["matched"] for each in (0.25, 0.05)] == [1, 0]
