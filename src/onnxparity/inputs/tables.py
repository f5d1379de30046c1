"""Tables as inputs: CSV and Parquet files and DataFrames, bound to a model's inputs by the names of their columns."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxparity.errors import UsageError
from onnxparity.formats.estimator import converted_name
from onnxparity.limits import MAX_TABLE_BYTES
from onnxparity.tensors.files import check_readable, read_text
from onnxparity.tensors.values import Array, Spec, Values, cast, is_float, is_text, signature
from onnxparity.wording import count, excerpt, one_line, quoted

SUFFIXES = (".csv", ".tsv", ".parquet")
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None")
_TRUTHS = {"true": "1", "false": "0"}
_NUMBER = r"(?i)[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+)?(?:[{mark}]\d*)?(?<=[\d.])(?:e[-+]?\d+)?|inf)"
_GROUPS = {".": ",' \u00a0\u202f", ",": ".' \u00a0\u202f"}
"""For each decimal mark, what spreadsheets put between the thousands."""
_MOST_TITLE_LINES = 5


def is_table(source: object) -> bool:
    return hasattr(source, "columns") and hasattr(source, "iloc")


def names_a_table(source: object) -> bool:
    return Path(source).suffix.lower() in SUFFIXES if isinstance(source, str | os.PathLike) else is_table(source)


@dataclass
class Tables:
    """Makes samples from tables."""

    wanted: dict[str, Spec]
    columns: list[str] | None = None
    """Those that a side was fitted on, in its order."""
    keeps_float64: bool = False
    """Whether numbers stay float64, as an estimator's user has them, though the other side takes float32."""
    notes: list[str] = field(default_factory=list)
    coded: Mapping[str, list[str]] = field(default_factory=dict)
    """For each column of text that a side turns into numbers by itself, the texts in the order of their codes."""
    batch_size: int | None = None
    """The rows of one sample, unless the model fixes that. By default all."""

    def in_file(self, path: Path) -> list[Values]:
        check_readable(path)
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise UsageError(
                f"{path} is larger than {MAX_TABLE_BYTES >> 30} GB, the limit for a table: take fewer rows"
            )
        text = None if path.suffix.lower() == ".parquet" else _text_of(path)
        try:
            import pandas as pd

            return self.samples(pd.read_parquet(path)) if text is None else self._in_text(text)
        except ImportError as error:
            raise UsageError(f'{path} is a table, which needs more: pip install "onnxparity[tables]"') from error
        except UsageError as error:
            raise UsageError(f"{path}: {error}{_blamed_title(text)}") from None
        except (ValueError, OSError) as error:
            raise UsageError(f"cannot read {path} as a table: {one_line(error)}{_blamed_title(text)}") from error

    def _in_text(self, text: str) -> list[Values]:
        frame, marks = _cells(text)
        self._check_header(frame)
        # Spreadsheets write out the empty rows that were once formatted. In one column, a gap is a missing value.
        is_filled = (frame != "").any(axis=1).to_numpy()
        is_inside = np.maximum.accumulate(is_filled[::-1])[::-1]
        if len(frame.columns) > 1 and (gaps := int((is_inside & ~is_filled).sum())):
            self.notes.append(empty_rows(gaps))
        return self.samples(frame[is_filled if len(frame.columns) > 1 else is_inside], marks)

    def _check_header(self, frame: Any) -> None:
        """Refuse a first line that is a row of data. Where that cannot be told, say how the line was taken."""
        cells = frame.columns.to_series()
        names = [name for name in cells.str.strip() if name]
        if set(map(_plain, names)) & set(map(_plain, [*self.wanted, *(self.columns or ())])):
            return
        is_numbered = len(names) > 1 and names == [*map(str, range(len(names)))]  # as pandas heads a plain array
        if _readings(cells) and not is_numbered:
            raise UsageError("it has no header, as its first line holds only numbers: add one that names the columns")
        takes_text = any(spec.dtype is not None and is_text(spec.dtype) for spec in self.wanted.values())
        if is_numbered or takes_text:
            self.notes.append(FIRST_LINE_IS_HEADER)

    def samples(self, frame: Any, marks: str = ".") -> list[Values]:
        """Make one sample of all rows, or as many as the model's fixed batch size calls for.

        `marks` are the decimal marks that numbers in text may have, the likelier one first.
        """
        if not len(frame):
            raise UsageError("the table has no rows")
        frame = frame.rename(columns=lambda name: str(name).strip())
        sources = self._sources(list(frame.columns))
        used = [column for columns in sources.values() for column in columns]
        if twice := [name for name in used if list(frame.columns).count(name) > 1]:
            raise UsageError(f'the table has two columns "{twice[0]}"')
        if unused := [name for name in frame.columns if name not in used and name]:
            self.notes.append(unused_columns(unused))
        specs = {name: self.wanted.get(name, Spec()) for name in sources}
        numeric = [
            self._as_codes(frame[each])
            for name in sources
            for each in sources[name]
            if not _takes_text(specs[name], frame[each])
        ]
        numbers = _numbers(numeric, marks)
        sample = {}
        for name, spec in specs.items():
            parts = [numbers[each] if each in numbers else _texts(frame[each]) for each in sources[name]]
            sample[name] = self._typed(
                np.stack(parts, axis=-1) if spec.shape is None or spec.shape[1:] else parts[0], spec, sources[name]
            )
        return list(_in_batches(sample, specs, self.batch_size))

    def _as_codes(self, column: Any) -> Any:
        """Turn a column of categories into their codes. One that the model has not seen is missing to it."""
        known = next((own for name, own in self.coded.items() if _plain(name) == _plain(column.name)), None)
        if not known or not column.isin(known).any():
            return column
        self.notes.append(fed_as_codes(column.name))
        return column.astype(object).map({text: code for code, text in enumerate(known)}).astype(float)

    def _sources(self, present: list[str]) -> dict[str, list[str]]:
        """Choose the columns of each input: the one of its name or, for a matrix, all that the model has."""
        by_plain_name = {_plain(name): name for name in present}

        def found(names: list[str]) -> list[str]:
            if lacking := [name for name in names if name not in present and _plain(name) not in by_plain_name]:
                raise UsageError(f"the table has no column {quoted(lacking)}, only {quoted(filter(None, present), 20)}")
            return [name if name in present else by_plain_name[_plain(name)] for name in names]

        names = list(self.wanted) or self.columns or list(filter(None, present))
        widths = [(spec.shape or ())[1:] for spec in self.wanted.values()]
        is_one_column = len(names) == 1 and widths in ([()], [(1,)]) and _plain(names[0]) in by_plain_name
        if len(widths) != 1 or is_one_column:
            if any(width not in ((), (1,), (None,)) for width in widths):
                raise UsageError(
                    f"a table fills one matrix, or inputs of one column each, not {signature(self.wanted)}"
                )
            return {name: [column] for name, column in zip(names, found(names), strict=True)}
        columns = found(self.columns) if self.columns else list(filter(None, present))
        width = widths[0] or (1,)
        if len(width) != 1 or (isinstance(width[0], int) and width[0] != len(columns)):
            raise UsageError(f"the model takes {signature(self.wanted)}, and the table has {quoted(columns, 20)}")
        if not self.columns and len(columns) > 1:
            self.notes.append(columns_in_order(names[0]))
        return {names[0]: columns}

    def _typed(self, array: Array, spec: Spec, columns: list[str]) -> Array:
        if spec.dtype is None or is_text(spec.dtype) or (self.keeps_float64 and is_float(spec.dtype)):
            return array if array.dtype.kind in "fO" or spec.dtype is None else cast(array, np.dtype(np.float64))
        typed = cast(array, spec.dtype)
        changed = np.isfinite(typed) != np.isfinite(array) if is_float(spec.dtype) else typed != array
        for row, *column in np.argwhere(changed)[:1].tolist():
            value = "nothing" if np.isnan(array[row, *column]) else array[row, *column]
            raise UsageError(f'column "{columns[sum(column)]}" has {value} in row {row}, which is no {spec.dtype.name}')
        return typed


