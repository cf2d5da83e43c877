"""A setting is declared once, and reaches the flags, the grids, the result and the checkpoint."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from dnc_ext.errors import InputError
from dnc_ext.experiments.grid.grid_file import read_grid
from dnc_ext.recipes import RECIPES
from dnc_ext.settings.everyday import Check, Predict
from dnc_ext.settings.groups import Adapting, Encoding, Stepping
from dnc_ext.settings.record import Record, group

START = {"recipe": "simclr", "steps": 2, "batch_size": 4, "size": 16}
OTHER = {
    "recipe": "byol",
    "protocol": "benchmark",
    "steps": 3,
    "batch_size": 3,
    "learning_rate": 0.01,
    "flip": False,
    "rotate": True,
    "min_crop": 0.9,
    "precision": "float32",
    "method": "dc-9",
    "l1": 1e-3,
    "seed": 1,
}


@pytest.fixture
def adapt(dnc, support, weights, tmp_path):
    def run(**settings):
        flags = ["--model", weights, "--device", "cpu", "--out", tmp_path / "a.safetensors"]
        for name, value in (START | settings).items():
            name = name.replace("_", "-")
            flags += {"True": [f"--{name}"], "False": [f"--no-{name}"]}.get(
                str(value), [f"--{name}", value]
            )
        return dnc("adapt", support, "--json", *flags)

    return run


def test_a_record_refuses_a_bad_value_as_it_is_built():
    with pytest.raises(InputError, match="--min-crop must be above 0"):
        Adapting.of(min_crop=0)


def test_a_setting_goes_by_its_own_name_in_any_group():
    how = Adapting.of(steps=3, recipe="byol").filled(steps=9, flip=False).changed(seed=2)
    assert (how.stepping, how.preparing.seed) == (Stepping(steps=3, flip=False), 2)
    assert Adapting.of(**how.flat()) == how


def test_a_record_offers_only_the_settings_that_it_takes_from_a_group(tmp_path):
    values = {"images": tmp_path, "labels": (tmp_path / "a.csv",), "group_column": "site"}
    assert Check.of(**values).result()["settings"]["group_column"] == "site"
    with pytest.raises(TypeError, match="group_column"):
        Predict.of(**values)


def test_two_groups_cannot_bring_the_same_name():
    class Both(Record):
        stepping: Stepping = group(Stepping)
        encoding: Encoding = group(Encoding)

    with pytest.raises(TypeError, match="two settings named precision"):
        Both.settings()


def test_each_setting_is_a_flag_a_key_and_a_line_of_the_result(adapt):
    assert OTHER.keys() <= Adapting.settings().keys()
    result = json.loads(adapt(**OTHER).out)
    assert result["settings"].items() >= OTHER.items()
    trained = OTHER.keys() - {"method", "l1"}
    assert {name: result["training"][name] for name in trained}.items() <= OTHER.items()
    assert result["precision"] == "float32"

    keys = "".join(f"{name} = {json.dumps(value)}\n" for name, value in OTHER.items())
    cell = read_grid(f'format = 1\ndataset = "a"\n{keys}')[1]
    assert cell.given().items() >= OTHER.items()


def test_a_checkpoint_refuses_other_settings(adapt, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RECIPES["simclr"], "begin", Mock(side_effect=KeyboardInterrupt))
        assert adapt().status == 130
    # Precision aside: a training may go on on another machine, which runs another.
    for name in OTHER.keys() - {"precision"}:
        assert "checkpoint of a run with" in adapt(**{name: OTHER[name]}).refusal, name
    assert adapt().status == 0


def test_no_hint_about_resuming_without_a_checkpoint(adapt, monkeypatch):
    monkeypatch.setattr("dnc_ext.models.load_backbone", Mock(side_effect=KeyboardInterrupt))
    assert adapt() == (130, "", [])


@pytest.mark.parametrize(
    "allocate",
    [
        partial(torch.empty, 2**60, dtype=torch.uint8),
        partial(bytearray, 2**60),
        Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")),
    ],
)
def test_out_of_memory_is_one_line_that_names_the_flags(adapt, monkeypatch, allocate):
    with ThreadPoolExecutor() as pool:  # glibc gives a thread whose request fails another heap
        error = pool.submit(allocate).exception()
    monkeypatch.setattr(RECIPES["simclr"], "loss", Mock(side_effect=error))
    assert adapt().refusal == "error: out of memory; try a smaller --size or --batch-size"
