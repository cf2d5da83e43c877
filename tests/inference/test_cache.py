import os
import pickle
import shutil
import sqlite3
from contextlib import closing
from importlib import metadata

import pytest
import torch
from torch import nn

from dnc_ext import embed, load_images
from dnc_ext.errors import DncWarning, UnreadableImages
from dnc_ext.inference import cache, cache_key
from dnc_ext.inference.embedded import embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.layers import AtomConv2d
from dnc_ext.models import input_spec_of
from dnc_ext.ops.build import sources
from tests.pictures import class_folders, noise, save


class Counting(nn.Conv2d):
    def forward(self, x):
        self.seen += len(x) if isinstance(x, torch.Tensor) else 0
        return super().forward(x)


@pytest.fixture
def folder(tmp_path):
    return class_folders(tmp_path / "images", classes=2, images=3)


@pytest.fixture
def model():
    return Counting(3, 4, 3)


def encoder(model, tmp_path, size=8):
    return Encoder(model, input_spec_of(model, size), cache=tmp_path / "cache")


@pytest.fixture
def embedded(model, folder, tmp_path):
    """How many images the model is shown for the folder's features, which must be right."""

    def run(size=8, **options):
        model.seen = 0
        images = load_images(folder)
        (found,) = embed_sets(encoder(model, tmp_path, size), images, **options)
        seen = model.seen
        torch.testing.assert_close(found.features, embed(model, found.images, size=size))
        return seen

    return run


def test_only_new_content_is_embedded(embedded, folder):
    assert (embedded(), embedded()) == (6, 0)
    (folder / "class 0").rename(folder / "renamed")
    shutil.copy(folder / "renamed/0.png", folder / "copy.png")
    assert embedded() == 0
    before = save(folder / "a.bmp", noise(8, 8, 3, seed=1)).stat()
    assert embedded() == 1
    edited = save(folder / "a.bmp", noise(8, 8, 3, seed=2))  # of the same length and time
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert embedded() == 1


def test_another_model_or_size_starts_afresh_and_old_rows_go(embedded, model, monkeypatch):
    assert (embedded(), embedded(size=9)) == (6, 6)
    model.bias.data += 1e-3
    assert (embedded(), embedded()) == (6, 0)
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    assert (embedded(size=10), embedded()) == (6, 6)


def test_the_key_has_attributes_decoders_and_kernels(model, monkeypatch):
    def key():
        cache_key._installation.cache_clear()
        return cache_key.model_digest(model, "float32", None)

    keys = [key()]
    for pool in "avg", "max", torch.amax, lambda x: x + 1, lambda x: x + 2:
        model.global_pool = pool
        keys.append(key())
    usual = metadata.version
    monkeypatch.setattr(metadata, "version", lambda n: "0" if n == "tifffile" else usual(n))
    keys.append(key())
    monkeypatch.setattr(sources, "source_digest", lambda: "edited")
    keys.append(key())
    assert len(set(keys)) == len(keys)
    assert key() == keys[-1]
    cache_key._installation.cache_clear()


def test_running_a_divided_model_does_not_change_its_key():
    model = AtomConv2d(3, 4, 3)
    before = cache_key.model_digest(model, "float32", None)
    model(torch.randn(1, 3, 8, 8)).sum().backward()
    assert cache_key.model_digest(model.eval(), "float32", None) == before


def test_a_damaged_row_is_computed_again(embedded, model, folder, tmp_path):
    model.seen = 0
    (found,) = embed_sets(encoder(model, tmp_path), load_images(folder))
    (file,) = (tmp_path / "cache").iterdir()
    row = found.features[2].numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(row, b"\xff" * len(row)))
    assert (embedded(), embedded()) == (1, 0)


@pytest.mark.parametrize("kept", [0, 100, 5000])
def test_a_corrupt_file_is_replaced(embedded, tmp_path, kept):
    embedded()
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:kept] + b"damaged" * 9999)
    assert (embedded(), embedded()) == (6, 0)


def test_a_planted_entry_is_neither_unpickled_nor_followed(embedded, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    embedded()
    (mine := tmp_path / "mine").touch()
    with closing(sqlite3.connect(tmp_path / "cache/cache.db")) as database, database:
        change = "UPDATE Cache SET mode = 4, value = ?, filename = ?"
        database.execute(change, [pickle.dumps(Planted()), str(mine)])
    assert (embedded(), embedded()) == (6, 0)
    assert mine.exists()
    assert not (tmp_path / "ran").exists()


def test_a_cache_that_cannot_be_used_only_warns(embedded, tmp_path):
    embedded()
    (file,) = (tmp_path / "cache").iterdir()
    shutil.rmtree(file.parent)
    file.parent.touch()
    with pytest.warns(DncWarning, match="without the feature cache"):
        assert embedded() == 6


def test_bad_files_are_all_named_even_if_they_are_equal(embedded, folder):
    bad = [folder / name for name in ("empty.png", "empty too.png", "link.png")]
    bad[0].touch(), bad[1].touch(), bad[2].symlink_to("gone.png")
    with pytest.raises(UnreadableImages) as error:
        embedded()
    assert error.value.causes.keys() == set(map(str, bad))
    for expected in 6, 0:
        with pytest.warns(DncWarning, match="skipped 3 of 9"):
            assert embedded(skip_bad=True) == expected


def test_warnings_about_images_outlast_their_decoding(embedded, folder):
    save(folder / "strip.png", noise(4, 90, 3))
    for shown in 7, 0:
        with pytest.warns(DncWarning, match="strip.png has one side over 8 times") as caught:
            assert embedded() == shown
        assert len(caught) == 2  # `embed` decodes, and warns too


def test_an_edit_is_noticed_in_a_set_that_was_embedded_before(model, folder, tmp_path):
    images, model.seen = load_images(folder), 0
    (before,) = embed_sets(encoder(model, tmp_path), images)
    save(images.paths[0], noise(8, 8, 3, seed=9))
    (after,) = embed_sets(encoder(model, tmp_path), images)
    assert (before.features != after.features).any(1).tolist() == [True] + [False] * 5
