"""`dnc compare`: whether paired results differ by more than chance."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dnc_ext.cli.options import Json
from dnc_ext.cli.printing import print_json, print_text


def compare(
    table: Annotated[
        Path, Argument(help="A CSV file with a row per setting, or one column of differences.")
    ],
    baseline: Annotated[str, Option(help="The column to compare with.")] = "baseline",
    candidate: Annotated[str, Option(help="The column that should be higher.")] = "candidate",
    tests: Annotated[
        int | None, Option(help="How many tests share --alpha. Default: the number of pairs.")
    ] = None,
    alpha: Annotated[float, Option(help="The level of significance.")] = 0.05,
    as_json: Json = False,
) -> None:
    """Test paired results: the exact Wilcoxon signed-rank test, with a Bonferroni threshold.

    Example: dnc compare results.csv --baseline frn --candidate frn+tdm --tests 4
    """
    from dnc_ext.experiments.pairs import read_differences
    from dnc_ext.fewshot import wilcoxon

    differences = read_differences(table, baseline, candidate)
    found = wilcoxon(differences, tests=tests, alpha=alpha)
    if as_json:
        print_json(asdict(found) | {"significant": found.significant})
        return
    mean = sum(differences) / len(differences)
    print_text(f"{found.pairs} pairs, {found.ties} of them equal; mean difference {mean:+.4g}")
    print_text(f"W+ = {found.positive:g}, W- = {found.negative:g}")
    print_text(f"p = {found.p:.4g}".replace("e-0", "e-") + " (exact, one-sided)")
    verdict = "Significant" if found.significant else "Not significant"
    print_text(f"{verdict} at the Bonferroni threshold of {found.threshold:.4g}")
