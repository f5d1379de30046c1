"""What the benchmarks share: how one fails, how a command is run and timed, and what plain ONNX Runtime says."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

# ONNX Runtime reads this as it is imported, so the benchmarks import it only after this module.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

PROGRAMS = Path(sys.executable).parent
MOST_NODES = 4  # a finding that names more has not located a fault
VERDICT_CODES = (0, 1, 3)  # 2 is bad usage, or a bug in onnxparity
FLOOR = """
import sys, pathlib, numpy, onnxruntime
for session in map(onnxruntime.InferenceSession, sys.argv[1:3]):
    for path in pathlib.Path(sys.argv[3]).iterdir():
        session.run(None, dict(numpy.load(path)))
"""
_expectations = []
_is_watching = False


# Failing


class CannotGoOnError(Exception):
    """A failure that leaves nothing more to measure."""


def expect(holds, otherwise):
    """Unless this holds, the benchmark goes on, and fails at its end for the reason given."""
    _expectations.append((bool(holds), otherwise))


def expect_all(outcomes, otherwise, known_misses=0):
    """Expect true outcomes, but for a known share of misses. That is rounded up, but never excuses every outcome."""
    if outcomes := list(outcomes):
        misses = sum(not outcome for outcome in outcomes)
        allowed = min(math.ceil(known_misses * len(outcomes)), len(outcomes) - 1)
        expect(misses <= allowed, f"{misses} of {len(outcomes)} {otherwise} (at most {allowed} may)")


def run(main):
    """Run a benchmark. Exit 1, with a line for each reason, if it raises, misses an expectation or tests none."""
    try:
        main()
    except CannotGoOnError as error:
        expect(False, str(error))
    except Exception as error:
        traceback.print_exc()
        expect(False, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    expect(_expectations, "nothing was measured")
    reasons = dict.fromkeys(reason for holds, reason in _expectations if not holds)
    sys.exit("\n".join(f"FAILED: {reason}" for reason in reasons) or None)


# Options and scores


def parser_for(description, parts=(), default=()):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if parts:
        parser.add_argument("--parts", nargs="+", choices=parts, default=default, help=f"default: {' '.join(default)}")
    return parser


def is_located(planted, named):
    """Whether a finding's nodes are few, and one of the planted ones is among them."""
    return len(named) <= MOST_NODES and not set(planted).isdisjoint(named)


def share(rows):
    return f"{sum(row['right'] for row in rows)}/{len(rows)}"


def mark(is_right, matters=True):
    """The first word of a case's line."""
    if is_right:
        return "ok  "
    return "MISS" if matters else "slip"


# Plain ONNX Runtime


def outputs_of(model, inputs, *, optimize=True):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options).run(None, inputs)


def difference(expected, actual):
    """The largest error, as a share of the output's largest value."""
    with np.errstate(all="ignore"):
        shares = [
            np.abs(one - other).max() / np.abs(one).max() if one.shape == other.shape else np.inf
            for one, other in zip(expected, actual, strict=True)
        ]
    return float(np.nan_to_num(np.max(shares), nan=np.inf, posinf=np.inf))


# Whole commands, start-up included


@dataclass
class Cost:
    seconds: float = 0.0
    megabytes: float = 0.0
    output: str = ""
    exit_code: int = 0

    def __add__(self, later):
        return Cost(self.seconds + later.seconds, max(self.megabytes, later.megabytes), later.output, later.exit_code)


@contextmanager
def watching():
    """Reading the memory slows a command by a fifth or more, so times are taken in other runs."""
    global _is_watching
    _is_watching = True
    try:
        yield
    finally:
        _is_watching = False


def command(folder, program, *arguments, exits=(0,)):
    """Run a program, and stop the benchmark on an exit code that is not in `exits`, or a traceback of onnxparity's.

    Its memory, the sum of its processes' proportional set sizes, is read only inside `watching`.
    """
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen([PROGRAMS / program, *map(str, arguments)], cwd=folder, stdout=log, stderr=log)
        while _is_watching and process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = (parent := psutil.Process(process.pid)), *parent.children(recursive=True)
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.01)
        process.wait()
        seconds = time.perf_counter() - start
        log.seek(0)
        cost = Cost(seconds, peak / 1e6, log.read(), process.returncode)
    has_traceback = program == "onnxparity" and "Traceback (most recent call last)" in cost.output
    if has_traceback or cost.exit_code not in exits:
        print(cost.output[-4000:], file=sys.stderr)
        how = "gives a traceback" if has_traceback else f"exits {cost.exit_code}"
        last_line = cost.output.strip().rpartition("\n")[2]
        raise CannotGoOnError(f"`{program} {arguments[0]}` {how}: {last_line[:200]}")
    return cost


def compare_command(folder, reference, candidate, *options):
    """Run `onnxparity compare`, and give its cost and its JSON report."""
    path = Path(folder, "report.json")
    path.unlink(missing_ok=True)  # or an earlier command's report could stand in for this one's
    cost = command(
        folder, "onnxparity", "compare", reference, candidate, *options, "--json", path.name, exits=VERDICT_CODES
    )
    if not path.exists():
        raise CannotGoOnError(f"`onnxparity compare` wrote no report: {' '.join(cost.output.split())[-200:]}")
    return cost, json.loads(path.read_text())


def floor(folder, reference, candidate, inputs):
    """The cost of a process that loads two ONNX files, and runs each once on a folder of samples."""
    return command(folder, "python", "-c", FLOOR, reference, candidate, inputs)


def polygraphy_marking_all(folder, reference, candidate, *options):
    """Polygraphy's comparison of every tensor of a faulty pair. The reference's stay in golden.json."""
    marked = ("--onnxrt", "--onnx-outputs", "mark", "all", *options)
    cost = command(folder, "polygraphy", "run", reference, *marked, "--save-outputs", "golden.json")
    cost += command(folder, "polygraphy", "run", candidate, *marked, "--load-outputs", "golden.json", exits=(0, 1))
    flagged = cost.output.count("FAILED | Output")
    expect(flagged, "Polygraphy flags no tensor, so its time is not that of a diagnosis")
    return cost, f"flags {flagged} tensors"


def in_turn(contenders, rounds, memory_of=()):
    """Each contender gives its cost and a word on its answer. Returns the median times, and some peaks of memory."""
    if rounds < 1 and not memory_of:
        raise CannotGoOnError("nothing was measured in no rounds")
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contend in contenders.items():
            cost, answer = contend()
            seconds[name].append(cost.seconds)
            print(f"  {name}: {cost.seconds:.2f} s; {answer}", flush=True)
    with watching():
        peaks = {name: contenders[name]()[0].megabytes for name in memory_of if name in contenders}
    return {name: Cost(statistics.median(found) if found else 0, peaks.get(name, 0)) for name, found in seconds.items()}
