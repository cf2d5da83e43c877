"""`dnc suggest`, `dnc check` and sorting: the way from a messy folder to sorted images."""

import csv
import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.pictures import noise, save

CLASSES = "=sum(1)", "<b>river</b>", "../up"


def rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def truth(name):
    return CLASSES[int(re.search(r"(\d)-\d", name)[1])]


def fill_in(table):
    found = rows(table)
    assert {row["class"] for row in found} == {""}
    with Path(table).open("w", newline="") as file:
        csv.writer(file).writerows(
            [["file", "class"], *([r["file"], truth(r["file"])] for r in found)]
        )
    return [row["file"] for row in found]


@pytest.fixture
def run(dnc, adapter, tmp_path, monkeypatch):
    """In a folder whose `pile` has three colours, a blank frame, a copy and a cut-off file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dnc_ext.data.listing.stand_ins.cache_folder", lambda: tmp_path / "cache")
    for label in range(3):
        for index in range(9):
            pixels = noise(8, 8, 3, seed=[label, index]) // 8 + np.uint8(200 * np.eye(3)[label])
            save(Path("pile", "may" if index % 2 else "june", f"{label}-{index // 2}.png"), pixels)
    save(Path("pile/blank.png"), np.zeros((8, 8, 3), np.uint8))
    shutil.copy("pile/may/0-0.png", "pile/copy of 0-0.png")
    Path("pile/cut.png").write_bytes(Path("pile/may/0-0.png").read_bytes()[:70])

    def command(line, skip=("--skip-bad",)):
        return dnc(*line.split(), "--adapter", adapter, *skip)

    return command


def test_two_rounds_of_tables_lead_to_sorted_images(run):
    before = {path: path.read_bytes() for path in Path("pile").rglob("*.png")}
    assert "cut.png" in run("suggest pile --out 1.csv", skip=()).refusal
    assert run("suggest pile --count 6 --out 1.csv").status == 0
    first = fill_in("1.csv")
    assert set(map(truth, first)) == set(CLASSES)
    assert run("suggest pile --count 6 --labels 1.csv --out 2.csv").status == 0
    second, sheet = fill_in("2.csv"), Path("2.html").read_text()
    assert re.findall(r"Row (\d+)</b> <bdi>(.*?)<", sheet) == [
        (str(row), name) for row, name in enumerate(second, 2)
    ]
    assert sheet.count("data:image/jpeg") == 6
    assert html.escape(CLASSES[1]) in sheet
    labels = "--labels 1.csv --labels 2.csv"
    warned = run(f"suggest pile --count 99 --random {labels} --out test.csv").log
    assert any("only 15 images left" in line for line in warned)
    assert len({*first, *second, *fill_in("test.csv")}) == 27

    table = run(f"check pile {labels} --out check.html").out
    assert all(words in table for words in ("Cross-validated", "biased test", *CLASSES))
    assert "Confusions" in (page := Path("check.html").read_text())
    assert CLASSES[1] not in page
    tested = json.loads(run(f"check pile {labels} --test test.csv --json").out)
    assert (tested["tested"], tested["accuracy"]["value"]) == (15, 100)

    assert run(f"predict pile {labels} --reject --sort-into sorted --out all.csv").status == 0
    found = {row["file"]: row for row in rows("all.csv")}
    assert list(found["blank.png"]) == ["file", "class", "confidence", "runner_up", "unfamiliar"]
    assert (found["blank.png"]["class"], found["blank.png"]["unfamiliar"]) == ("", "1.0")
    assert all(row["class"] != row["runner_up"] for row in found.values())
    folders = {"=sum(1)": CLASSES[0], "<b>river<_b>": CLASSES[1], "_._up": CLASSES[2]}
    placed = list(Path("sorted").glob("*/*"))
    assert len(placed) == len(found) == 29
    kept = [path for path in placed if path.parent.name != "unfamiliar"]
    assert len(kept) == sum(row["class"] != "" for row in found.values()) > 20
    assert all(folders[path.parent.name] == truth(path.name) for path in kept)
    assert Path("sorted/unfamiliar/blank.png").read_bytes() == before[Path("pile/blank.png")]
    assert {path.stat().st_nlink for path in placed} == {1}
    assert {path: path.read_bytes() for path in Path("pile").rglob("*.png")} == before
    assert "sorted already exists" in run(f"predict pile {labels} --sort-into sorted").refusal


def test_copies_that_are_dragged_into_folders_come_back(run):
    assert run("suggest pile --count 8 --out todo").status == 0
    unsure, *others = sorted(Path("todo").iterdir())
    assert (len(others), unsure.stat().st_nlink) == (7, 1)
    for path in others:
        (folder := Path("todo", str(CLASSES.index(truth(path.name))))).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    ending = run("suggest pile --count 99 --support todo --json")
    assert len(json.loads(ending.out)["suggestions"]) == 27 - 7
    assert json.loads(ending.out)["skipped"] == [str(Path("pile/cut.png").absolute())]
    assert f"left out {unsure.name}" in ending.log[0]
    assert "Recall" in run("check todo").out
    assert run("predict pile --support todo --sort-into sorted --copy").status == 0
    assert {path.stat().st_nlink for path in Path("sorted").glob("*/*")} == {1}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("suggest pile --out todo.xlsx", ".csv file or a folder"),
        ("suggest pile --out pile", "pile already exists"),
        ("suggest pile --count 0", "--count must be"),
        ("suggest pile --labels pile", "as --support pile"),
        ("check", "give the labeled images"),
        ("check pile --out check.csv", ".html file"),
        ("check pile --test absent", "absent: No such file"),
        ("predict pile", "give the labels"),
        ("predict pile --support pile --copy", "needs --sort-into"),
    ],
)
def test_slips(run, line, cause):
    assert cause in run(line).refusal
