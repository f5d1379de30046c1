"""Plant faults at random nodes of published models, and count how many `compare` puts first.

    python benchmarks/faults.py --models minilm resnet50 --faults 50 --seed 1

A fault is *large* if it moves an output by more than 1e-4 of its scale and ten times the clean twin's difference.
It is *found* if the first finding names the planted node, among at most four of the candidate's.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from published import MODELS
from variants import twin

import onnxparity

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from planting import KINDS, plant
from rewrites import REWRITES, rename

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
MOST_NODES = 4
# In float16, tokens 16 apart fall into another of T5's position buckets, so that twin is not clean.
UNFIT_FOR_FLOAT16 = ("t5",)


def outputs_of(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def check_validity(path, rewrite):
    if rewrite != "fused":  # the checker does not know ONNX Runtime's own operators
        onnx.checker.check_model(path, full_check=True)


def difference(expected, actual):
    """The largest error, as a share of the output's largest value."""
    with np.errstate(all="ignore"):
        shares = [
            np.abs(one - other).max() / np.abs(one).max() if one.shape == other.shape else np.inf
            for one, other in zip(expected, actual, strict=True)
        ]
    return float(np.nan_to_num(np.max(shares), nan=np.inf, posinf=np.inf))


class Bench:
    def __init__(self, published, seed, folder):
        self.published, self.seed, self.path = published, seed, Path(folder) / "candidate.onnx"
        self.inputs = published.inputs(np.random.default_rng(seed))
        self.expected = outputs_of(published.path(), self.inputs)
        self.twin_difference = {}
        for rewrite in (name for name in REWRITES if not ("float16" in name and published.name in UNFIT_FOR_FLOAT16)):
            try:
                check_validity(twin(published, rewrite), rewrite)
                actual = outputs_of(twin(published, rewrite), self.inputs)
            except Exception as error:  # the tool's own fault, so this is no clean twin
                print(f"{published.name}: {rewrite} gives no valid model: {str(error)[:100]}")
            else:
                self.twin_difference[rewrite] = difference(self.expected, actual)

    def clean(self, rewrite, renamed):
        model = onnx.load(twin(self.published, rewrite))
        if renamed:
            rename(model, np.random.default_rng(self.seed))
        onnx.save(model, self.path)
        row, result = self.compare("quick")
        return row | {"rewrite": rewrite, "renamed": renamed, "kind": "clean", "right": result.ok}

    def plant(self, number):
        """Writes the candidate, and describes its fault."""
        rng = np.random.default_rng([self.seed, number])
        kind = [*KINDS, "two"][number % (len(KINDS) + 1)]
        for _ in range(30):  # a fault that stops the model from running is too easy
            rewrite, renamed = str(rng.choice(list(self.twin_difference))), bool(rng.integers(2))
            model = onnx.load(twin(self.published, rewrite))
            if renamed:
                rename(model, rng)
            planted = {}
            for each in rng.choice(list(KINDS), 2) if kind == "two" else [kind]:
                planted.update(filter(None, [plant(model, str(each), rng, planted)]))
            if len(planted) == 1 + (kind == "two") and (moved := self.effect(model, rewrite)) is not None:
                break
        else:
            return None
        nodes = [model.graph.node[index] for index in planted]
        labels = [node.name or f"{node.op_type}:{node.output[0]}" for node in nodes]
        return {
            "number": number,
            "rewrite": rewrite,
            "renamed": renamed,
            "kind": kind,
            "planted": dict(zip(labels, planted.values(), strict=True)),
            "moved": moved,
            "large": moved > max(1e-4, 10 * self.twin_difference[rewrite]),
        }

    def faulty(self, number):
        if not (fault := self.plant(number)):
            return None
        row, result = self.compare("none")
        labels, named = set(fault["planted"]), [finding.candidate_nodes for finding in result.findings]
        is_right = bool(named) and not labels.isdisjoint(named[0]) and len(named[0]) <= MOST_NODES
        return row | fault | {"right": is_right, "spurious": sum(map(labels.isdisjoint, named))}

    def effect(self, model, rewrite):
        onnx.save(model, self.path)
        try:
            check_validity(self.path, rewrite)
            return difference(self.expected, outputs_of(self.path, self.inputs))
        except Exception:
            return None

    def compare(self, search):
        start = time.perf_counter()
        result = onnxparity.compare(self.published.path(), self.path, self.inputs, search=search, seed=self.seed)
        findings = [(finding.cause, finding.candidate_nodes[:6]) for finding in result.findings]
        seconds = round(time.perf_counter() - start, 1)
        return {
            "model": self.published.name,
            "verdict": result.verdict,
            "findings": findings,
            "seconds": seconds,
        }, result


def share(rows):
    return f"{sum(row['right'] for row in rows)}/{len(rows)}"


def summarize(rows):
    print("\n| model | clean twins, no alarm | large faults found | small faults found | spurious findings |")
    print("|---|---|---|---|---|")
    for model in [*dict.fromkeys(row["model"] for row in rows), "all"]:
        own = [row for row in rows if model in (row["model"], "all")]
        faults = [row for row in own if row["kind"] != "clean"]
        groups = (
            [row for row in own if row["kind"] == "clean"],
            [row for row in faults if row["large"]],
            [row for row in faults if not row["large"]],
        )
        print(f"| {model} | {' | '.join(map(share, groups))} | {sum(row['spurious'] for row in faults)} |")
    for key in ("kind", "rewrite"):
        large = [row for row in rows if row.get("large")]
        print(
            f"large, by {key}:",
            {
                value: share([row for row in large if row[key] == value])
                for value in sorted({row[key] for row in large})
            },
        )
    print("causes:", dict(Counter(row["findings"][0][0] for row in rows if row["findings"])))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--faults", type=int, default=48, help="for each model")
    parser.add_argument("--only", type=int, nargs="+", help="run just the faults of these numbers")
    parser.add_argument("--no-twins", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = []
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(MODELS[name], options.seed, folder)
            twins = [] if options.only or options.no_twins else list(bench.twin_difference)
            jobs = [(bench.clean, rewrite, index % 2 == 0) for index, rewrite in enumerate(twins)]
            for job, *arguments in jobs + [(bench.faulty, number) for number in options.only or range(options.faults)]:
                if row := job(*arguments):
                    rows.append(row)
                    print(
                        "ok  " if row["right"] else "MISS" if row.get("large", True) else "slip",
                        json.dumps(row),
                        flush=True,
                    )
    summarize(rows)


if __name__ == "__main__":
    main()
