"""`--app` on three programs of other projects, and what recording costs.

    python benchmarks/apps.py --parts ocr piper whisper recording

Each program runs by itself, then under `--app` with a healthy copy of its files, and then with a fault in one file.
"""

import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np
import onnx
import published
from harness import command, compare_command, expect, is_located, mark
from onnx import numpy_helper
from published import REWRITES

OCR = ["rapidocr-onnxruntime==1.4.4", "opencv-python-headless", "pyclipper", "shapely", "six"]
LINES = ["The train leaves at nine.", "Platform 4, carriage 12", "Tickets cost 38.50 each", "Have a good journey!"]
WHISPER = """
import sys, soundfile, scipy.signal
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import AutoProcessor, pipeline
processor, model = AutoProcessor.from_pretrained("before"), ORTModelForSpeechSeq2Seq.from_pretrained("before")
parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
sound, rate = soundfile.read(sys.argv[1], dtype="float32")
print(pipeline("automatic-speech-recognition", model, **parts)(scipy.signal.resample_poly(sound, 16000, rate)))
"""
CALLS = """
import sys, time, numpy, onnxruntime
session, rng = onnxruntime.InferenceSession(sys.argv[1]), numpy.random.default_rng(0)
pictures = rng.standard_normal((200, 1, 3, 224, 224), numpy.float32)
start = time.perf_counter()
for picture in pictures:
    session.run(None, {session.get_inputs()[0].name: picture})
print(1000 * (time.perf_counter() - start) / len(pictures), "ms")
"""


def ocr(folder):
    from PIL import Image, ImageDraw, ImageFont

    packages = published.installed("rapidocr", *OCR)
    shutil.copytree(packages / "rapidocr_onnxruntime/models", folder / "before")
    page = Image.new("RGB", (800, 400), "white")
    ImageDraw.Draw(page).multiline_text((40, 40), "\n".join(LINES), "black", ImageFont.load_default(40), spacing=40)
    page.save(folder / "page.png")
    files = {path.name.split("_")[-2]: f"before/{path.name}" for path in (folder / "before").iterdir()}
    flags = [word for part, file in files.items() for word in (f"--{part}_model_path", file)]
    words = ["-m", "rapidocr_onnxruntime.main", "-img", "page.png", *flags]
    return packages, words, REWRITES["slimmed"], Path(files["rec"]).name


def piper(folder):
    voice = published.piper()[0]
    (folder / "before").mkdir()
    for suffix in ("", ".json"):
        shutil.copy(f"{voice}{suffix}", folder / f"before/voice.onnx{suffix}")
    (folder / "text.txt").write_text(" ".join(LINES))
    words = ["-m", "piper", "-m", "before/voice.onnx", "-i", "text.txt", "-f", "speech.wav"]
    return published.installed("piper", "piper-tts==1.8.0", "pathvalidate"), words, REWRITES["slimmed"], "voice.onnx"


def whisper(folder):
    export = published.optimum(published.WHISPER)
    shutil.copytree(export, folder / "before", ignore=shutil.ignore_patterns("*merged*"))
    (folder / "transcribe.py").write_text(WHISPER)
    words = ["transcribe.py", str(published.speech())]
    return (
        published.installed("optimum", *published.OPTIMUM),
        words,
        REWRITES["float16"],
        "decoder_with_past_model.onnx",
    )


def with_fault(model):
    """Make the weights of one product in the middle 30% larger, and give its node's name."""
    constants = {each.name: each for each in model.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"}
    products = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul") and node.input[1] in constants]
    node = products[len(products) // 2]
    weights = numpy_helper.to_array(tensor := constants[node.input[1]])
    tensor.CopyFrom(numpy_helper.from_array(weights * np.array(1.3, weights.dtype), tensor.name))
    return node.name


def program(name):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        packages, words, rewrite, faulty = {"ocr": ocr, "piper": piper, "whisper": whisper}[name](folder)
        os.environ["PYTHONPATH"] = str(packages)
        shutil.copytree(folder / "before", folder / "after")
        for path in (folder / "after").glob("*.onnx"):
            onnx.save(rewrite(onnx.load(path)), path)
        app = ["--app", shlex.join([sys.executable, *words])]
        own = min(command(folder, "python", *words).seconds for _ in range(2))
        cost, report = compare_command(folder, "before", "after", *app)
        is_right = report["verdict"] in ("identical", "equivalent")
        expect(is_right, f"a healthy copy of {name} is {report['verdict']}")
        figures = f"{report['coverage']['samples']} calls; {own:.1f} s alone, {cost.seconds:.1f} s under --app"
        print(f"{mark(is_right)} {name}, {rewrite.__name__}: {figures}, {cost.seconds / own:.1f} times", flush=True)
        print(cost.output * (not is_right), end="")

        planted = with_fault(model := onnx.load(folder / "after" / faulty))
        onnx.save(model, folder / "after" / faulty)
        cost, report = compare_command(folder, "before", "after", *app)
        found = report["findings"][0] if report["findings"] else {"file": None, "call": None, "candidate_nodes": []}
        is_right = (found["file"], found["call"]) == (faulty, 0) and is_located([planted], found["candidate_nodes"])
        expect(is_right, f"the fault in {name} is not named")
        told = f"{found['file']}, call {found['call']}, {' '.join(found['candidate_nodes'])}"
        print(f"{mark(is_right)} {name}, a fault at {planted}: {told}, in {cost.seconds:.1f} s", flush=True)
        print(cost.output * (not is_right), end="")
        del os.environ["PYTHONPATH"]


def recording():
    """The time of a call of ResNet-18, on a new picture each time, by itself and while it is recorded."""
    words = ["-c", CALLS, published.resnet18()]
    with tempfile.TemporaryDirectory() as folder:
        times = {"python": [], "onnxparity": []}
        for _ in range(3):
            for name, before in (("python", []), ("onnxparity", ["record", "-o", "calls", "--", sys.executable])):
                cost = command(folder, name, *before, *words)
                times[name].append((float(cost.output.split(" ms")[0].split()[-1]), cost.seconds))
    (call, whole), (recorded_call, recorded_whole) = (np.median(each, axis=0) for each in times.values())
    expect(recorded_call < 1.2 * call, "recording adds more than 20% to a call")
    print(f"a call takes {call:.1f} ms, and {recorded_call:.1f} ms recorded: {recorded_call / call - 1:+.0%}")
    print(f"  200 calls with the start: {whole:.1f} s and {recorded_whole:.1f} s: {recorded_whole / whole - 1:+.0%}")


def main():
    parts = ("ocr", "piper", "whisper", "recording")
    for part in harness.parser_for(__doc__, parts, ("ocr", "piper", "recording")).parse_args().parts:
        recording() if part == "recording" else program(part)


if __name__ == "__main__":
    harness.run(main)
