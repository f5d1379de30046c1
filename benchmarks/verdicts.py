"""Count the wrong verdicts of `compare` on clean and faulty copies of seeded random graphs.

    python benchmarks/verdicts.py --graphs 1000 --jobs 2
    python benchmarks/verdicts.py --only 17 42 --keep failures

tests/random_pairs.py defines the two groups. Any verdict on a clean copy that does not pass is an alarm, `inconclusive`
too. The exit code is 1 if a fault passes, over 5% of the faults are inconclusive, over 1% of the clean copies raise an
alarm, `compare` raises, or 1,000 graphs or more leave a group with fewer than 400 members.
"""

import argparse
import multiprocessing
import os
import sys
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))
import onnxruntime
from random_pairs import FORMS, answers, form_of, random_pair

MOST_INCONCLUSIVE, MOST_ALARMS = 0.05, 0.01
FULL_RUN, LEAST_MEMBERS = 1000, 400
COLUMNS = {
    "graphs": "graphs",
    "faulty": "faults",
    "false pass": "passed",
    "inconclusive": "inconclusive",
    "clean": "clean copies",
    "false alarm": "alarms",
    "crash": "exceptions",
    "invalid": "invalid copies left out",
}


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


def run(seed, options, isolated):
    """Returns one seed's counts, and its answers."""
    try:
        pair = isolated(random_pair, seed)
    except BrokenProcessPool:
        print(f"left out: seed {seed}, on which plain ONNX Runtime or a converter crashes", flush=True)
        return Counter(graphs=1, invalid=1), []
    if options.keep:
        pair.save(options.keep / str(seed))
    found = [] if options.truth_only else isolated(answers, pair)
    counts = Counter(graphs=1, invalid=pair.invalid)
    counts.update(kind for kind, copy in pair.copies.items() if copy.in_group)
    counts.update(answer.mistake for answer in found if answer.mistake)
    return counts, found


def missed_bounds(total):
    bounds = {
        "a fault passed": total["false pass"],
        "too many faults are inconclusive": total["inconclusive"] > MOST_INCONCLUSIVE * total["faulty"],
        "too many clean copies raise an alarm": total["false alarm"] > MOST_ALARMS * total["clean"],
        "compare raised an exception": total["crash"],
        "a group is too small": total["graphs"] >= FULL_RUN and min(total["clean"], total["faulty"]) < LEAST_MEMBERS,
    }
    return [bound for bound, is_missed in bounds.items() if is_missed]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--graphs", type=int, default=FULL_RUN, help="the number of seeds, before --forms picks")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="run these, and print right answers too")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write each seed's models and inputs to DIR/SEED")
    parser.add_argument("--truth-only", action="store_true", help="count the groups, and compare nothing")
    options = parser.parse_args()
    seeds = options.only or range(options.seed, options.seed + options.graphs)
    seeds = [seed for seed in seeds if form_of(seed) in options.forms]
    rows = {form: Counter() for form in (*options.forms, "all")}
    with ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(partial(run, options=options, isolated=Isolated()), seeds)
        for seed, (counts, found) in zip(seeds, results, strict=True):
            rows[form_of(seed)] += counts
            rows["all"] += counts
            for answer in found:
                if answer.mistake or options.only:
                    print(answer, flush=True)
    shown = ["graphs", "faulty", "clean", "invalid"] if options.truth_only else list(COLUMNS)
    print(f"\n| form | {' | '.join(COLUMNS[key] for key in shown)} |\n|---|{'---|' * len(shown)}")
    for form, counts in rows.items():
        print(f"| {form} | {' | '.join(str(counts[key]) for key in shown)} |")
    sys.exit("; ".join(missed_bounds(rows["all"])) or None)


if __name__ == "__main__":
    main()
