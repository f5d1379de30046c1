"""Count the wrong verdicts of `compare` on healthy and harmful copies of seeded random graphs.

    python benchmarks/verdicts.py
    python benchmarks/verdicts.py --full --seed 50000 --jobs 2
    python benchmarks/verdicts.py --only 17 42 --keep failures

tests/harm.py defines the two groups by a measure that the judge does not share, and tests/random_pairs.py draws the
copies. A harmful copy passes if `compare` exits 0. Any other exit on a healthy copy is an alarm, `inconclusive` too.
The exit code is 1 if a harmful copy passes, over 5% of them are inconclusive, over 1% of the healthy copies raise an
alarm, `compare` raises, no copy falls into a group, or a full run leaves a group with fewer than 500 members.
"""

import multiprocessing
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

from harness import expect, parser_for, run

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import onnxruntime
from random_pairs import FORMS, answers, form_of, random_pair

MOST_ALARMS, LEAST_MEMBERS = 0.01, 500
MOST_INCONCLUSIVE = 0.05  # or a judge that never decided would let no harmful copy pass
SHORT_RUN, FULL_RUN = 40, 560  # over nine seeds in ten give a healthy copy, and more give a harmful one
COLUMNS = {
    "graphs": "graphs",
    "harmful": "harmful",
    "lossy": "of which nothing planted",
    "false pass": "passed",
    "inconclusive": "inconclusive",
    "healthy": "healthy",
    "false alarm": "alarms",
    "crash": "exceptions",
    "invalid": "invalid copies left out",
}
TRUTH_COLUMNS = ("graphs", "harmful", "lossy", "healthy", "invalid")
WITH_REQUIREMENT, WITHOUT_INPUTS = "of all, with `--require`", "of all, without inputs"


class Isolated(threading.local):
    """Calls functions in a process for each thread, and replaces a process that dies."""

    pool = None

    def __call__(self, function, *arguments):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), silence)
        try:
            return self.pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self.pool = None
            raise


def silence():
    onnxruntime.set_default_logger_severity(4)  # the converters log each faulty model that they reject


def answered(seed, options, isolated):
    """Returns one seed's pair, or None, and its answers."""
    try:
        pair = isolated(random_pair, seed)
    except BrokenProcessPool:
        print(f"left out: seed {seed}, on which plain ONNX Runtime or a converter crashes", flush=True)
        return None, []
    if options.keep:
        pair.save(options.keep / str(seed))
    return pair, [] if options.truth_only else isolated(answers, pair, options.diagnosis_time)


def count(rows, pair, found):
    """Adds a pair's copies and its wrong answers to the table's rows."""
    mistakes = {answer.kind: answer.mistake for answer in found}
    for row in (pair.form, "all"):
        rows[row].update(graphs=1, invalid=pair.invalid)
    for kind, each in pair.copies.items():
        if each.group:
            belongs = {WITH_REQUIREMENT: each.require, WITHOUT_INPUTS: not each.has_inputs}
            subsets = [subset for subset, is_member in belongs.items() if is_member]
            for row in (pair.form, "all", *subsets):
                rows[row].update([each.group, kind, mistakes.get(kind)])


def expect_bounds(total, is_full):
    bounds = {
        "nothing was measured": not (total["healthy"] or total["harmful"]),
        "a harmful copy passed": total["false pass"],
        "too many harmful copies are inconclusive": total["inconclusive"] > MOST_INCONCLUSIVE * total["harmful"],
        "too many healthy copies raise an alarm": total["false alarm"] > MOST_ALARMS * total["healthy"],
        "compare raised an exception": total["crash"],
        "a group is too small": is_full and min(total["healthy"], total["harmful"]) < LEAST_MEMBERS,
    }
    for reason, is_missed in bounds.items():
        expect(not is_missed, reason)


def print_table(rows, shown):
    print(f"\n| form | {' | '.join(COLUMNS[key] for key in shown)} |\n|---|{'---|' * len(shown)}")
    for name, counts in rows.items():
        is_subset = name in (WITH_REQUIREMENT, WITHOUT_INPUTS)
        cells = ["" if is_subset and key in ("graphs", "invalid") else str(counts[key]) for key in shown]
        print(f"| {name} | {' | '.join(cells)} |")


def parse_options():
    parser = parser_for(__doc__)
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--graphs", type=int, default=SHORT_RUN, help="the number of seeds, before --forms picks")
    size.add_argument("--full", action="store_true", help=f"{FULL_RUN} seeds, which fill both groups")
    size.add_argument("--only", type=int, nargs="+", metavar="SEED", help="run these, and print right answers too")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write the models, inputs and replay.sh to DIR/SEED")
    parser.add_argument("--diagnosis-time", type=float, default=0, metavar="SECONDS", help="for each failure's cause")
    parser.add_argument("--truth-only", action="store_true", help="count the groups, and compare nothing")
    return parser.parse_args()


def main():
    options, start = parse_options(), time.monotonic()
    seeds = options.only or range(options.seed, options.seed + (FULL_RUN if options.full else options.graphs))
    seeds = [seed for seed in seeds if form_of(seed) in options.forms]
    rows = {name: Counter() for name in (*options.forms, "all", WITH_REQUIREMENT, WITHOUT_INPUTS)}
    with ThreadPoolExecutor(options.jobs) as pool:
        for pair, found in pool.map(partial(answered, options=options, isolated=Isolated()), seeds):
            if pair:
                count(rows, pair, found)
            for answer in found:
                if answer.mistake or options.only:
                    print(answer, flush=True)
    print_table(rows, TRUTH_COLUMNS if options.truth_only else COLUMNS)
    print(f"\n{len(seeds)} seeds in {time.monotonic() - start:.0f} s")
    expect_bounds(rows["all"], options.full)


if __name__ == "__main__":
    run(main)
