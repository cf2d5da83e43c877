"""Scores a recipe over many sets and backbones, beside the un-adapted model.

    python -m bench.study DATA RUNS --models resnet18 --variants default far=0 far=1

DATA holds a tree of class folders for each set but the digits. Every combination of the options is
done unless RUNS holds it already, so the command resumes, and several can share one RUNS.

A variant is "default", or settings with commas between them: any option of `conform`, `method`, and
`skew`, the number of the class that then makes up 80% of the pool. Two variants train nothing:
"inner" scores the model's inner description, and "peer=MODEL" another model's features.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from bench.study import running, tables, teachers
from bench.study.cases import MODELS, SETS, Case, Folders


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--pools", nargs="+", type=int, default=[250, 1350])
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--variants", nargs="+", default=["default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--classifier", choices=["centroid", "probe"], default="centroid")
    parser.add_argument("--weights", type=Path, help="a folder of MODEL.safetensors, if no hub")
    parser.add_argument("--teachers", action="store_true", help="only compare teachers' purity")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1, help="0 only prints what RUNS holds")
    given = parser.parse_args(words)
    folders = Folders(given.data, given.runs, given.weights)
    axes = given.models, given.sizes, given.pools, given.sets, given.variants
    cases = [Case(*values, seed) for seed in given.seeds for values in product(*axes)]
    if given.teachers:
        print(teachers.compared(cases, folders, given.device))
        return
    work = list(dict.fromkeys(each for case in cases for each in (case.source, case)))
    do = partial(running.run, folders=folders, device=given.device)
    if given.workers == 1:
        list(map(do, work))
    elif given.workers:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        with ProcessPoolExecutor(given.workers, get_context("spawn")) as workers:
            list(workers.map(do, work))
    done = tables.finished(cases, folders)
    print(tables.summary(done, given.classifier), end="\n\n")
    print(tables.results(done, given.classifier))


if __name__ == "__main__":
    main()
