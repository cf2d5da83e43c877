"""The study's results as Markdown."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np

from bench.study.cases import Case, Folders, Record

DETAILS = {"far": ".2f", "kept": ".2f", "steps": ".0f", "seconds": ".0f"}

Done = dict[Case, list[Record]]  # the records of all seeds, under the case of seed 0


def finished(cases: list[Case], folders: Folders) -> Done:
    """Those that are done, and their un-adapted models."""
    done = defaultdict(list)
    for case in sorted({*cases, *(case.source for case in cases)}):
        if all(each.path(folders).exists() for each in (case, case.source)):
            done[replace(case, seed=0)].append(json.loads(case.path(folders).read_text()))
    return dict(done)


def results(done: Done, classifier: str) -> str:
    """A row for each case, with the mean over its seeds."""
    rows = []
    for case, records in done.items():
        if case == case.source:
            continue
        details = [
            f"{np.mean([r[key] for r in records]):{spec}}" if all(key in r for r in records) else ""
            for key, spec in DETAILS.items()
        ]
        scores = (_shots(_accuracy(done[each], classifier)) for each in (case.source, case))
        rows.append([*case.name.split("/")[:-1], str(len(records)), *scores, *details])
    titles = ["Model", "Size", "Pool", "Set", "Variant", "Seeds", "Un-adapted", "Adapted", *DETAILS]
    return table(titles, rows)


def summary(done: Done, classifier: str) -> str:
    """The default recipe over the sets: its mean and least gain, and what judging `far` costs."""
    scores = {case: _accuracy(records, classifier) for case, records in done.items()}
    groups = defaultdict(list)
    for case in scores:
        if case.variant == "default":
            groups[case.model, str(case.size), str(case.pool)].append(case)
    rows = []
    for group, cases in groups.items():
        gains = [scores[case] - scores[case.source] for case in cases]
        forced = [replace(case, variant=f"far={far}") for far in (0, 1) for case in cases]
        behind = ""
        if all(case in scores for case in forced):
            better = np.reshape([scores[case] for case in forced], (2, len(cases), -1)).max(0)
            behind = _shots((better - [scores[case] for case in cases]).mean(0))
        figures = _shots(np.mean(gains, 0)), _shots(np.min(gains, 0)), behind
        rows.append([*group, str(len(cases)), *figures])
    titles = ["Model", "Size", "Pool", "Sets", "Mean gain", "Least gain"]
    return table([*titles, "Behind the better of far = 0 and 1"], rows)


def table(titles: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))


def _accuracy(records: list[Record], classifier: str) -> np.ndarray:
    """(shots,): the mean over the seeds."""
    return np.mean([record[classifier] for record in records], 0)


def _shots(figures: np.ndarray) -> str:
    return " / ".join(f"{figure:.1f}" for figure in figures)
