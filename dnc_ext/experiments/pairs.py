"""Paired results from a CSV file."""

import re
from pathlib import Path

from dnc_ext.data.labels.cells import read_rows
from dnc_ext.errors import InputError

# A number, perhaps with its interval: 55.29 or 55.29 ± .23
NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(?:±.*)?")
MISSING = {"na", "n/a", "nan", "inf", "null", "none"}  # values, though they begin as a title does


def read_differences(path: Path, baseline: str, candidate: str) -> list[float]:
    """Each row's `candidate` less its `baseline`, or the numbers of a file of one column."""
    rows = {f"line {line} of {path}": row for line, row in read_rows(path)}
    if not rows:
        raise InputError(f"{path} is empty")
    first, header = next(iter(rows.items()))
    if all(len(row) == 1 for row in rows.values()):
        if header[0][0].isalpha() and header[0].lower() not in MISSING:  # a title
            del rows[first]
        return [_number(cell, where) for where, (cell,) in rows.items()]
    for column in (baseline, candidate):
        if header.count(column) != 1:
            raise InputError(
                f"{path} must have one column '{column}', but has {', '.join(header)}; "
                "separate cells by commas, and name two with --baseline and --candidate"
            )
    del rows[first]
    differences = []
    for where, row in rows.items():
        if any(row[len(header) :]):
            raise InputError(f"{where} has {len(row)} cells, but the header has {len(header)}")
        cells = dict(zip(header, row, strict=False))
        before, after = (_number(cells.get(column, ""), where) for column in (baseline, candidate))
        differences.append(after - before)
    return differences


def _number(cell: str, where: str) -> float:
    if not (match := NUMBER.fullmatch(cell.replace("−", "-"))):
        raise InputError(f"{where} has '{cell}' where a number such as 55.29 belongs")
    return float(match[1])
