"""Metrics of where things stand: documents in a ranking, keypoints in a picture, and words in a transcript."""

import re
import unicodedata

import numpy as np

from onnxparity.tensors.values import Array

_FAINT = 0.1
"""Of the highest peak. A heatmap that rises less is of a keypoint that is not there, and its peak is anywhere."""


def ndcg(expected: Array, actual: Array) -> float:
    """Give the NDCG of one query's documents in the order of `actual`. The one that `expected` puts n-th gains 1/n."""
    if (np.isnan(actual) != np.isnan(expected)).any():
        return np.nan
    gains = 1 / (1 + (expected[None] > expected[:, None]).sum(1))
    discounts = 1 / np.log2(2 + np.arange(len(gains)))
    # Documents of equal score share their places, or a constant would be credited with the order of the file.
    _, group, sizes = np.unique(-actual, return_inverse=True, return_counts=True)
    shared = np.add.reduceat(discounts, np.cumsum(sizes) - sizes) / sizes
    return float(gains @ shared[group] / (np.sort(gains)[::-1] @ discounts))


def peak_distances(expected: Array, actual: Array) -> Array:
    """Give how far the peak of each heatmap moves, in its pixels. The maps are on the last two axes."""
    ours, theirs = (each.reshape(-1, expected.shape[-2] * expected.shape[-1]) for each in (expected, actual))
    heights = [each.max(1) - np.median(each, 1) for each in (ours, theirs)]
    is_there = ~(np.maximum(*heights) < _FAINT * heights[0].max())
    rows, columns = np.subtract(*(np.unravel_index(each.argmax(1), expected.shape[-2:]) for each in (ours, theirs)))
    return np.where(np.isnan(heights[1]), np.nan, np.hypot(rows, columns))[is_there]


def word_errors(expected: str, actual: str) -> tuple[int, int]:
    """Count the words to replace, add or drop, and the expected words. Case and punctuation do not count."""
    ours, theirs = _words(expected), _words(actual)
    costs = list(range(len(theirs) + 1))
    for done, word in enumerate(ours, 1):
        earlier, costs = costs, [done]
        for place, other in enumerate(theirs):
            costs.append(min(earlier[place] + (word != other), earlier[place + 1] + 1, costs[-1] + 1))
    return costs[-1], max(len(ours), bool(theirs))


def _words(text: str) -> list[str]:
    """Split at spaces. Chinese and Japanese have none, so there each character is a word."""
    kept = "".join(each for each in text.casefold() if not unicodedata.category(each).startswith("P"))
    return re.sub("([\u3040-\u30ff\u3400-\u9fff])", r" \1 ", kept).split()
