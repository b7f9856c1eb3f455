"""Reads a CSV file of workloads. docs/cli.md gives the format."""

import csv
import difflib
import io
import re
from decimal import Decimal
from pathlib import Path

from matweld.cli.workloads import OPS, OUTPUT_DTYPES, SCALED_DTYPES, Workload, default_layout, default_op
from matweld.fusion.errors import InputError, shortened
from matweld.scheduler.problem import MAX_SIZE

COLUMNS = ("m", "n", "k")
OPTIONAL_COLUMNS = ("group", "name", "op", "dtype", "layout", "out_dtype", "batch", "groups", "routing")
KNOWN_COLUMNS = COLUMNS + OPTIONAL_COLUMNS
DELIMITERS = ",;\t"
_VALUES = {"op": OPS.keys(), "dtype": {*OUTPUT_DTYPES, *SCALED_DTYPES}}

NumberedRows = list[tuple[int, list[str]]]  # each row's line number and cells


def read_workloads(path: Path) -> list[Workload]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        tables = [_rows(text, delimiter) for delimiter in DELIMITERS]
    except FileNotFoundError:
        raise InputError(f"{path} does not exist") from None
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read as a CSV file in UTF-8: {error}") from None
    rows = max(map(_from_header, tables), key=lambda rows: _sizes_named(rows[0]) if rows else 0)
    if len(rows) < 2:
        raise InputError(f"{path} needs a header line and at least one workload")
    line, workloads = rows[0][0], []
    try:
        header = _header(rows[0][1])
        for line, row in rows[1:]:  # noqa: B007, since a message names it
            workloads.append(_workload(header, row))
    except InputError as error:
        raise InputError(f"{path}, line {line}: {error}") from None
    return workloads


def _rows(text: str, delimiter: str) -> NumberedRows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]


def _sizes_named(row: tuple[int, list[str]]) -> int:
    return len({cell.lower() for cell in row[1]}.intersection(COLUMNS))


def _from_header(rows: NumberedRows) -> NumberedRows:
    """The header is the first row that names the most sizes. What stands above it is a title."""
    return rows[rows.index(max(rows, key=_sizes_named)) :] if rows else rows


def _header(cells: list[str]) -> list[str]:
    header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    if "op" not in header:
        header = ["op" if name == "epilogue" else name for name in header]
    if missing := [name for name in COLUMNS if name not in header]:
        raise InputError(
            "the header must name m, n and k, separated by commas, semicolons or tabs, but"
            f" {missing[0]!r} is not among {shortened(str(cells), 200)}"
        )
    if repeated := [name for name in KNOWN_COLUMNS if header.count(name) > 1]:
        raise InputError(f"the header names {repeated[0]!r} more than once")
    if "layout" not in header and (others := [name for name in header if name and name not in KNOWN_COLUMNS]):
        raise InputError(f"the column {shortened(others[0])!r} is unknown and might give the layout; add a 'layout'")
    return header


def _workload(header: list[str], row: list[str]) -> Workload:
    cells = dict(zip(header, row, strict=False))
    if any(row[len(header) :]):
        raise InputError(f"there are {len(row)} cells under {len(header)} headings")
    if missing := [name for name in ("op", "dtype", "layout", *COLUMNS) if name in header and not cells.get(name)]:
        raise InputError(f"there is no value for {missing[0]}")
    _refuse_misnamed(cells)
    m, n, k = (_size(name, cells[name]) for name in COLUMNS)
    batch, groups = (_size(name, cells[name]) if cells.get(name) else None for name in ("batch", "groups"))
    op, group, out_dtype, routing = (cells.get(name, "").lower() for name in ("op", "group", "out_dtype", "routing"))
    dtype, layout = cells.get("dtype", "bf16").lower(), cells.get("layout", default_layout(op)).upper()
    name = cells.get("name") or f"{m}x{n}x{k}-{layout}"
    op = op or default_op(dtype)
    return Workload(name, op, dtype, layout, m, n, k, group, out_dtype or None, batch, groups, routing or None)


def _refuse_misnamed(cells: dict[str, str]) -> None:
    """A default must not take the place of a value that the file gives under another heading."""
    for name in (name for name in _VALUES if name not in cells):
        for column, value in cells.items():
            is_such_a_value = value.lower().removeprefix("torch.") in _VALUES[name]
            if column not in KNOWN_COLUMNS and (is_such_a_value or difflib.get_close_matches(column, [name])):
                raise InputError(
                    f"{shortened(value)!r} under {shortened(column)!r} looks like the {name}; call that column"
                    f" {name!r}, or add one that is"
                )


def _size(name: str, cell: str) -> int:
    """A spreadsheet may write 4096.0 or 4.096E+03. But 4.000 may be thousands, and 4.1E+03 has lost digits."""
    if re.fullmatch(r"\d{1,12}([.,]00?)?|\d[.,]\d{1,20}[eE]\+?0*\d", cell):
        number = Decimal(cell.replace(",", "."))
        if int(number.as_tuple().exponent) <= 0 and number == int(number):
            return int(number)
    raise InputError(f"{name} must be a whole number from 1 to {MAX_SIZE:,} in plain digits, not {shortened(cell)!r}")
