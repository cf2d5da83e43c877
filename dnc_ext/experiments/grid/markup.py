"""Tables as CSV, Markdown and LaTeX. In each, a name stays text whatever is in it."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from dnc_ext.data.labels.cells import to_cell

LATEX = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # after \\ these would be its options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int  # this many columns name the row; the others hold figures


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    text.write("\ufeff")  # without this mark Excel does not read UTF-8
    guarded = ([to_cell(c) if isinstance(c, str) else c for c in row] for row in rows)
    csv.writer(text).writerows(guarded)
    return text.getvalue()


def as_markdown(caption: str, tables: Iterable[Table]) -> str:
    blocks = [_markdown(caption)]
    for table in tables:
        header, *rows = (list(map(_markdown, row)) for row in (table.header, *table.rows))
        sides = ["left"] * table.labels + ["right"] * (len(header) - table.labels)
        text = tabulate(
            rows, header, "pipe", colalign=sides if rows else None, disable_numparse=True
        )
        blocks += [f"{_markdown(table.title)}:", text]
    return "\n\n".join(blocks) + "\n"


def as_latex(caption: str, tables: Iterable[Table]) -> str:
    """Not by tabulate, whose booktabs format leaves `[`, `|` and `--` to be read as markup."""
    lines = [r"% Needs \usepackage{booktabs}."]
    for table in tables:
        header, *rows = (
            " & ".join(map(_latex, row)) + r" \\" for row in (table.header, *table.rows)
        )
        columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
        lines += [r"\begin{table}", r"\centering"]
        lines += [rf"\caption{{{_latex(f'{table.title}. {caption}')}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def _markdown(text: str) -> str:
    # An underscore between two letters or digits is never markup.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(LATEX))
