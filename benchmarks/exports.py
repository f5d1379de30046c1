"""Published PyTorch models against their exports by both exporters: clean, and with a fault in a random module.

    python benchmarks/exports.py --models resnet50 bert gpt2 vit whisper --faults 4

A fault is planted in the module after the export. It is *found* if the first finding names that module, or one in it.
The exit code is 1 if an export fails, a clean one raises an alarm, or a fault is not found.
"""

import contextlib
import io
import time
import warnings

import numpy as np
import torch
import transformers
from harness import expect, expect_all, mark, parser_for, run
from published import CACHE, MODELS, exported, signal, tokens

import onnxparity


class Decoder(torch.nn.Module):
    """GPT-2 with its cache as flat tensors, which is the only form that either exporter takes."""

    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, input_ids, attention_mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(input_ids=input_ids, attention_mask=attention_mask, past_key_values=cache)
        return result.logits, *(tensor for layer in result.past_key_values for tensor in layer[:2])


def decoder(rng):
    slots = [f"{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]
    inputs = {"input_ids": rng.integers(0, 50257, (2, 4)), "attention_mask": np.ones((2, 7), np.int64)}
    inputs |= {f"past_key_values.{slot}": rng.standard_normal((2, 12, 3, 64), np.float32) for slot in slots}
    axes = [{0: "batch", 1: "sequence_length"}, {0: "batch", 1: "total_sequence_length"}]
    axes += [{0: "batch", 2: "past_sequence_length"}] * len(slots)
    return Decoder().eval(), inputs, ["logits", *(f"present.{slot}" for slot in slots)], axes


def encoder(published):
    def make(rng):
        inputs = published.inputs(rng)
        axes = [{0: "batch", 1: "length"} if value.ndim == 2 else {0: "batch"} for value in inputs.values()]
        return published.module(), inputs, ["output"], axes

    return make


BERT = exported("bert", "sentence-transformers/all-MiniLM-L6-v2", tokens(30522, 2, 128, "input_ids", "attention_mask"))
SUBJECTS = {
    "resnet50": encoder(MODELS["resnet50"]),
    "bert": encoder(BERT),
    "gpt2": decoder,
    "vit": encoder(exported("vit", "google/vit-base-patch16-224", signal("pixel_values", 1, 3, 224, 224))),
    "whisper": encoder(MODELS["whisper"]),
}


def export(path, module, inputs, outputs, axes, dynamo):
    # The dynamo exporter takes a size of 1 for a constant.
    example = [torch.from_numpy(np.repeat(value, 2 if len(value) == 1 else 1, 0)) for value in inputs.values()]
    options = {"dynamic_axes": dict(zip(inputs, axes, strict=True)), "opset_version": 17}
    if dynamo:
        options = {"dynamic_shapes": (*axes[:2], tuple(axes[2:])) if isinstance(module, Decoder) else (tuple(axes),)}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        return torch.onnx.export(
            module, tuple(example), path, dynamo=dynamo, input_names=list(inputs), output_names=outputs, **options
        )


@contextlib.contextmanager
def planted(module, rng):
    """A fault in one leaf module: other weights, another epsilon, or a result that is a little off."""
    kinds = ["weights", "result", "epsilon", "epsilon"] if hasattr(module, "eps") else ["weights", "result"]
    kind = str(rng.choice(kinds))
    if kind == "weights" and getattr(module, "weight", None) is not None:
        before = module.weight.detach().clone()
        module.weight.data += 0.05 * before.std() * torch.from_numpy(rng.standard_normal(before.shape, np.float32))
        yield kind
        module.weight.data = before
    elif kind == "epsilon":
        before, module.eps = module.eps, 1e-2
        yield kind
        module.eps = before
    else:
        with module.register_forward_hook(lambda _, __, result: result + 0.05 * torch.tanh(result)):
            yield "result"


def leaves_that_matter(module, inputs):
    """The leaf modules whose result the first output depends on."""
    results = {}
    with contextlib.ExitStack() as hooks:
        for path, leaf in module.named_modules():
            if not list(leaf.children()) and not isinstance(leaf, torch.nn.Dropout | torch.nn.Identity):
                hooks.enter_context(
                    leaf.register_forward_hook(lambda _, __, result, path=path: results.update({path: result}))
                )
        output = module(*map(torch.from_numpy, inputs.values()))
    results = {path: result for path, result in results.items() if torch.is_tensor(result) and result.requires_grad}
    gradients = torch.autograd.grad(
        (output[0] if isinstance(output, tuple) else output).sum(), list(results.values()), allow_unused=True
    )
    return [path for path, gradient in zip(results, gradients, strict=True) if gradient is not None]


def measure(name, dynamo, faults, rng):
    module, inputs, outputs, axes = SUBJECTS[name](rng)
    exporter = "dynamo" if dynamo else "legacy"
    path, title = CACHE / f"{name}.{exporter}.onnx", f"the {exporter} export of {name}"
    try:
        if not path.exists():
            export(path, module, inputs, outputs, axes, dynamo)
    except Exception as error:
        expect(False, f"{title} fails: {str(error)[:200]!r}")
        return "cannot export | | "
    clean = onnxparity.compare(module, path, inputs, steps=4 if name == "gpt2" else 1)
    expect(clean.ok, f"{title} is {clean.verdict} with no fault in it")
    if not clean.ok:
        print(clean, flush=True)
    found, start = [], time.perf_counter()
    for target in map(str, rng.choice(leaves_that_matter(module, inputs), faults)):
        with planted(module.get_submodule(target), rng) as kind:
            result = onnxparity.compare(module, path, inputs, search="none")
        named = [(finding.module, finding.cause) for finding in result.findings]
        is_found = bool(named) and f"{named[0][0]}.".startswith(f"{target}.")
        found.append(is_found)
        print(mark(is_found), name, target, kind, result.verdict, named, flush=True)
    expect_all(found, f"faults are missed against {title}")
    return f"{clean.verdict} | {sum(found)}/{faults} | {(time.perf_counter() - start) / max(faults, 1):.1f} s"


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=["resnet50", "bert"])
    parser.add_argument("--faults", type=int, default=2, help="for each model and exporter")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = ["| model | exporter | clean | faults found | time for each |", "|---|---|---|---|---|"]
    for name in options.models:
        for dynamo in (False, True):
            cells = measure(name, dynamo, options.faults, np.random.default_rng([options.seed, dynamo, *name.encode()]))
            rows.append(f"| {name} | {'dynamo' if dynamo else 'legacy'} | {cells} |")
            print(rows[-1], flush=True)
    print("", *rows, sep="\n")


if __name__ == "__main__":
    run(main)
