"""`dnc label` from its flags to its files."""

import io
import json
import signal
import threading
from urllib.request import urlopen

import numpy as np
import pytest
import tifffile
from PIL import Image

from dnc_ext.commands import adapt
from dnc_ext.labeling.app import Page
from tests.labeling.piles import NEAR_COPY, write_labels
from tests.pictures import noise


def fetched(address):
    with urlopen(address) as response:
        return response.read()


def test_it_adapts_once_and_opens_the_page(pile, table, tiny, sitting, dnc, monkeypatch):
    shown, opened, preparing = [], threading.Event(), Page.preparing
    monkeypatch.setattr(Page, "preparing", lambda *a: shown.append(a[1:]) or preparing(*a))
    monkeypatch.setattr("webbrowser.open", lambda address: opened.set())
    first = sitting(pile, "--out", table, *tiny)
    assert opened.wait(30)
    assert {"Describing", "Embedding"} <= {title for title, done, total in shown if done == total}
    assert any("unlabeled images" in line for line in first["log"])
    kept = table.with_name("labels.adapter.safetensors").read_bytes()
    opened.clear()
    second = sitting(pile, "--out", table, *tiny, "--no-browser")
    assert not opened.is_set()
    assert not any("unlabeled images" in line for line in second["log"])
    other = dnc("label", pile, "--out", table, *tiny[:2], "--size", 24, "--no-browser")
    assert "of another model or size" in other.refusal
    assert table.with_name("labels.adapter.safetensors").read_bytes() == kept


def test_an_interrupted_training_resumes(pile, table, weights, sitting, dnc, monkeypatch):
    def watch(page, title, done, total):
        if total == 3:
            steps.append(done)
            if len(steps) == 1:
                signal.raise_signal(signal.SIGINT)

    plan, steps = adapt.with_preset, []
    short = {"recipe": "simclr", "steps": 3, "batch_size": 4}
    monkeypatch.setattr(adapt, "with_preset", lambda *given: plan(*given).changed(**short))
    monkeypatch.setattr(Page, "preparing", watch)
    flags = pile, "--out", table, "--model", weights, "--size", 16, "--no-browser"
    assert dnc("label", *flags).status == 130
    assert table.with_name("labels.adapter.checkpoint").exists()
    assert any("Resuming" in line for line in sitting(*flags)["log"])
    assert [path.name for path in table.parent.glob("labels*")] == ["labels.adapter.safetensors"]


@pytest.mark.parametrize("tested", [[], range(30, 45)])
def test_the_estimate_is_that_of_check(pile, table, adapted, sitting, dnc, tested):
    write_labels(table, [*range(20), NEAR_COPY], wrong=[3, 7, 11, 12])
    write_labels(test := table.with_suffix(".test.csv"), tested)
    found = {}
    done = sitting(
        *(pile, "--out", table, *adapted, "--no-browser"),
        user=lambda address: found.update(json.loads(fetched(f"{address}estimate"))),
    )
    flags = ["--test", test] * bool(tested)
    checked = json.loads(dnc("check", pile, "--labels", table, *adapted, *flags, "--json").out)
    assert (found["verdict"], found["tested"]) == (checked["verdict"], checked["tested"])
    assert found["rate"] in (checked["accuracy"], checked["balanced_accuracy"])
    assert f"Next: dnc fit {pile} --labels {table} " in done["log"][-1]


def test_a_second_sitting_on_a_table_is_refused(pile, table, adapted, sitting, dnc):
    flags, refusals = [pile, "--out", table, *adapted, "--no-browser"], []
    sitting(*flags, user=lambda _: refusals.append(dnc("label", *flags).log[-1]))
    assert "another dnc label has" in refusals[0]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("file,class\nother.png,cat", "is no image in"),
        ("file,class\n00.png,a|b\n01.png,a", "--multi-label"),
    ],
)
def test_a_table_that_cannot_be_used_is_refused_before_any_work(pile, table, dnc, text, why):
    table.write_text(text)
    assert why in dnc("label", pile, "--out", table, "--model", "none", "--no-browser").refusal
    assert table.read_text() == text


def test_deep_bands_are_shown_readably_and_bad_files_skipped(tmp_path, table, adapted, sitting):
    (tiles := tmp_path / "tiles").mkdir()
    for number in range(4):
        values = 1000 + noise(20, 30, 5, seed=number).astype(np.uint16)
        tifffile.imwrite(tiles / f"{number}.tif", values, photometric="minisblack", planarconfig=1)
    (tiles / "bad.tif").write_bytes(b"II*\0")
    table.write_text("file,class\nbad.tif,cat\n")
    pictures = []
    sitting(
        *(tiles, "--out", table, *adapted, "--bands", "4,3,2", "--skip-bad", "--no-browser"),
        user=lambda address: pictures.append(fetched(f"{address}pictures/0/large")),
    )
    picture = np.asarray(Image.open(io.BytesIO(pictures[0])))
    assert picture.shape == (20, 30, 3)
    assert picture.std() > 30  # on the scale of 16 bits it would be 0.3
    assert np.corrcoef(picture[..., 0].ravel(), noise(20, 30, 5)[..., 3].ravel())[0, 1] > 0.8