def _text_of(path: Path) -> str:
    return re.sub(r"\Asep=.\n", "", read_text(path, "CSV UTF-8")).lstrip("\n")  # Excel's hint, which the header repeats


def _separator(line: str) -> str:
    """Find the separator of a header. That of a single column is a character that no text has."""
    bare = re.sub(r'"[^"]*"', "", line)
    return max("\x1f,;\t", key=bare.count)


def _cells(text: str) -> tuple[Any, str]:
    """Read every cell as text, as only the model knows which are numbers. Gives the possible decimal marks too."""
    import pandas as pd

    separator = _separator(header := text.partition("\n")[0])
    is_spaced = f"{separator} " in re.sub(r'"[^"]*"', "", header)  # otherwise a space is its text's, as in training
    cells = pd.read_csv(
        io.StringIO(text), sep=separator, header=None, dtype=str, na_filter=False, skipinitialspace=is_spaced
    )
    last = text.rstrip("\n").rpartition("\n")[2]
    if '"' not in last and (have := last.count(separator) + 1) < len(cells.columns) and last.strip(f"{separator} "):
        raise UsageError(f"its last row, {excerpt(last)}, has {have} of {len(cells.columns)} cells: it is cut off")
    return cells.iloc[1:].set_axis(cells.iloc[0], axis=1), ",." if separator == ";" else ".,"


def _blamed_title(text: str | None) -> str:
    """Name a first line that has one cell filled, where one of the next few has more."""
    first, *others = (text or "").split("\n", _MOST_TITLE_LINES + 1)[: _MOST_TITLE_LINES + 1]
    separator = _separator("".join(others))
    filled = [sum(map(bool, re.sub(r'"[^"]*"', "text", line).split(separator))) for line in (first, *others)]
    return title_row(first.rstrip(separator)) if filled[0] == 1 < max(filled) else ""


