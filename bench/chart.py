"""Draws the speed ratios of a benchmark run, as in docs/results.md.

    pytest bench/ --benchmark-only --benchmark-json run.json
    python -m bench.chart run.json docs/speed.png [WORD ...]

With words, only the tables whose title holds one of them are drawn.
"""

import json
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure


def main(run: str, picture: str, *words: str) -> None:
    tables = defaultdict(dict)
    for benchmark in json.loads(Path(run).read_text(encoding="utf-8"))["benchmarks"]:
        row = benchmark["extra_info"]
        if row.get("peer") and any(word in row["table"] for word in words or [""]):
            title = f"{row['table']}, against {row['peer']}"
            tables[title][row["case"]] = row["seconds"][row["peer"]] / row["seconds"][row["ours"]]
    heights = [len(ratios) for ratios in tables.values()]
    figure = Figure((7, 0.27 * sum(heights) + 0.45 * len(tables) + 0.4), layout="constrained")
    panels = figure.subplots(len(tables), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for panel, (title, ratios) in zip(panels, tables.items(), strict=True):
        panel.bar_label(panel.barh([*ratios], [*ratios.values()]), fmt=" %.1f×")
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(textwrap.fill(title, 70), loc="left", fontsize=10)
        panel.invert_yaxis()
        panel.margins(x=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("the peer's time / ours")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
