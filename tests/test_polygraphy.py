"""Files that Polygraphy itself wrote, and a loader script that it runs, work as they are."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import case, only_finding, run

from onnxparity import compare

LOADER = """
import numpy as np
from polygraphy.common import TensorMetadata
from polygraphy.comparator import DataLoader

def load_data():
    return DataLoader(iterations=3, val_range=(-1, 1), input_metadata=TensorMetadata().add("x0", np.float32, SHAPE))
"""


def polygraphy(*arguments):
    subprocess.run([Path(sys.executable).with_name("polygraphy"), *arguments], check=True, capture_output=True)


@pytest.fixture(autouse=True)
def a_fault_and_a_loader(in_an_empty_folder):
    case("onnxoptimizer_pad_maxpool")
    Path("loader.py").write_text(f"{LOADER}SHAPE = {np.load('inputs.npz')['x0'].shape}")


@pytest.mark.parametrize(("inputs", "outputs"), [("in.json", "out.json"), ("in", "out")])
def test_saved_inputs_and_outputs_as_files_and_as_folders(inputs, outputs):
    saving = ("--save-inputs", inputs, "--save-outputs", outputs, "--onnx-outputs", "mark", "all")
    polygraphy("run", "before.onnx", "--onnxrt", "--data-loader-script", "loader.py", *saving)
    for given in (inputs, "loader.py", "loader.py:load_data"):
        result = compare(outputs, "before.onnx", given)
        assert result.ok and result.coverage.samples == 3, result
    assert "n12" in only_finding(compare(outputs, "after.onnx", inputs), "unexplained").candidate_nodes
    assert "of 3 samples: 3 different" in run("sweep", "before.onnx", "after.onnx", "--inputs", inputs).text


def test_its_way_to_write_shapes_and_ranges():
    assert run("compare", "before.onnx", "before.onnx", "--range", "x0:[0,1]").code == 0