def _plain(name: str) -> str:
    return converted_name(name).lower()


def _takes_text(spec: Spec, column: Any) -> bool:
    """Where no side declares a type, a column is text unless all of it is numbers that are no codes such as 007."""
    if spec.dtype is not None:
        return is_text(spec.dtype)
    return _holds_text(column) and (not _readings(column) or column.astype(str).str.match(r"0\d").any())


def _holds_text(column: Any) -> bool:
    return column.dtype.kind not in "biuf"


def _texts(column: Any) -> Array:
    return np.array(["" if missing else str(cell) for cell, missing in zip(column, column.isna(), strict=True)], object)


def _numbers(columns: list[Any], marks: str) -> dict[str, Array]:
    """Read the numbers of all columns. Where one could have either decimal mark, the others settle it."""
    numbers = {column.name: _stored(column) for column in columns if not _holds_text(column)}
    readings = {column.name: (column, _readings(column)) for column in columns if _holds_text(column)}
    shown = {next(iter(found)) for _, found in readings.values() if len(found) == 1}
    for name, (column, found) in readings.items():
        if not found:
            cells = _stripped(column)
            row = int(np.argmin(cells.str.fullmatch(_pattern(next(iter(shown), marks[0]))) | cells.isin(_MISSING)))
            raise UsageError(f'column "{name}" has "{column.iloc[row]}" in row {row}, where the model takes a number')
        is_plain = marks[0] == "." and not column.astype(str).str.contains(",").any()
        if (
            len(found) == 2
            and len(shown) != 1
            and not is_plain
            and not np.array_equal(found["."], found[","], equal_nan=True)
        ):
            row = int(np.argmax(np.nan_to_num(found["."]) != np.nan_to_num(found[","])))
            meanings = f"{found['.'][row]:.15g} or {found[','][row]:.15g}"
            raise UsageError(
                f'"{column.iloc[row]}" in column "{name}" may be {meanings}: save plain numbers, as 1234.5'
            )
        numbers[name] = found[next(iter(shown))] if len(found) == 2 and len(shown) == 1 else next(iter(found.values()))
    return numbers


def _stored(column: Any) -> Array:
    return (
        column.to_numpy(np.float64, na_value=np.nan)
        if column.isna().any()
        else np.array(column.tolist() if column.dtype.kind != "f" else column)
    )


def _stripped(column: Any) -> Any:
    cells = column.astype(object).where(column.notna(), "").astype(str).str.strip()
    return cells.str.lower().map(_TRUTHS).fillna(cells)


def _pattern(mark: str) -> str:
    return _NUMBER.format(mark=mark, groups=_GROUPS[mark])


def _readings(column: Any) -> dict[str, Array]:
    """Give the column's numbers under each decimal mark with which all of its cells are numbers."""
    places, distinct = _stripped(column).factorize()
    cells = [None if cell in _MISSING else cell for cell in distinct.tolist()]
    found = {}
    for mark, groups in _GROUPS.items():
        is_number, plain = re.compile(_pattern(mark)).fullmatch, str.maketrans(mark, ".", groups)
        if all(cell is None or (is_number(cell) and cell.strip("+-.")) for cell in cells):
            texts = ["nan" if cell is None else cell.translate(plain) for cell in cells]
            # An identifier may have more digits than float64 keeps.
            is_whole = all(text.lstrip("+-").isdecimal() and len(text) < 19 for text in texts)
            found[mark] = np.array(list(map(int if is_whole else float, texts)), "i8" if is_whole else "f8")[places]
    return found


def _in_batches(sample: Values, specs: dict[str, Spec], wanted_size: int | None) -> Iterator[Values]:
    rows = len(next(iter(sample.values())))
    fixed = next((spec.shape[0] for spec in specs.values() if spec.shape and isinstance(spec.shape[0], int)), None)
    if fixed is not None and (not fixed or rows % fixed):
        raise UsageError(f"the model takes {fixed} rows at a time, and the table has {rows}")
    size = fixed or wanted_size or rows
    for start in range(0, rows, size):
        yield {name: array[start : start + size] for name, array in sample.items()}


# What the report says

FIRST_LINE_IS_HEADER = "The table's first line was taken for its header, and so was not compared."


def unused_columns(names: Iterable[str]) -> str:
    return f"No input takes the table's {quoted(names)}."


def columns_in_order(name: str) -> str:
    return f'Nothing names the columns of "{name}", so it gets the table\'s in their order.'


def empty_rows(number: int) -> str:
    return f"Left out: {count(number, 'row')} of the table in which every cell is empty."


def title_row(line: str) -> str:
    return f". Its first line, {excerpt(line)}, looks like a title: delete the lines above the header"


def fed_as_codes(column: str) -> str:
    return f'The file was fed the codes of "{column}", as booster_.pandas_categorical lists them. Feed it those too.'
