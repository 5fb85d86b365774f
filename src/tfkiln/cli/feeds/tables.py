"""Text files with one example on each line."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfkiln.cli.feeds.arrays import Inputs, sole_input
from tfkiln.errors import Error
from tfkiln.ir import Array, TensorType
from tfkiln.ir.dtypes import STRING
from tfkiln.runtime.feeds import fits


class _Row(NamedTuple):
    line: int
    cells: Sequence[str]


def read_lines(file: Path, inputs: Inputs) -> dict[str, Any]:
    name, type = sole_input(file, inputs)
    if type.dtype != STRING:
        return read_csv(file, inputs)
    text = file.read_text(encoding="utf-8-sig").removesuffix("\n")
    return {name: text if type.dims == () else _shaped(np.array(text.split("\n"), object)[:, None], type)}


def read_csv(file: Path, inputs: Inputs) -> dict[str, Any]:
    """Either a header names an input for some columns, or all the columns together are a sole input."""
    first, *rest = rows = _rows(file)
    header = [cell.strip() for cell in first.cells]
    named = [name for name in inputs if name in header]
    if named and not (len(inputs) == 1 and _is_wide(inputs[named[0]])):
        columns = {name: [place for place, cell in enumerate(header) if cell == name] for name in named}
        return {name: _table(file, rest, columns[name], inputs[name]) for name in named}
    name, type = sole_input(file, inputs)
    if type.dtype == STRING:
        raise Error(f"cannot tell whether line {first.line} of {file} is a header. Put `{name}` above its column.")
    has_header = all(cell[:1].isalpha() and _number(cell) is None for cell in header)
    return {name: _table(file, rest if has_header else rows, range(len(header)), type)}


def _is_wide(type: TensorType) -> bool:
    """Whether it takes several numbers for each example. Its name in a header is then just one column's."""
    return type.dtype != STRING and type.dims is not None and any(dim != 1 for dim in type.dims[1:])


def _rows(file: Path) -> list[_Row]:
    """Without the rows and the columns that are empty. The first line says what the separator is."""
    text = file.read_text(encoding="utf-8-sig")
    separator = next((each for each in "\t;" if each in text.lstrip().partition("\n")[0]), ",")
    reader = csv.reader(io.StringIO(text), delimiter=separator)
    try:
        rows = [_Row(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error as error:
        raise Error(f"line {reader.line_num} of {file} is not CSV: {error}.") from error
    if not rows:
        raise Error(f"{file} is empty. Put one example on each line.")
    if odd := next((row for row in rows if len(row.cells) != len(rows[0].cells)), None):
        raise Error(
            f"line {rows[0].line} of {file} has {len(rows[0].cells)} cells, but line {odd.line} has {len(odd.cells)}. "
            "Keep only a header and the examples, and write decimals with a point."
        )
    filled = [place for place in range(len(rows[0].cells)) if any(row.cells[place].strip() for row in rows)]
    return [_Row(row.line, [row.cells[place] for place in filled]) for row in rows]


def _table(file: Path, rows: Sequence[_Row], columns: Sequence[int], type: TensorType) -> Array:
    def value(row: _Row, column: int) -> object:
        cell = row.cells[column]
        found = cell if type.dtype == STRING else _number(cell)
        if found is None:
            raise Error(
                f"line {row.line} of {file} has {cell!r} in column {column + 1}, which is not a number. "
                "Write numbers as in 1234.5, and remove any column that is not an input."
            )
        return found

    if not rows:
        raise Error(f"{file} has only a header. Put one example on each line below it.")
    values = [[value(row, column) for column in columns] for row in rows]
    return _shaped(np.array(values, object if type.dtype == STRING else None), type)


def _number(cell: str) -> float | None:
    text = {"true": "1", "false": "0"}.get(cell.strip().lower(), cell)
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    return None


def _shaped(table: Array, type: TensorType) -> Array:
    """A row is an example. Failing that, a single row is the whole input, or the table is a single example."""
    shapes = [table.shape, table.shape[:1], (*table.shape, 1), table.shape[1:], (), (1, *table.shape)]
    possible = (table.reshape(shape) for shape in shapes if np.prod(shape) == table.size)
    return next((array for array in possible if fits(type, array)), table)
