"""Unreadable files, blank frames and duplicates in a user's folder."""

import json
import shutil

import numpy as np
import pytest
import torch

from dnc_ext import embed, load_images, models
from dnc_ext.data import PixelStore, decoder
from dnc_ext.data.screening import Screened, only, screen
from dnc_ext.errors import DncWarning, InputError, UnreadableImages
from dnc_ext.recipes import unlabeled
from tests.pictures import noise, save
from tests.recipes.test_conform import changed, run, small_model, state

BAD = ["class 0/cut.png", "class 2/empty.jpg", "class 3/link.png", "class 4/page.jpg"]


@pytest.fixture(scope="module")
def messy(tmp_path_factory, data):
    root = shutil.copytree(data, tmp_path_factory.mktemp("messy") / "data")
    whole = (data / "class 0" / "0.png").read_bytes()
    (root / BAD[0]).write_bytes(whole[: len(whole) // 2])
    (root / BAD[1]).touch()
    (root / BAD[2]).symlink_to("gone.png")
    (root / BAD[3]).write_text("<html>Not found</html>")
    return root


@pytest.mark.parametrize("memory", [0, 2**27])
def test_one_error_names_them_all(messy, weights, monkeypatch, memory):
    monkeypatch.setattr(decoder, "MAX_MEMORY_BYTES", memory)
    with pytest.raises(UnreadableImages) as caught:
        embed(models.load_backbone(weights), load_images(messy), size=16)
    assert list(caught.value.causes) == [str(messy / name) for name in BAD]
    others = "{}, {} and {}".format(*(messy / name for name in BAD[1:]))
    assert str(caught.value).endswith(f"unreadable: {others}. --skip-bad goes on without all 4")


@pytest.fixture
def training(dnc, weights, tmp_path):
    def attempt(command, folder, name, *more):
        flags = "--model", weights, "--size", 16, "--recipe", "simclr", "--steps", 1, "--json"
        return dnc(command, folder, "--out", tmp_path / f"{name}.safetensors", *flags, *more)

    return attempt


def test_skipping_gives_what_a_clean_folder_does(training, messy, data):
    refusal = training("adapt", messy, "a").refusal
    assert all(name in refusal for name in [*BAD, "--skip-bad"])
    ending = training("adapt", messy, "a", "--skip-bad")
    assert all(name in "".join(ending.log) for name in BAD)
    result, clean = json.loads(ending.out), json.loads(training("adapt", data, "b").out)
    assert result["skipped"] == [str(messy / name) for name in BAD]
    assert (result["training"], result["images"]) == (clean["training"], clean["images"])


def test_a_skipped_source_image_is_listed_too(training, messy, support):
    flags = "--recipe", "startup", "--source", messy, "--skip-bad"
    result = json.loads(training("adapt", support, "a", *flags).out)
    assert result["skipped"] == [str(messy / name) for name in BAD]


def test_run_names_the_bad_files_of_both_parts_or_skips_them(training, messy):
    first, _ = load_images(messy).split(40)
    assert 0 < len(set(BAD) & set(first.names)) < len(BAD)
    refusal = training("run", messy, "a", "--unlabeled", 40).refusal
    assert all(name in refusal for name in BAD)
    flags = "--unlabeled", 9, "--classifier", "centroid", "--skip-bad"
    assert len(json.loads(training("run", messy, "a", *flags).out)["skipped"]) == len(BAD)


def test_eval_skips(dnc, messy, data, adapter):
    flags = "--adapter", adapter, "--episodes", 3, "--skip-bad", "--json"
    found, clean = (json.loads(dnc("eval", folder, *flags).out) for folder in (messy, data))
    assert (found["accuracy"], len(found["skipped"])) == (clean["accuracy"], len(BAD))


def test_skipping_in_python(messy, data):
    with pytest.warns(DncWarning, match="skipped 4 of"):
        images = load_images(messy, skip_bad=True)
    assert images.names == load_images(data).names
    assert "not a file" in images.skipped[str(messy / BAD[2])]
    with pytest.raises(InputError, match="no image can be read"):
        load_images(messy / BAD[1], skip_bad=True)


@pytest.mark.parametrize("on_disk", [False, True])
def test_only_one_colour_is_blank_and_only_equal_pixels_are_duplicates(on_disk):
    flat = np.full((8, 8, 3), (20, 40, 90), np.uint8)
    dot, stripes = flat.copy(), flat.copy()
    dot[5, 5, 1], stripes[:, 3] = 41, 0
    rows = np.stack([flat, dot, stripes, stripes.transpose(1, 0, 2), flat, dot])
    store = PixelStore.filled(torch.from_numpy(rows), [rows], on_disk)
    found = screen(store)
    assert (found.kept, found.blank, found.duplicates) == ([1, 2, 3], [0, 4], {5: 1})
    assert np.array_equal(only(store, found.kept)[:], rows[1:4])


@pytest.fixture
def repetitive(tmp_path):
    for number in range(12):
        save(tmp_path / "images" / f"a{number}.png", noise(8, 8, 3, seed=number))
    clean = load_images(tmp_path / "images")
    save(tmp_path / "images" / "copy.bmp", noise(8, 8, 3, seed=1))
    for level in 0, 255:
        save(tmp_path / "images" / f"{level}.jpg", np.full((8, 8, 3), level, np.uint8))
    return clean, load_images(tmp_path / "images")


def test_blank_frames_and_duplicates_are_counted_and_teach_nothing(repetitive, tmp_path):
    (clean, images), expected = repetitive, small_model()
    run(expected, clean, "simclr")
    for _ in "first", "resumed":
        training = run(model := small_model(), images, "simclr", checkpoint=tmp_path / "checkpoint")
        assert (training.images, training.findings) == (12, {"blank": 2, "duplicates": 1})
        assert training.notes == ["Kept 2 blank frames and 1 duplicate out of training."]
        assert not changed(model, state(expected))


def test_a_checkpoint_of_the_first_release_keeps_its_duplicates(repetitive, tmp_path, monkeypatch):
    """That release screened nothing, as if no two images were equal."""
    images, path = repetitive[1], tmp_path / "checkpoint"
    with monkeypatch.context() as patch:
        patch.setattr(unlabeled, "screen", lambda store: Screened(list(range(len(store))), [], {}))
        expected = run(small_model(), images, "simclr", checkpoint=path)
    assert run(small_model(), images, "simclr", checkpoint=path) == expected
    assert expected.images == 15
