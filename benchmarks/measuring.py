"""Whole commands, start-up included: their time, and the peak memory of all their processes together."""

import statistics
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PROGRAMS = Path(sys.executable).parent


@dataclass
class Cost:
    seconds: float = 0.0
    megabytes: float = 0.0
    output: str = ""

    def __add__(self, later):
        return Cost(self.seconds + later.seconds, max(self.megabytes, later.megabytes), later.output)


def command(folder, program, *arguments):
    """Memory is the sum of resident sets, so a page that two processes share counts twice."""
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([PROGRAMS / program, *map(str, arguments)], cwd=folder, stdout=log, stderr=log)
        while True:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            with suppress(psutil.TimeoutExpired):
                process.wait(0.03)
                break
        seconds = time.perf_counter() - start
        log.seek(0)
        return Cost(seconds, peak / 1e6, log.read())


def in_turn(contenders, rounds):
    """Each contender gives its cost and a word on its answer. Returns the median time and the highest peak."""
    costs = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contend in contenders.items():
            cost, answer = contend()
            costs[name].append(cost)
            print(f"  {name}: {cost.seconds:.2f} s, {cost.megabytes:,.0f} MB; {answer}", flush=True)
    return {
        name: Cost(statistics.median(each.seconds for each in found), max(each.megabytes for each in found))
        for name, found in costs.items()
    }
