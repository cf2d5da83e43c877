"""Scores the default recipe on many sets, beside the un-adapted model.

    python -m bench.study DATA RUNS --sets eurosat:126 blood:224 --pools 250 1350

DATA holds a tree of class folders for each set but the digits. Every combination of the options is
done unless RUNS holds it already, so the command resumes.

A variant is "default", or settings with commas between them: any option of `conform`, `method`, and
`skew`, the number of the class that then makes up 80% of the pool. With "steps=0", the output is
the un-adapted model's, and the features are those of its read-out. "adapted_on=SET" fits that to
another set.
"""

import argparse
import json
from itertools import product
from pathlib import Path

from bench.study import running, tables
from dnc_ext.files import write_atomically

SETS = "eurosat:126", "blood:224", "hirise:224", "dtd:224", "birds:224"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--models", nargs="+", default=["vit_small_patch14_dinov2"])
    parser.add_argument("--sets", nargs="+", default=SETS, help="each as NAME:SIZE")
    parser.add_argument("--pools", nargs="+", type=int, default=[1350])
    parser.add_argument("--variants", nargs="+", default=["steps=0"])
    parser.add_argument("--splits", nargs="+", type=int, default=[0, 1])
    given, done = parser.parse_args(words), {}
    axes = given.splits, given.models, given.pools, given.variants, given.sets
    for seed, model, pool, variant, each in product(*axes):
        data, _, size = each.partition(":")
        case = running.Case(model, int(size), pool, variant, data, seed)
        if not (path := case.path(given.runs)).exists():
            record = running.measure(case, given.data, given.runs)
            write_atomically(path, json.dumps(record).encode())
        done[case] = json.loads(path.read_text())
    print(tables.results(done))


if __name__ == "__main__":
    main()
