"""The main job as a whole command, against the last release, from this repository's history.

pytest bench/test_job.py --benchmark-only --eurosat FOLDER
"""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

RELEASE, ROOT = "c1ecd0c", Path(__file__).parents[1]


def dnc(tree, *words):
    """`python -m` finds the package of the working folder first."""
    subprocess.run([sys.executable, "-m", "dnc_ext", *map(str, words)], cwd=tree, check=True)


def test_run_on_eurosat(race, request, tmp_path):
    if not (data := request.config.getoption("eurosat")):
        pytest.skip("needs --eurosat, a folder of EuroSAT's class folders")
    subprocess.run(
        ["git", "clone", "-q", "--no-checkout", ROOT, old := tmp_path / "old"], check=True
    )
    subprocess.run(["git", "checkout", "-q", RELEASE], cwd=old, check=True)
    trees, runners = {"ours": ROOT, RELEASE: old}, {}
    for name, tree in trees.items():
        building = "from dnc_ext.ops import native; native.library('cpu')"
        subprocess.run([sys.executable, "-c", building], cwd=tree, check=True)
        flags = "--unlabeled", 1350, "--size", 64, "--device", "cpu", "--out", tmp_path / name
        runners[name] = partial(dnc, tree, "run", data.absolute(), *flags)
    table = "dnc run eurosat --unlabeled 1350 --size 64, against the last release"
    race(
        table, "ResNet-18", runners, ours="ours", peer=RELEASE, ratio=1 / 0.55, rounds=1, warm=False
    )
    ours, theirs = (
        json.loads((tmp_path / n / "result.json").read_bytes())["accuracy"] for n in trees
    )
    for shots, score in theirs["adapted"].items():
        assert ours["adapted"][shots]["mean"] > score["mean"] - 1
