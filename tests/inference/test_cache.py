import os
import shutil

import pytest
import torch
from torch import nn

from dnc_ext import embed, load_images
from dnc_ext.errors import DncWarning, UnreadableImages
from dnc_ext.inference import cache
from dnc_ext.inference.embedded import embed_sets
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


@pytest.fixture
def embedded(model, folder, tmp_path):
    """How many images the model is shown for the folder's features, which must be right."""

    def run(size=8, **options):
        model.seen = 0
        images = load_images(folder)
        (found,) = embed_sets(model, images, size=size, cache=tmp_path / "cache", **options)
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


def test_another_model_or_size_starts_afresh_and_old_files_go(
    embedded, model, tmp_path, monkeypatch
):
    assert (embedded(), embedded(size=9)) == (6, 6)
    model.bias.data += 1e-3
    monkeypatch.setattr(cache, "MAX_BYTES", 0)
    (tmp_path / "cache/mine.sqlite").write_text("not ours")
    assert embedded() == 6
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_a_cache_that_cannot_be_used_only_warns(embedded, tmp_path):
    embedded()
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(b"damaged" * 999)
    with pytest.warns(DncWarning, match=f"without the feature cache {file}"):
        assert embedded() == 6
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
    (before,) = embed_sets(model, images, size=8, cache=tmp_path / "cache")
    save(images.paths[0], noise(8, 8, 3, seed=9))
    (after,) = embed_sets(model, images, size=8, cache=tmp_path / "cache")
    assert (before.features != after.features).any(1).tolist() == [True] + [False] * 5
