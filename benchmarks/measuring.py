"""Whole commands, start-up included: their time, and the peak memory of all their processes together."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PROGRAMS = Path(sys.executable).parent
_is_watching = False


@dataclass
class Cost:
    seconds: float = 0.0
    megabytes: float = 0.0
    output: str = ""

    def __add__(self, later):
        return Cost(self.seconds + later.seconds, max(self.megabytes, later.megabytes), later.output)


@contextmanager
def watching():
    """Reading the memory slows a command by a fifth or more, so times are taken in other runs."""
    global _is_watching
    _is_watching = True
    try:
        yield
    finally:
        _is_watching = False


def command(folder, program, *arguments):
    """Run a program. Its memory, the sum of its processes' proportional set sizes, is read only inside `watching`."""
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
        return Cost(seconds, peak / 1e6, log.read())


def in_turn(contenders, rounds, memory_of=()):
    """Each contender gives its cost and a word on its answer. Returns the median times, and some peaks of memory."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contend in contenders.items():
            cost, answer = contend()
            seconds[name].append(cost.seconds)
            print(f"  {name}: {cost.seconds:.2f} s; {answer}", flush=True)
    with watching():
        peaks = {name: contenders[name]()[0].megabytes for name in memory_of if name in contenders}
    return {name: Cost(statistics.median(found) if found else 0, peaks.get(name, 0)) for name, found in seconds.items()}
