"""Published float models: clean copies must pass, and planted faults must be located, reproduced and repaired.

    python benchmarks/faults.py --models minilm resnet50 --faults 50 --seed 1
    python benchmarks/faults.py --parts repairs runtimes

planted   Clean twins, and faults at random nodes. A fault is *large* if it moves an output by more than 1e-4 of its
          scale and ten times the clean twin's difference. It is *found* if the first finding names the planted node,
          among at most four of the candidate's.
repairs   `--repro` and `--fix` on the large ones among the same faults.
runtimes  Each model against itself: optimizations on against off, on OpenVINO, and under `check`.

The exit code is 1 if a clean pair raises an alarm, or a large fault is not found, reproduced or repaired.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
import onnx
from harness import difference, expect, expect_all, is_located, mark, outputs_of, parser_for, run, share
from published import MODELS, twin

import onnxparity

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from planting import KINDS, plant
from rewrites import REWRITES, rename

# docs/benchmarks.md records one larger reproduction, for swapped operands of a Concat, and no other miss here.
KNOWN_LARGE_REPRODUCTIONS = Fraction(1, 22)
MOST_GROWTH = 4  # in nodes, from the candidate to the fixed model
# In float16, tokens 16 apart fall into another of T5's position buckets, so that twin is not clean.
UNFIT_FOR_FLOAT16 = ("t5",)
WITHOUT_US = "import runpy, sys; sys.modules['onnxparity'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"


def check_validity(path, rewrite):
    if rewrite != "fused":  # the checker does not know ONNX Runtime's own operators
        onnx.checker.check_model(path, full_check=True)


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
            kinds = rng.choice(list(KINDS), 2) if kind == "two" else [kind]
            for each in kinds:
                planted.update(filter(None, [plant(model, str(each), rng, planted)]))
            if len(planted) == len(kinds) and (moved := self.effect(model, rewrite)) is not None:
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
        is_right = bool(named) and is_located(labels, named[0])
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


def planted(options, folder):
    rows = []
    for name in options.models:
        bench = Bench(MODELS[name], options.seed, folder)
        twins = [] if options.only or options.no_twins else list(bench.twin_difference)
        jobs = [(bench.clean, rewrite, index % 2 == 0) for index, rewrite in enumerate(twins)]
        for job, *arguments in jobs + [(bench.faulty, number) for number in options.only or range(options.faults)]:
            if row := job(*arguments):
                rows.append(row)
                print(mark(row["right"], row.get("large", True)), json.dumps(row), flush=True)
    summarize(rows)
    if options.only or options.faults:
        expect(any(row["kind"] != "clean" for row in rows), "no fault could be planted")
    expect_all((row["right"] for row in rows if row["kind"] == "clean"), "clean twins raise an alarm")
    expect_all((row["right"] for row in rows if row.get("large")), "large faults are missed")


def nodes_in(path):
    return sum(node.op_type != "Constant" for node in onnx.load(path, load_external_data=False).graph.node)


def repaired(bench, number, folder):
    if not (fault := bench.plant(number)) or not fault["large"]:
        return None
    repro, fixed = folder / f"repro-{number}", folder / "fixed.onnx"
    result = onnxparity.compare(bench.published.path(), bench.path, bench.inputs, repro=repro, fix=fixed)
    row = {"model": bench.published.name, **fault, "reproduces": False, "fixed": False, "fix": result.fix.summary}
    if result.repro.path:
        done = subprocess.run([sys.executable, "-c", WITHOUT_US, repro / "repro.py"], capture_output=True)
        sizes = [nodes_in(path) for path in sorted(repro.glob("*.onnx"))]
        # The fault is one node of the candidate, and whatever that node was fused from in the reference.
        most = [4, 3 + max(len(result.findings[0].reference_nodes), 1)]
        # Python also exits 1 when a script raises.
        row |= {"reproduces": done.returncode == 1 and b"Traceback" not in done.stderr, "sizes": sizes}
        row["small"] = len(sizes) == 2 and all(size <= bound for size, bound in zip(sizes, most, strict=True))
    if result.fix.path:
        unseen = bench.published.inputs(np.random.default_rng(bench.seed + 1000))
        error = difference(outputs_of(bench.published.path(), unseen), outputs_of(fixed, unseen))
        row["fixed"] = error <= max(1e-4, 10 * bench.twin_difference[fault["rewrite"]])
        row["growth"] = nodes_in(fixed) - nodes_in(bench.path)
    return row


def repairs(options, folder):
    rows = []
    for name in options.models:
        bench = Bench(MODELS[name], options.seed, folder)
        for number in options.only or range(options.faults):
            if row := repaired(bench, number, folder):
                rows.append(row)
                print(json.dumps(row), flush=True)
    marks = {key: sum(bool(row.get(key)) for row in rows) for key in ("reproduces", "small", "fixed")}
    close = [abs(row["growth"]) <= MOST_GROWTH for row in rows if row["fixed"]]
    print(f"of {len(rows)} large faults: {marks}; {sum(close)} fixed within four nodes of the candidate's size")
    expect(rows, "no large fault was planted, so no repair was measured")
    expect_all((row["reproduces"] for row in rows), "faults are not reproduced")
    small = [row["small"] for row in rows if row["reproduces"]]
    expect_all(small, "reproductions are too large", KNOWN_LARGE_REPRODUCTIONS)
    expect_all((row["fixed"] for row in rows), "faults are not repaired")
    expect_all(close, "fixed models are far from the candidate's size")


def runtimes(options, folder):
    print("| model | optimizations on against off | OpenVINO | `check` | batch checked |\n|---|---|---|---|---|")
    for name in options.models:
        path, inputs = MODELS[name].path(), MODELS[name].inputs(np.random.default_rng(0))
        cells = []
        for title, job, sides in (
            ("without optimizations", onnxparity.compare, (f"{path}@ort:opt=none", path)),
            ("on OpenVINO", onnxparity.compare, (path, f"{path}@openvino")),
            ("under `check`", onnxparity.check, (path,)),
        ):
            start = time.perf_counter()
            result = job(*sides, inputs)
            cells.append(f"{result.verdict}, {time.perf_counter() - start:.0f} s")
            expect(result.ok, f"{name} is {result.verdict} {title}")
            if not result.ok:
                print(result, flush=True)
        print(f"| {name} | {' | '.join(cells)} | {'batch independence' in result.coverage.checks} |", flush=True)


def main():
    parts = {part.__name__: part for part in (planted, repairs, runtimes)}
    parser = parser_for(__doc__, parts, ["planted"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["minilm", "resnet50"])
    parser.add_argument("--faults", type=int, default=12, help="for each model")
    parser.add_argument("--only", type=int, nargs="+", help="run just the faults of these numbers")
    parser.add_argument("--no-twins", action="store_true")
    parser.add_argument("--seed", type=int, default=0, help="of the faults and their inputs")
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](options, Path(folder))


if __name__ == "__main__":
    run(main)
