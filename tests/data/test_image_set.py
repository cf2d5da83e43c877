import os

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision import datasets, transforms

from dnc_ext import load_images
from dnc_ext.data import ImageSet, as_image_set, load_digits
from dnc_ext.data.listing.folder import FolderSource
from dnc_ext.errors import InputError
from dnc_ext.models import InputSpec
from tests.pictures import class_folders, noise, save


def test_class_folders_agree_with_torchvision(tmp_path):
    for index, name in enumerate(["b/2.png", "b/10.png", "a/x.JPG", "Z é/猫 1.png"]):
        save(tmp_path / name, noise(9 + index, 30 - index, 3, seed=index))
    preprocessing = InputSpec(12, (0.4, 0.5, 0.6), (0.1, 0.2, 0.3))
    steps = [
        transforms.Resize((12, 12)),
        transforms.ToTensor(),
        transforms.Normalize(preprocessing.mean, preprocessing.std),
    ]
    peer = datasets.ImageFolder(tmp_path, transforms.Compose(steps))
    images = load_images(tmp_path)
    assert images.names == ["Z é/猫 1.png", "a/x.JPG", "b/10.png", "b/2.png"]
    assert (images.classes, images.labels.tolist()) == (peer.classes, peer.targets)
    x = preprocessing.normalize(images.pixels(12))
    assert x.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(x, torch.stack([image for image, _ in peer]))


@pytest.mark.parametrize("odd", ["top.png", "a/deeper/1.png"])
def test_other_trees_are_unlabeled_and_say_why(tmp_path, odd):
    for name in ("a/1.png", "b/1.png", odd):
        save(tmp_path / name)
    images = load_images(tmp_path)
    assert (len(images), images.labels, images.classes) == (3, None, [])
    with pytest.raises(InputError, match=f"CLASS/FILE, but {odd} does not"):
        _ = images.labeling


def test_stray_files_are_left_out_and_odd_names_kept(tmp_path):
    for name in ("a/scan", "a/photo.jpg_large", "a/.hidden.png", "__MACOSX/1.png", ".cache/1.png"):
        save(tmp_path / name, format="PNG")
    for name in (".DS_Store", "README", "a/._1.png", "a/Thumbs.db", "a/labels.csv"):
        (tmp_path / name).write_text("P1,BM,not an image")
    os.mkfifo(tmp_path / "a/pipe")
    (tmp_path / "album.jpg").mkdir()
    (tmp_path / "a/ids.txt").write_text("BMW, a car maker, and Volvo, another")
    images = load_images(tmp_path)
    assert images.names == ["a/photo.jpg_large", "a/scan"]
    assert images.classes == ["a"]


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    save(tmp_path / "store/1.png")
    save(tmp_path / "set/a/1.png")
    (tmp_path / "set/b").symlink_to(tmp_path / "store")
    (tmp_path / "set/a/up").symlink_to(tmp_path / "set")
    assert load_images(tmp_path / "set").names == ["a/1.png", "b/1.png"]


def test_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        load_images(tmp_path / "absent")
    with pytest.raises(InputError, match=f"no images in {tmp_path}"):
        load_images(tmp_path)
    assert load_images(save(tmp_path / "1.png")).names == ["1.png"]


def test_too_many_files_are_refused_before_the_walk_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("dnc_ext.data.listing.folder.MAX_IMAGES", 4)
    assert len(load_images(class_folders(tmp_path / "set", 1, 3))) == 3
    for level in range(30):  # a billion paths, through links
        (tmp_path / str(level)).mkdir()
        for name in "ab":
            (tmp_path / str(level) / name).symlink_to(tmp_path / str(level + 1))
    with pytest.raises(InputError, match="past the limit of 4 files and folders"):
        load_images(tmp_path / "0")


