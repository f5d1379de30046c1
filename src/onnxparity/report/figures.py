"""The geometry of the page's drawings. The template and the graph's script turn it into SVG."""

import math
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

from onnxparity.findings import Box, ErrorMap, Point, Range, RankReport

Place = tuple[float, float]

_SMALLEST, _LARGEST = 1e-300, 1e300
"""Beyond these, the powers of ten on an axis would not fit a float."""
_APART = 34
"""Between the axis and the line of errors that are no numbers, in SVG units."""


class Chart:
    """Errors on a logarithmic axis. An error of zero lies at its bottom. One that is no number has a line above it."""

    # In SVG units. The margins leave room for the axes' labels.
    width, height, left, top, bottom = 920, 250, 76, 16, 216

    def __init__(self, points: list[Point]) -> None:
        given = (figure for point in points for figure in (point.error, point.allowance, point.carried))
        figures = [figure for figure in given if figure and _SMALLEST < figure < _LARGEST]
        # The axis reaches past twice the largest figure. It spans 14 decades at most, or tiny errors would squash it.
        self._high = math.ceil(math.log10(max(figures, default=1)) + 0.3)
        self._low = max(math.floor(math.log10(min(figures, default=1e-8))) - 1, self._high - 14)
        has_failure = any(point.error is None for point in points)
        self._ceiling = self.top + _APART * has_failure
        self.first, self.last = points[0].position, points[-1].position
        self.dots = [(*self._at(point, point.error), point) for point in points]
        self.allowance = [self._at(point, point.allowance) for point in points]
        self.carried = [self._at(point, point.carried) for point in points if point.carried is not None]
        # Seven labelled powers at most, so that the labels stay apart.
        powers = range(self._high, self._low, -(1 + (self._high - self._low) // 7))
        self.ticks = [(self._y(10.0**power), f"1e{power}" if power else "1") for power in powers] + [(self.bottom, "0")]
        self.ticks += [(self.top, "no number")] if has_failure else []

    def _at(self, point: Point, figure: float | None) -> Place:
        along = (point.position - self.first + 0.5) / (abs(self.last - self.first) + 1)
        return round(self.left + along * (self.width - self.left - 8), 1), self._y(figure)

    def _y(self, figure: float | None) -> float:
        if figure is None or not figure < _LARGEST:
            return self.top
        along = (math.log10(max(figure, 10.0**self._low)) - self._low) / (self._high - self._low)
        return round(self.bottom - along * (self.bottom - self._ceiling), 1)


class Scatter:
    """A ranking's models by their time and their error. Both axes start at zero, so that lengths can be compared."""

    # In SVG units. It is small, so that its labels can be read on a phone.
    width, height, left, right, top, bottom = 420, 270, 52, 396, 26, 222

    def __init__(self, report: RankReport) -> None:
        errors = (each.quality and each.quality.metrics.get("error_to_spread") for each in report.candidates)
        rows = zip((report.reference, *report.candidates), (0.0, *errors), strict=True)
        known = [
            (number, row, 1000 * row.seconds, 100 * error)
            for number, (row, error) in enumerate(rows)
            if row.seconds and isinstance(error, float) and _SMALLEST < row.seconds < _LARGEST and 0 <= error < _LARGEST
        ]
        across = _round_steps(max((milliseconds for *_, milliseconds, _ in known), default=1))
        up = _round_steps(max((percent for *_, percent in known), default=1))

        def x(milliseconds: float) -> float:
            return round(self.left + milliseconds / across[-1] * (self.right - self.left), 1)

        def y(percent: float) -> float:
            return round(self.bottom - percent / up[-1] * (self.bottom - self.top), 1)

        self.x_ticks, self.y_ticks = (
            [(x(each), f"{each:g}") for each in across],
            [(y(each), f"{each:g}%") for each in up],
        )
        self.dots = [(x(time), y(error), number, row) for number, row, time, error in known]


def _round_steps(largest: float) -> list[float]:
    """Give up to six round numbers, from zero to past `largest`."""
    largest = largest if largest > _SMALLEST else 1
    power = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if 5 * power * factor >= largest)
    return [step * index for index in range(math.ceil(largest / step) + 1)]


@dataclass(frozen=True)
class Placed:
    """A box with its position in the drawing."""

    box: Box
    x: float
    y: float


class Drawing:
    """Boxes in rows, each one row below the last of those that it reads."""

    # In SVG units. `across` and `down` go from one box to the next, and leave room for the edges.
    box_width, box_height, across, down = 168, 40, 180, 62

    def __init__(self, boxes: list[Box]) -> None:
        depths: list[int] = []
        for box in boxes:
            depths.append(1 + max((depths[read] for read in box.reads if 0 <= read < len(depths)), default=-1))
        rows = defaultdict(list)
        for index, depth in enumerate(depths):
            rows[depth].append(index)
        self.width = self.across * max(2, *map(len, rows.values()))
        self.height = self.down * len(rows) - (self.down - self.box_height) + 4
        places = {
            index: Placed(
                boxes[index], self.width / 2 + self.across * (column - (len(row) - 1) / 2), 2 + depth * self.down
            )
            for depth, row in rows.items()
            for column, index in enumerate(row)
        }
        self.boxes = list(places.values())
        self.edges = [self._edge(places[read], end) for end in self.boxes for read in end.box.reads if read in places]

    def _edge(self, start: Placed, end: Placed) -> str:
        y = start.y + self.box_height
        bow = self.box_width * 0.75 * (end.y - start.y > self.down and start.x == end.x)  # round the boxes between
        return f"M{start.x},{y} C{start.x + bow},{y + 14} {end.x + bow},{end.y - 14} {end.x},{end.y}"


def cells(error_map: ErrorMap) -> list[tuple[int, int, int, int]]:
    """Give the error map's runs of one level, each as column, row, length and level."""
    runs = []
    for row, digits in enumerate(error_map.rows):
        column = 0
        for digit, run in groupby(digits):
            length = len(list(run))
            if digit in "123456789":
                runs.append((column, row, length, int(digit)))
            column += length
    return runs


class Bars:
    """A calibrated range and the one seen, on one linear axis that spans both. Each is a start and a length."""

    # In SVG units. A range that is next to nothing beside the other still shows, as a tick.
    width, tick = 200, 3

    def __init__(self, measured: Range) -> None:
        ranges = [sorted(map(_scaled_down, ends)) for ends in (measured.calibrated, measured.seen)]
        self._low, self._high = min(low for low, _ in ranges), max(high for _, high in ranges)
        self.calibrated, self.seen = (self._bar(*ends) for ends in ranges)

    def _bar(self, low: float, high: float) -> tuple[float, float]:
        start = self._x(low)
        return round(start, 1), round(self._x(high) - start + self.tick, 1)

    def _x(self, value: float) -> float:
        along = (value - self._low) / (self._high - self._low) if self._high > self._low else 0.5
        return along * (self.width - self.tick)


def _scaled_down(end: float) -> float:
    """Make a range's end finite, and halve it so that the distance between two ends is finite too."""
    return 0 if math.isnan(end) else max(-sys.float_info.max, min(end, sys.float_info.max)) / 2


def grid(reads: list[list[int]]) -> list[tuple[int, int]]:
    """Give each node of a graph a column and a row of its own. `reads` has, for each, the earlier ones it reads."""
    rows: list[int] = []
    readers = defaultdict(list)
    for node, sources in enumerate(reads):
        rows.append(1 + max((rows[source] for source in sources), default=-1))
        for source in sources:
            readers[source].append(node)
    # A side branch sinks to where it is used, or those of all layers would crowd the first rows.
    for node in sorted(readers, reverse=True):
        rows[node] = min(rows[reader] for reader in readers[node]) - 1
    columns = [0] * len(reads)

    def pull(node: int) -> float:
        return sum(columns[source] for source in reads[node]) / (len(reads[node]) or 1)

    for _, members in groupby(sorted(range(len(reads)), key=rows.__getitem__), rows.__getitem__):
        row = sorted(members, key=pull)  # in the order of what they read, so that few edges cross
        for column, node in enumerate(row, -((len(row) - 1) // 2)):
            columns[node] = column
    return list(zip(columns, rows, strict=True))
