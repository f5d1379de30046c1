"""No output replaces a file that the run reads."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import chain, normal, saved

from onnxparity import UsageError, check, compare, dump
from onnxparity.cli.commands import app

READS = "import pathlib\nSCALE = float(pathlib.Path('scale.cfg').read_text())\n"
LOADS = "import numpy\ndef load_data():\n    yield {'x': numpy.ones((4, 8), 'f')}\n"
FILES = {
    "config.pbtxt": "max_batch_size: 0",
    "model/config.json": "{}",
    "model/tokenizer.json": "{}",
    "genai/genai_config.json": "{}",
    "words/tokenizer.json": "{}",
    "labels.txt": "0\n1\n2\n3",
    "authority.pem": "-",
    "scale.cfg": "1",
    "helper.py": "import inner",
    "inner.py": "ONE = 1",
    "imports.py": f"{LOADS}def build():\n    import helper\n    return abs\ndef own(*values):\n    return 1",
    "computes.py": f"__import__('inner')\n{LOADS}def build():\n    return lambda x: abs(x)",
    "reads.py": f"{READS}{LOADS}def build():\n    return lambda x: abs(x)",
    "catches.py": f"try:\n    open('scale.cfg').close()\nexcept Exception:\n    pass\n{LOADS}",
    "pairs.csv": "reference,candidate,inputs\nm.onnx,apart.onnx,imports.py\nmodel/m.onnx,m.onnx,reads.py",
}


@pytest.fixture(autouse=True)
def files(in_an_empty_folder):
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    for name in ("m.onnx", "model/m.onnx", "genai/model.onnx"):
        saved(chain("y = Abs(x)"), name)
    apart = chain("y = Add(x, w)", w=normal(4, 8))
    onnx.save(apart, "apart.onnx", save_as_external_data=True, location="fixed.onnx.data", size_threshold=0)
    np.savez("x.npz", x=normal(4, 8))


def command(line):
    return app(shlex.split(line), standalone_mode=False) or 0


@pytest.mark.parametrize(
    "line",
    [
        "check m.onnx --triton-config config.pbtxt --json config.pbtxt",
        "check m.onnx --ca-cert authority.pem --html authority.pem",
        "check m.onnx@ort:library=scale.cfg --json scale.cfg",
        "check apart.onnx --json fixed.onnx.data",
        "check m.onnx --inputs x.npz --save-input x.npz",
        "compare m.onnx m.onnx --prompt a --tokenizer words --json words/tokenizer.json",
        "compare model/m.onnx m.onnx --prompt a --json model/tokenizer.json",
        "compare genai/model.onnx m.onnx --json genai/genai_config.json",
        "compare genai m.onnx --html genai/genai_config.json",
        "compare m.onnx m.onnx --inputs x.npz --labels labels.txt --fix labels.txt",
        "compare m.onnx m.onnx --inputs x.npz --metric imports.py:own --json inner.py",
        "compare imports.py m.onnx --json inner.py",
        "compare computes.py m.onnx --json inner.py",
        "compare reads.py m.onnx --json scale.cfg",
        "compare m.onnx m.onnx --inputs reads.py --json scale.cfg",
        "compare m.onnx m.onnx --inputs catches.py --json scale.cfg",
        "dump m.onnx --inputs computes.py --json inner.py",
        "dump m.onnx --preprocess imports.py:own --json imports.py",
        "optimize m.onnx --with onnxslim --inputs imports.py -o helper.py",
        "sweep m.onnx m.onnx --inputs x.npz --ca-cert authority.pem --junit authority.pem",
        "sweep m.onnx m.onnx --inputs reads.py --restart --jsonl scale.cfg",
        "sweep --pairs pairs.csv --json pairs.csv",
        "sweep --pairs pairs.csv --restart --jsonl fixed.onnx.data",
        "sweep --pairs pairs.csv --json helper.py",
        "sweep --pairs pairs.csv --json model/tokenizer.json",
        "sweep --pairs pairs.csv --search none --junit scale.cfg",
    ],
)
def test_a_command_spares_what_it_reads(line):
    output = Path(line.split()[-1])
    content = output.read_bytes()
    with pytest.raises(UsageError, match=f"will not write .*{output.name}"):
        command(line)
    assert output.read_bytes() == content


def test_so_do_the_functions():
    for call in (
        lambda: compare("apart.onnx", "m.onnx", fix="fixed.onnx"),
        lambda: compare("m.onnx", "m.onnx", "reads.py", html="scale.cfg"),
        lambda: check("model/m.onnx", html="model/config.json"),
        lambda: dump("m.onnx", "x.npz", output="x.npz"),
    ):
        with pytest.raises(UsageError, match="will not write"):
            call()


@pytest.mark.parametrize("side", ["model", "model/m.onnx"])
def test_an_earlier_report_in_a_models_folder_is_replaced_unless_it_is_named(side):
    compared = f"compare {side} m.onnx --search none --json model/report.json --html model/report.html"
    swept = f"sweep {side} m.onnx --inputs x.npz --json model/all.json --jsonl model/rows.jsonl --junit model/all.xml"
    assert [command(line) for line in (compared, swept, compared, swept)] == [0, 0, 0, 0]
    for line in (f"{compared} --accept model/report.json", "show model/report.json --html model/report.json"):
        with pytest.raises(UsageError, match="this run reads that file"):
            command(line)
