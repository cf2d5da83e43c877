"""The study's results as Markdown."""

from collections import defaultdict

import numpy as np

from bench.study.running import Case, Record

TITLES = [
    *("Model", "Pool", "Variant", "Set", "Size", "Splits"),
    *("Output, 4 / 20 labels", "Features", "Output, five-way", "Features", "Seconds"),
]


def results(done: dict[Case, Record]) -> str:
    """A row for each set, with the mean over its splits, and one for the mean over the sets."""
    groups = defaultdict(list)
    for case, record in done.items():
        groups[case.model, case.pool, case.variant, case.data, case.size].append(record)
    for case, record in done.items():
        groups[case.model, case.pool, case.variant, "mean", ""].append(record)
    rows = []
    for group, records in sorted(groups.items(), key=lambda each: each[0][:3]):
        scores = np.mean([[record["output"], record["features"]] for record in records], 0)
        cells = [f"{a:.1f} / {b:.1f}" for a, b in (*scores[:, :2], *scores[:, 2:])]
        seconds = (
            f"{np.mean([r['seconds'] for r in records]):.0f}" if "seconds" in records[0] else ""
        )
        splits = "" if group[3] == "mean" else str(len(records))
        rows.append([*map(str, group), splits, *cells, seconds])
    return table(TITLES, rows)


def table(titles: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))
