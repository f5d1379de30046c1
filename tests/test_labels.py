"""Labels that do not mean what they would be taken for."""

from pathlib import Path

import numpy as np
import pytest
from helpers import chain, normal

from onnxparity import UsageError, compare

SCORES = normal(24, 1, 8)
SCORES[..., 7] = -9  # so that labels from 1 stay in range
ANSWERS = SCORES.argmax(-1).ravel()


def accuracy(labels):
    Path("samples").mkdir()
    for number, scores in enumerate(SCORES):
        np.save(f"samples/{number}.npy", scores)
    network = chain("y = Softmax(x)", "1,8")
    return compare(network, network, "samples", labels=labels, search="none").quality.metrics["accuracy"]


def test_labels_in_the_samples_order_are_taken_though_some_are_wrong():
    assert accuracy(np.where(np.arange(24) < 6, (ANSWERS + 1) % 7, ANSWERS)) == 0.75


@pytest.mark.parametrize(
    ("labels", "told"),
    [
        (ANSWERS[sorted(range(24), key=str)], "plain order"),
        (ANSWERS + 1, "count from 1"),
        (np.append(ANSWERS[1:] + 1, 8), "subtract 1"),
        (np.append(ANSWERS[1:], 12), "from 0 to 12, and the model's classes from 0 to 7"),
    ],
)
def test_labels_of_another_kind_are_refused(labels, told):
    with pytest.raises(UsageError, match=told):
        accuracy(labels)
