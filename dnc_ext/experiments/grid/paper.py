"""The figures that the Divide and Conform paper reports."""

import csv
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from dnc_ext.data.benchmarks.cross_domain import BENCHMARKS

L1 = 1e-6
# Table 13, for ResNet-18. The paper does not say which error this is.
ERRORS = {"dc-6": 2.0341e-07, "dc-9": 5.2200e-09, "dc-12": 4.6879e-09, "dc-15": 4.9798e-09}
# Table 2, which rounds them to tens as paper.csv does. No accuracy goes with these.
COUNTS = {("resnet50", "dc-9"): 12_192_080, ("resnet50", "dc-12"): 12_192_510}


@cache
def rows() -> list[dict[str, str]]:
    """Each data set's column holds "1-shot/5-shot", where a side may be empty."""
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def accuracies(architecture: str, settings: Mapping[str, Any]) -> dict[str, float]:
    """For the row with this architecture, share, method, recipe and l1, if the paper has one."""
    dataset = settings["dataset"].lower()
    if dataset not in BENCHMARKS or settings.get("classifier", "probe") != "probe":
        return {}
    wanted = architecture, settings["unlabeled"], settings["method"], settings.get("recipe", "")
    for row in rows():
        found = row["model"], float(row["unlabeled"]), row["method"], row["recipe"]
        if found == wanted and float(row["l1"] or L1) == settings.get("l1", L1):
            figures = row.get(dataset, "").partition("/")[::2]
            named = zip(("1-shot", "5-shot"), figures, strict=True)
            accuracy = {shots: float(figure) for shots, figure in named if figure}
            return accuracy | _count(architecture, settings["method"])
    return {}


def division(architecture: str, method: str, l1: float) -> dict[str, float]:
    known = architecture == "resnet18" and l1 == L1 and method in ERRORS
    return _count(architecture, method) | ({"mean_squared_error": ERRORS[method]} if known else {})


def _count(architecture: str, method: str) -> dict[str, float]:
    counts = COUNTS | {
        (row["model"], row["method"]): int(row["trainable"]) for row in rows() if row["trainable"]
    }
    return {"trainable": counts[architecture, method]} if (architecture, method) in counts else {}
