"""The tables "Methods" and "The wrong domain" of docs/results.md.

    python -m bench.accuracy DATA RUNS [PATTERN ...]

DATA holds the class folders eurosat/, plantvillage/ and caltech101/. Each run whose name matches a
pattern (default: all) is done unless RUNS holds it already.
"""

import argparse
import json
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import nn

from bench.study.tables import table
from dnc_ext import conform, evaluate, load_images, prepare
from dnc_ext.data import ImageSet
from dnc_ext.devices import choose_device
from dnc_ext.files import write_atomically
from dnc_ext.models import load_backbone
from dnc_ext.training import reusing_memory

SIZE, SEEDS = 64, (0, 1, 2)
UNLABELED = {"eurosat": 1350, "plantvillage": 1350, "caltech101": 330}
METHODS: dict[str, dict[str, Any]] = {
    "atoms": {},
    "norm": {},
    "full": {},
    "dc-9": {"recipe": "simclr", "steps": 150},  # as many views as ours
}


def names() -> Iterator[str]:
    """Each is METHOD/SET/SEED."""
    yield from ("source/none/0", "atoms/caltech101/0")
    for data in "eurosat", "plantvillage":
        yield from (f"{method}/{data}/{seed}" for method in METHODS for seed in SEEDS)


@cache
def split(root: Path, data: str) -> tuple[ImageSet, ImageSet]:
    return load_images(root / data).split(UNLABELED[data])


def adapted(root: Path, method: str, data: str, seed: str) -> nn.Module:
    model = load_backbone("resnet18").to(choose_device("auto"))
    if method != "source":
        prepare(model, method, seed=int(seed))
        with reusing_memory():
            conform(model, split(root, data)[0], size=SIZE, seed=int(seed), **METHODS[method])
    return model


def scores(root: Path, model: nn.Module) -> dict[str, list[float]]:
    """On every set, at 1 and 5 shots."""
    return {
        data: [evaluate(model, split(root, data)[1], shots, size=SIZE).mean for shots in (1, 5)]
        for data in UNLABELED
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'atoms/*/0'")
    given = parser.parse_args()
    found: dict[str, list[dict[str, list[float]]]] = {}
    for name in names():
        path = given.runs / f"{name}.json"
        if not path.exists() and any(fnmatch(name, pattern) for pattern in given.patterns):
            record = scores(given.data, adapted(given.data, *name.split("/")))
            write_atomically(path, json.dumps(record).encode())
        if path.exists():
            found.setdefault(name.rpartition("/")[0], []).append(json.loads(path.read_text()))
    rows = [
        [*row.split("/"), str(len(seeds))]
        + [
            " / ".join(f"{fmean(s[data][k] for s in seeds):.1f}" for k in (0, 1))
            for data in UNLABELED
        ]
        for row, seeds in found.items()
    ]
    print(table(["Method", "Adapted on", "Seeds", *UNLABELED], rows))


if __name__ == "__main__":
    main()
