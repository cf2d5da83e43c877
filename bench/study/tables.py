"""The study's results as Markdown."""

import json
from itertools import groupby
from statistics import fmean

from bench.study.cases import Case, Folders, Record

DETAILS = {"far": ".2f", "kept": ".2f", "steps": ".0f", "seconds": ".0f"}


def results(cases: list[Case], folders: Folders, classifier: str) -> str:
    """A row for each of the cases that are done, with the mean over its seeds."""

    def read(case: Case) -> Record:
        return json.loads(case.path(folders).read_text())

    def accuracy(records: list[Record]) -> str:
        columns = zip(*(record[classifier] for record in records), strict=True)
        return " / ".join(f"{fmean(column):.1f}" for column in columns)

    done = sorted(c for c in cases if all(x.path(folders).exists() for x in (c, c.source)))
    rows = []
    for row, group in groupby(done, lambda case: case.name.split("/")[:-1]):
        seeds = list(group)
        records = list(map(read, seeds))
        details = [
            format(fmean(r[key] for r in records), spec) if all(key in r for r in records) else ""
            for key, spec in DETAILS.items()
        ]
        scores = accuracy([read(seeds[0].source)]), accuracy(records)
        rows.append([*row, str(len(seeds)), *scores, *details])
    titles = ["Model", "Size", "Pool", "Set", "Variant", "Seeds", "Un-adapted", "Adapted", *DETAILS]
    return table(titles, rows)


def table(titles: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))
