"""The results of `dnc check` and `dnc map`, for a terminal."""

import shutil
import textwrap
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Column, Table

from dnc_ext.cli.printing import plain, rendered
from dnc_ext.errors import listed

MAX_MATRIX, MAX_LINES, MAX_FILES = 12, 10, 5  # --out and --json have more


def check_text(check: Mapping[str, Any]) -> str:
    parts = [_wrapped(check["verdict"]), _rates(check)]
    if "confusion" in check and len(check["classes"]) <= MAX_MATRIX:
        parts.append(_matrix(check))
    if suspects := check["suspects"]:
        lines = ["{file}: {label}, but looks like {guess}".format(**each) for each in suspects]
        parts.append(_section("Labels that look wrong:", lines))
    if duplicates := check["duplicates"]:
        sets = (d["labeled"] + [f"{name} (test)" for name in d["test"]] for d in duplicates)
        lines = [listed(files, MAX_FILES) for files in sets]
        parts.append(_section("Copies and near copies:", lines))
    return "\n\n".join([*parts, _next(check)]) + "\n"


def verdict_text(check: Mapping[str, Any]) -> str:
    """Without the tables."""
    return f"{_wrapped(check['verdict'])}\n\n{_next(check)}\n"


def _next(check: Mapping[str, Any]) -> str:
    return "\n".join(["Next:", *(_wrapped(step, "- ") for step in check["advice"])])


def map_text(result: Mapping[str, Any]) -> str:
    areas, held = result["square_metres"], result["held_out"]
    unit, per, digits = ("km²", 1e6, 3) if areas and sum(areas.values()) >= 1e6 else ("m²", 1, 0)
    judged = [f"{held['unit'].title()}s", "Recall, %"] if held else []
    table = _table("Class", "Value", f"Area, {unit}" if areas else "Pixels", "Share, %", *judged)
    for k, (name, share) in enumerate(result["shares"].items()):
        area = f"{areas[name] / per:,.{digits}f}" if areas else f"{result['pixels'][name]:,}"
        rates = (
            [str(held["classes"][k]["labels"]), _rate(held["classes"][k]["recall"])] if held else []
        )
        table.add_row(plain(name), str(result["values"][name]), area, f"{100 * share:.1f}", *rates)
    if not held:
        return rendered(table)
    verdict = f"No accuracy can be given: no class has two {held['unit']}s that lie apart."
    if rate := held["balanced_accuracy"]:
        verdict = (
            f"With each {held['unit']} held out, the average class is {rate['value']:.0f}% right "
            f"(95% interval: {rate['low']:.0f} to {rate['high']:.0f})."
        )
    return f"{rendered(table)}\n{_wrapped(verdict)}\n"


def _section(title: str, lines: list[str]) -> str:
    if len(lines) > MAX_LINES:
        lines = [*lines[:MAX_LINES], f"and {len(lines) - MAX_LINES:,} more"]
    return "\n".join([title, *(f"  {plain(line)}" for line in lines)])


def _rates(check: Mapping[str, Any]) -> str:
    how = "Cross-validated" if check["cross_validated"] else "Tested"
    rates = {"precision": "Precision, %", "recall": "Recall, %"}
    if mean := check.get("mean_average_precision"):
        rates["average_precision"] = "Avg. precision"
    table = _table("Label" if mean else "Class", "Labels", "Tested", *rates.values())
    for each in check["classes"]:
        counts = (f"{each[key]:,}" for key in ("labels", "tested"))
        table.add_row(plain(each["name"]), *counts, *(_rate(each[key]) for key in rates))
    table.add_section()
    if mean:
        table.add_row("Average label", "", "", "", "", _rate(mean))
    else:
        table.add_row("Average class", "", "", "", _rate(check["balanced_accuracy"]))
        table.add_row("All images", "", f"{check['tested']:,}", "", _rate(check["accuracy"]))
    return f"{how}, with 95% intervals:\n{rendered(table).rstrip()}"


def _matrix(check: Mapping[str, Any]) -> str:
    table = _table("Labeled as / given", *(str(n + 1) for n in range(len(check["classes"]))))
    table.padding = 0, 0, 0, 1
    for number, (each, row) in enumerate(zip(check["classes"], check["confusion"], strict=True), 1):
        table.add_row(f"{number:2} {plain(each['name'])}", *(str(count or ".") for count in row))
    return rendered(table).rstrip()


def _table(first: str, *others: str) -> Table:
    """Where the terminal is narrow, names wrap and figures stay whole."""
    figures = (Column(title, justify="right", no_wrap=True) for title in others)
    return Table(Column(first, overflow="fold"), *figures, box=box.SIMPLE_HEAD, show_edge=False)


def _rate(rate: Mapping[str, float] | None) -> str:
    if not rate:
        return "-"
    interval = f"({rate['low']:.0f}-{rate['high']:.0f})"
    return f"{rate['value']:.0f} {interval:>8}"


def _wrapped(text: str, bullet: str = "") -> str:
    width, indent = min(shutil.get_terminal_size().columns, 100), " " * len(bullet)
    return textwrap.fill(
        plain(text), width, initial_indent=bullet, subsequent_indent=indent, break_on_hyphens=False
    )
