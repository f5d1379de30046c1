"""Published language and speech models against their real exports, each by one command.

    python benchmarks/language.py

For SmolLM2, a plain loop loads both models and decodes the same tokens. It gives the floor, and the KL divergence.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import folders
from measuring import command, watching

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

NAMES = ("smol", "smol-int4", "t5", "whisper", "piper", "kokoro")
KEEP_TOKENS = """
import numpy as np

def length(reference, candidate, inputs):
    np.save("tokens.npy", inputs["input_ids"])
    return inputs["input_ids"].size
"""
PLAIN_LOOP = """
import sys
import numpy as np, onnxruntime, torch, transformers

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
session = onnxruntime.InferenceSession(f"{sys.argv[2]}/model.onnx")
tokens, cache, divergences = np.load("tokens.npy"), None, []
past = {each.name: np.zeros((1, 3, 0, 64), "f4") for each in session.get_inputs() if "past" in each.name}
ends = range(tokens.size - 31, tokens.size + 1)
for start, end in zip([0, *ends], ends):
    with torch.no_grad():
        result = model(torch.from_numpy(tokens[:, start:end]), past_key_values=cache)
    feeds = {"input_ids": tokens[:, start:end], "attention_mask": np.ones((1, end), "i8")}
    names = [name.replace("past_key_values", "present") for name in past]
    logits, *present = session.run(["logits", *names], feeds | past)
    cache, past = result.past_key_values, dict(zip(past, present))
    ours, theirs = (torch.as_tensor(each)[0].double().log_softmax(-1) for each in (result.logits, logits))
    divergences += (ours.exp() * (ours - theirs)).sum(-1).tolist()
print(np.mean(divergences))
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    for name in parser.parse_args().models:
        source, export, options = folders.pair(name)
        with tempfile.TemporaryDirectory() as folder, watching():
            Path(folder, "keep.py").write_text(KEEP_TOKENS)
            options += ["--metric", "keep.py:length"] * name.startswith("smol")
            cost = command(folder, "onnxparity", "compare", source, export, *options, "--json", "report.json")
            report = json.loads(Path(folder, "report.json").read_text())
            figures = ", ".join(f"{metric} {value:.4g}" for metric, value in report["quality"]["metrics"].items())
            causes = [finding["cause"] for finding in report["findings"]]
            print(
                f"{name}: {report['verdict']} {causes}, {cost.seconds:.0f} s, {cost.megabytes:,.0f} MB; {figures}",
                flush=True,
            )
            if name.startswith("smol"):
                floor = command(folder, "python", "-c", PLAIN_LOOP, folders.source(folders.SMOL), export)
                divergence, floors = float(floor.output.split()[-1]), cost.seconds / floor.seconds
                print(f"  plain loop: kl {divergence:.4g}, {floor.seconds:.1f} s; {floors:.1f} floors", flush=True)


if __name__ == "__main__":
    main()