def test_split_reproduces_the_published_eurosat_list():
    counts = dict.fromkeys(["AnnualCrop", "Forest", "HerbaceousVegetation"], 3000)
    counts |= dict.fromkeys(["Highway", "Industrial", "PermanentCrop", "River"], 2500)
    counts |= {"Pasture": 2000, "Residential": 3000, "SeaLake": 3000}

    class EuroSat:
        names = sorted(f"{c}/{c}_{i + 1}.jpg" for c, count in counts.items() for i in range(count))

    # The published 20% list is the end of the permutation whose start we take.
    published = ImageSet(EuroSat).split(26999)[0].names[21600:]
    assert published[:2] == ["Industrial/Industrial_1316.jpg", "Pasture/Pasture_550.jpg"]
    assert [len(ImageSet(EuroSat).split(share)[0]) for share in (0.01, 0.05)] == [270, 1350]


def test_split_is_disjoint_and_hides_labels(tmp_path):
    images = load_images(class_folders(tmp_path, images=20))
    unlabeled, labeled = images.split(0.29)
    first = np.random.RandomState(1).permutation(100)[:29]
    assert unlabeled.names == [images.names[index] for index in first] == images.split(29)[0].names
    assert labeled.names == sorted(set(images.names) - set(unlabeled.names))
    assert torch.equal(unlabeled.pixels(8), images.pixels(8)[first])
    assert [labeled.classes[y] for y in labeled.labels] == [name[:7] for name in labeled.names]
    assert (unlabeled.labels, unlabeled.classes, unlabeled.split(2)[1].labels) == (None, [], None)


@pytest.mark.parametrize("amount", [0, -1, 10, 1.0, 2.5, 0.01, float("nan"), "0.5"])
def test_split_refuses_an_empty_side(amount):
    with pytest.raises(InputError, match="unlabeled share"):
        as_image_set(TensorDataset(torch.rand(10, 3, 4, 4))).split(amount)


def test_images_are_decoded_once_per_size_on_any_number_of_threads(tmp_path, monkeypatch):
    expected = load_images(class_folders(tmp_path, images=10)).pixels(8)
    reads, raster = [], FolderSource.raster
    monkeypatch.setattr(
        FolderSource, "raster", lambda *a: reads.append(a[2].deep_only) or raster(*a)
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    images = load_images(tmp_path)
    assert torch.equal(images.pixels(8), expected)
    assert torch.equal(images.pixels(8), expected)
    assert reads.count(False) == 50


def test_size_limit_is_checked_before_decoding(tmp_path):
    (tmp_path / "unreadable.png").touch()
    with pytest.raises(InputError, match="size 100000 is past the limit of 4096"):
        load_images(tmp_path).pixels(100_000)


@pytest.mark.parametrize("labels", [None, [7, 3, 7], torch.tensor([7, 3, 7]), ["7", "3", "7"]])
@pytest.mark.parametrize(
    "convert", [Image.fromarray, lambda a: torch.tensor(a).permute(2, 0, 1), transforms.ToTensor()]
)
def test_datasets_give_the_same_pixels(convert, labels):
    pixels = noise(3, 8, 8, 3)
    items = list(map(convert, pixels))
    images = as_image_set(items if labels is None else list(zip(items, labels, strict=True)))
    assert np.array_equal(images.pixels(8), pixels)
    if labels is None:
        assert images.labels is None
    else:
        assert (images.classes, images.labels.tolist()) == (["3", "7"], [1, 0, 1])


@pytest.mark.parametrize(
    ("dataset", "reason"),
    [
        ([torch.randn(3, 8, 8)], "item 0 .* leave out any Normalize"),
        ([torch.rand(13, 8, 8)], "13 bands.*--bands"),
        ([torch.ones(3, 8, 8, dtype=torch.int64)], "torch.int64"),
        ([{"image": 0}], "not int"),
        ([{"x": 0}], r"no 'image', only \['x'\]"),
        ([], "empty"),
        (range(10**12), "past the limit of 1,500,000"),
        ("folder", r"load_images\(path\)"),
    ],
)
def test_unusable_dataset_says_why(dataset, reason):
    with pytest.raises(InputError, match=reason):
        as_image_set(dataset).pixels(8)


def test_digits():
    digits = load_digits()
    assert (len(digits), digits.classes) == (1797, list("0123456789"))
    assert digits.labels[:10].tolist() == list(range(10))
    assert digits.split(5)[0].pixels(8).max() == 255
