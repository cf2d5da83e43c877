import csv
import json

import pytest

from tests.pictures import part, save

NAME = "=<b id='x'>.png"


@pytest.fixture
def unusual(dnc, weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(20):
        save(tmp_path / "good" / f"{seed}.png", part(seed, 48, 600))
    for seed in range(3):
        save(tmp_path / "new" / f"{seed}.png", part(30 + seed, 48, 600))
    save(tmp_path / "new" / NAME, part(40, 48, 600, spot=(0.9, 0.5)))
    return lambda *flags: dnc("unusual", "new", "--model", weights, "--size", 48, *flags)


def test_the_table_and_its_page(unusual, tmp_path):
    ending = unusual("--good", "good", "--out", "odd.csv")
    assert ending.status == 0
    assert not [line for line in ending.log if line.startswith("warning")]
    rows = list(csv.DictReader((tmp_path / "odd.csv").read_text().splitlines()))
    assert list(rows[0]) == ["file", "score", "flagged", "x", "y", "nearest"]
    assert (len(rows), rows[0]["file"], rows[0]["flagged"]) == (4, f"'{NAME}", "1")
    assert rows[-1]["flagged"] == "0"
    assert float(rows[0]["x"]) == pytest.approx(0.9, abs=0.06)
    assert (tmp_path / "good" / rows[0]["nearest"]).exists()
    page = (tmp_path / "odd.html").read_text()
    assert "<b id" not in page
    assert "&lt;b id" in page
    assert page.count("data:image/jpeg") == 4 * 4
    assert "already exists" in unusual("--out", "odd.csv").refusal


def test_a_bad_file_is_named_before_the_work_or_skipped(unusual, tmp_path):
    for folder in "good", "new":
        (tmp_path / folder / "cut.png").write_bytes(b"\x89PNG")
    ending = unusual("--good", "good", "--out", "odd.csv")
    assert all(f"{folder}/cut.png" in ending.refusal for folder in ("good", "new"))
    assert not [line for line in ending.log if line.startswith("Comparing")]
    assert not list(tmp_path.glob("odd.*"))
    result = json.loads(unusual("--skip-bad", "--json", "--out", "odd.csv").out)
    assert [row["flagged"] for row in result["ranking"]] == [None] * 4
    assert (result["ranking"][0]["file"], result["skipped"]) == (
        NAME,
        [str(tmp_path / "new/cut.png")],
    )


def test_a_rate_of_false_alarms_needs_good_images(unusual):
    assert "--false-alarms needs --good" in unusual("--false-alarms", 0.1).refusal
