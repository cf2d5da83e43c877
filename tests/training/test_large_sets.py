"""A set that is too large for memory gives the same results from a file, or in one pass."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from dnc_ext import load_images
from dnc_ext.data import PixelStore, decoder, load_digits, pixel_store, split_classes
from dnc_ext.data.listing import source
from dnc_ext.data.listing.folder import FolderSource
from dnc_ext.errors import DncError, InputError
from dnc_ext.inference import embed, feature_rows
from dnc_ext.recipes import byol, meta_train
from dnc_ext.recipes.unlabeled import takes
from tests.disk import full_disk
from tests.fewshot.test_meta_train import SMALL, tiny
from tests.pictures import class_folders
from tests.recipes.test_conform import (
    SIZE,
    changed,
    each_recipe,
    run,
    small_model,
    source_images,
    state,
)
from tests.training.card import Card
from tests.training.test_checkpoint import press_ctrl_c, steps  # noqa: F401


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("images"), classes=6, images=21)


@pytest.fixture
def all_large(monkeypatch, tmp_path):
    """Once this is called, every new set counts as large, and its file lies in `tmp_path`."""

    def begin():
        monkeypatch.setattr(decoder, "MAX_MEMORY_BYTES", 0)
        source_images.cache_clear()

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(byol, "HIDDEN", 32)
    yield begin
    source_images.cache_clear()


@pytest.fixture
def reads(monkeypatch):
    indices, read = [], FolderSource.read
    monkeypatch.setattr(FolderSource, "read", lambda *a: indices.append(a[1]) or read(*a))
    return indices


def digits():
    return load_digits().split(24)[0]


def open_files(folder):
    targets = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):  # the listing's own
            targets.append(descriptor.readlink())
    return [target for target in targets if target.parent == folder]


def test_a_file_is_indexed_as_the_tensor_is(folder, all_large, reads):
    tensor = load_images(folder).pixels(6)
    all_large()
    images = load_images(folder)
    file = images.pixels(6)
    assert (type(file), len(file), file.shape) == (PixelStore, len(tensor), tensor.shape)
    rows = torch.tensor([[125, 0], [7, 7]])
    for index in 3, -1, slice(2), slice(None, None, 50), slice(0), [5, 1], rows:
        assert file[index].equal(tensor[index])
    for parts in file.split(50), images.batches(6, 50):
        torch.testing.assert_close(tuple(parts), tensor.split(50))
    with pytest.raises(IndexError):
        file[126]
    assert len(reads) == 2 * len(images)  # once for each of the two sets


def test_the_file_has_no_name_and_ends_with_its_set(folder, all_large, tmp_path):
    all_large()
    images = load_images(folder)
    images.pixels(SIZE)
    assert (len(open_files(tmp_path)), list(tmp_path.iterdir())) == (1, [])
    del images
    assert not open_files(tmp_path)


def test_a_bad_image_frees_the_file_at_once(all_large, tmp_path):
    all_large()
    (class_folders(tmp_path / "set", 1, 20) / "z.png").touch()
    with pytest.raises(InputError, match=r"cannot read the image .*z\.png") as kept:
        load_images(tmp_path / "set").pixels(SIZE)
    assert kept.tb
    assert not open_files(tmp_path)


def test_room_is_checked_before_decoding(folder, all_large, reads, monkeypatch, tmp_path):
    all_large()
    decoded = load_images(folder)
    decoded.pixels(SIZE)
    reads.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=2**30))
    with pytest.raises(InputError, match=f"1.5 GiB in {tmp_path}, which has 1.0 GiB free; set TMP"):
        load_images(folder).pixels(2048)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=0))
    decoded.require_room(SIZE)  # it has its room already
    monkeypatch.undo()
    all_large()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(DncError, match="absent: No such file or directory; set TMPDIR"):
        load_images(folder).pixels(SIZE)
    assert not reads


@pytest.mark.parametrize("reserving", [True, False])
def test_a_refused_write_gets_one_line(folder, all_large, monkeypatch, tmp_path, reserving):
    all_large()
    if not reserving:  # as where the file system compresses, or copies on write
        monkeypatch.setattr(os, "posix_fallocate", lambda *span: None)
    images, cause = load_images(folder), os.strerror(errno.EFBIG)
    message = f"^cannot keep .* in {tmp_path}: {cause}; set TMPDIR"
    with full_disk(10_000), pytest.raises(DncError, match=message):
        images.pixels(SIZE, progress=False)
    assert not open_files(tmp_path)


def test_embed_streams_without_a_file(folder, all_large, reads, monkeypatch):
    model, ahead = small_model(), []
    expected = embed(model, load_images(folder), size=SIZE, batch_size=10)
    all_large()
    reads.clear()
    monkeypatch.setenv("TMPDIR", "/no/such/folder")
    monkeypatch.setattr(source, "BLOCK_IMAGES", 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model[0].register_forward_hook(lambda *_: ahead.append(len(reads) - 10 * len(ahead)))
    assert embed(model, load_images(folder), size=SIZE, batch_size=10).equal(expected)
    assert sorted(reads) == list(range(126))
    assert max(ahead) <= 10 + 3 * (2 * source.BLOCKS_AHEAD + 1)


def test_too_many_features_are_refused_at_the_first_batch(folder, monkeypatch):
    model, calls = nn.Flatten(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(feature_rows, "MAX_FEATURE_BYTES", 126 * 3 * SIZE**2 * 4 - 1)
    with pytest.raises(InputError, match=r"features of 126 images .* past the limit"):
        embed(model, load_images(folder), size=SIZE, batch_size=10)
    assert len(calls) == 1


@each_recipe
def test_a_file_resumes_what_memory_began(recipe, all_large, steps, tmp_path):  # noqa: F811
    whole, model = small_model(), small_model()
    expected = run(whole, digits(), recipe)
    options = {"checkpoint": tmp_path / "checkpoint", "on_step": steps}
    steps.after[2] = press_ctrl_c
    with pytest.raises(KeyboardInterrupt):
        run(model, digits(), recipe, **options)
    all_large()
    assert run(model, digits(), recipe, **options) == expected
    assert steps == [1, 2, 3, 4]
    assert not changed(model, state(whole))
    with pytest.raises(InputError, match="other images"):
        run(small_model(), digits().subset([*range(23), 0]), recipe, **options)


@pytest.mark.parametrize("recipe", ["simclr", "dynamic-distillation"])
def test_a_captured_step_gets_its_images_from_a_file(recipe, all_large, monkeypatch):
    Card(monkeypatch)
    expected = run(small_model(), digits(), recipe)
    all_large()
    options = {"source": load_digits().split(100)[1].at_most(3)} if takes(recipe, "source") else {}
    assert run(small_model(), digits(), recipe, **options) == expected
    assert expected.captured


@pytest.mark.parametrize("frozen", [False, True])
def test_meta_training_from_files(folder, all_large, tmp_path, frozen):
    def trained(name):
        (model, head), (train, val, _) = tiny(), split_classes(folder, (2, 2, 2))
        model.requires_grad_(not frozen)
        return meta_train(model, head, train, val, checkpoint=tmp_path / name, **SMALL)

    expected = trained("memory")
    all_large()
    assert trained("file") == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_recipe
def test_a_cuda_graph_trains_on_images_that_do_not_fit(recipe, all_large, monkeypatch):
    expected = run(small_model().cuda(), digits(), recipe)
    all_large()
    monkeypatch.setattr(pixel_store, "GPU_SHARE", 0)
    training = run(small_model().cuda(), digits(), recipe)
    assert training.captured
    assert training.losses == pytest.approx(expected.losses, rel=0.02)
