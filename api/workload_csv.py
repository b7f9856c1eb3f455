"""Reads a CSV file of workloads. docs/workloads.md gives the format."""

import csv
from pathlib import Path

from matweld.fusion.errors import InputError
from matweld.workloads import Workload

COLUMNS = ("name", "op", "dtype", "layout", "m", "n", "k")
OPTIONAL_COLUMNS = ("group", "out_dtype", "batch")


def read_workloads(path: Path) -> list[Workload]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(file, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except FileNotFoundError:
        raise InputError(f"{path} does not exist") from None
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"{path} cannot be read as a CSV file in UTF-8: {error}") from None
    if len(rows) < 2:
        raise InputError(f"{path} needs a header line and at least one workload")
    header = [name.lower() for name in rows[0][1]]
    if wrong := [name for name in OPTIONAL_COLUMNS if header.count(name) > 1]:
        raise InputError(f"{path}, line {rows[0][0]}: the header names {wrong[0]!r} more than once")
    if wrong := [name for name in COLUMNS if header.count(name) != 1]:
        raise InputError(
            f"{path}, line {rows[0][0]}: the header must name each of {', '.join(COLUMNS)} once, separated by commas,"
            f" but {wrong[0]!r} appears {header.count(wrong[0])} times in {rows[0][1]}"
        )
    workloads = []
    for line, row in rows[1:]:
        try:
            workloads.append(_workload(header, row))
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    return workloads


def _workload(header: list[str], row: list[str]) -> Workload:
    cells = dict(zip(header, row, strict=False))
    if any(row[len(header) :]):
        raise InputError(f"there are {len(row)} cells under {len(header)} headings")
    if missing := [name for name in COLUMNS if not cells.get(name)]:
        raise InputError(f"there is no value for {missing[0]}")
    if wrong := [name for name in (*"mnk", "batch") if not (cells.get(name) or "1").isdecimal()]:
        raise InputError(f"{wrong[0]} must be a whole number in plain digits, not {cells[wrong[0]]!r}")
    m, n, k = (int(cells[name]) for name in "mnk")
    op, dtype, group, out_dtype = (cells.get(name, "").lower() for name in ("op", "dtype", "group", "out_dtype"))
    batch = int(cells["batch"]) if cells.get("batch") else None
    return Workload(cells["name"], op, dtype, cells["layout"].upper(), m, n, k, group, out_dtype or None, batch)
