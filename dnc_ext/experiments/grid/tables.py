"""A grid's results as tables of text."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dnc_ext.experiments.grid.markup import Table, as_csv, as_latex, as_markdown
from dnc_ext.experiments.grid.queue import Planned, distinguishing
from dnc_ext.files import write_atomically


@dataclass(frozen=True)
class Result:
    planned: Planned
    status: str
    scores: dict[str, np.ndarray]
    facts: dict[str, Any]

    @classmethod
    def of(cls, planned: Planned) -> "Result":
        record = planned.files.read()
        scores = {name: np.array(values) for name, values in record.get("scores", {}).items()}
        return cls(planned, record["status"], scores, record.get("facts", {}))

    def labels(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(str(self.planned.cell.given().get(name, "")) for name in names)


def write_tables(planned: Sequence[Planned], out: Path, name: str) -> str:
    """Writes NAME.csv, NAME.md and NAME.tex from the cells' files, and returns the Markdown."""
    results = [Result.of(each) for each in planned]
    varying = distinguishing([each.cell for each in planned])
    measures = _union(result.scores for result in results)
    tables = [_accuracy_table(results, varying, measure) for measure in measures]
    tables.append(_fact_table(results, varying))
    settings = {key: value for each in planned for key, value in each.cell.given().items()}
    constant = (item for item in settings.items() if item[0] not in varying)
    caption = "Settings: " + ", ".join(f"{key} {value}" for key, value in constant) + "."
    texts = {
        "csv": as_csv(_spreadsheet(results)),
        "md": as_markdown(caption, tables),
        "tex": as_latex(caption, tables),
    }
    for suffix, text in texts.items():
        write_atomically(out / f"{name}.{suffix}", text.encode())
    return texts["md"]


def _accuracy_table(results: Sequence[Result], varying: Sequence[str], measure: str) -> Table:
    """As in the paper: a row for each method, and a column for each data set."""
    names = [name for name in varying if name not in ("dataset", "seed")]
    datasets = _union(result.labels(["dataset"]) for result in results)
    seeds: dict[tuple[str, ...], dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        seeds[result.labels(names)][result.labels(["dataset"])[0]].append(result)
    rows = [
        [*labels, *(_accuracy(row[dataset], measure) for dataset in datasets)]
        for labels, row in seeds.items()
    ]
    title = f"{measure} accuracy in %, with its 95% interval over episodes"
    if "seed" in varying:
        title += ", averaged over seeds; sd is the deviation between seeds"
    if any(measure in result.planned.published for result in results):
        title += ". The paper's is in brackets"
    return Table(title, [*names, *datasets], rows, labels=len(names))


def _accuracy(seeds: Sequence[Result], measure: str) -> str:
    if not seeds:
        return ""
    # A mean of only some of the seeds would pass for a mean of them all.
    if unfinished := {seed.status for seed in seeds} - {"finished"}:
        text = min(unfinished)
    elif measure not in seeds[0].scores:
        return ""
    else:
        means, intervals = zip(*(_summary(seed.scores[measure]) for seed in seeds), strict=True)
        text = f"{np.mean(means):.2f} ± {np.mean(intervals):.2f}"
        text += f", sd {np.std(means, ddof=1):.2f}" if len(seeds) > 1 else ""
    published = seeds[0].planned.published
    return f"{text} ({published[measure]:.2f})" if measure in published else text


def _fact_table(results: Sequence[Result], varying: Sequence[str]) -> Table:
    facts = _union(result.facts for result in results)
    listed = [result for result in results if result.facts or result.status != "finished"]
    rows = [[*r.labels(varying), r.status, *(_fact(r, name) for name in facts)] for r in listed]
    title = "Each cell"
    if any(result.planned.published.keys() & facts for result in listed):
        title += ". The paper's figure is in brackets"
    header = [name.replace("_", " ") for name in (*varying, "status", *facts)]
    return Table(title, header, rows, labels=len(varying) + 1)


def _fact(result: Result, name: str) -> str:
    text, published = _shown(result.facts.get(name, "")), result.planned.published
    return f"{text} ({_shown(published[name])})".strip() if name in published else text


def _shown(value: float | bool | str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 0.01 else f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else value


def _spreadsheet(results: Sequence[Result]) -> list[list[Any]]:
    """A row for each cell, with nothing rounded."""
    by_cell = {result.planned.cell: result for result in results}
    rows = []
    for result in results:
        cell, figures = result.planned.cell, {}
        baseline = by_cell[other].scores if (other := cell.baseline()) else {}
        for name, scores in result.scores.items():
            figures[name], figures[f"{name}_ci95"] = _summary(scores)
            if name in baseline:
                gain = _summary(scores - baseline[name])
                figures[f"{name}_gain"], figures[f"{name}_gain_ci95"] = gain
        paper = {f"{name}_paper": value for name, value in result.planned.published.items()}
        own = {"cell": result.planned.files.key, "status": result.status}
        rows.append((own, cell.given(), dict(sorted(figures.items())), result.facts, paper))
    header = _union(part for parts in zip(*rows, strict=True) for part in parts)
    merged = ({name: value for part in row for name, value in part.items()} for row in rows)
    return [header, *([row.get(name, "") for name in header] for row in merged)]


def _summary(accuracies: np.ndarray) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval."""
    spread = float(accuracies.std(ddof=1))
    return float(accuracies.mean()), 1.96 * spread / math.sqrt(len(accuracies))


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))
