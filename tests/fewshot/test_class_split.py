import os
import random

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from dnc_ext.data import split_classes
from dnc_ext.errors import InputError
from tests.pictures import class_folders, noise, save

pytestmark = pytest.mark.filterwarnings("ignore:.*differ from the published ones")

PETS = """Abyssinian american_bulldog american_pit_bull_terrier basset_hound beagle Bengal Birman
    Bombay boxer British_Shorthair chihuahua Egyptian_Mau english_cocker_spaniel english_setter
    german_shorthaired great_pyrenees havanese japanese_chin keeshond leonberger Maine_Coon
    miniature_pinscher newfoundland Persian pomeranian pug Ragdoll Russian_Blue saint_bernard
    samoyed scottish_terrier shiba_inu Siamese Sphynx staffordshire_bull_terrier wheaten_terrier
    yorkshire_terrier"""


def fill(root, names, pixels=None):
    """The same image under each name. Like a few of Pets', it is no JPEG."""
    first = save(root / "original", pixels, format="PNG")
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(first, root / name)


def sizes(split):
    return [len(images.classes) for images in split]


def test_pets_equal_the_split_that_its_seed_regenerates(tmp_path):
    classes = PETS.split()
    fill(tmp_path, [f"images/{name}_{n}.jpg" for name in classes for n in (1, 20, 3)])
    (tmp_path / "annotations").mkdir()
    for file, n in (("trainval", 1), ("test", 20)):
        lines = "".join(f"{name}_{n} 1 1 1\r\n" for name in classes)
        (tmp_path / f"annotations/{file}.txt").write_text(lines)
    split, draw = split_classes(tmp_path, layout="pets"), random.Random(37)
    train = draw.sample(classes, 20)
    val = draw.sample([name for name in classes if name not in train], 7)
    assert (split.train.classes, split.val.classes) == (sorted(train), sorted(val))
    assert split.test.pixels(4).shape == (20, 4, 4, 3)
    (tmp_path / "images/pug_1.jpg").unlink()
    with pytest.raises(InputError, match=r"such as 'pug_1\.jpg'; the folder must hold images/"):
        split_classes(tmp_path, layout="pets")


def test_dogs_go_by_rank_and_so_need_every_class(tmp_path):
    fill(tmp_path, [f"Images/n{2085000 + n:08}-breed/1.jpg" for n in range(1, 120)])
    with pytest.raises(InputError, match="has 119 classes"):
        split_classes(tmp_path, layout="dogs")
    save(tmp_path / "Images/n02085120-breed/1.jpg")
    split = split_classes(tmp_path, layout="dogs")
    assert sizes(split) == [70, 20, 30]
    assert (split.val.classes[0], split.test.classes[-1]) == ("n02085003-breed", "n02085116-breed")


def test_cars_go_by_number(tmp_path):
    rows = [(f"car_ims/{n:06}.jpg", n) for n in range(1, 197)]
    fill(tmp_path, [path for path, _ in rows])
    table = np.array([rows], [("relative_im_path", object), ("class", object)])
    savemat(tmp_path / "cars_annos.mat", {"annotations": table})
    split = split_classes(tmp_path, layout="cars")
    assert sizes(split) == [130, 17, 49]
    assert "20/000020.jpg" in split.val.names
    assert {"2", "194"} < set(split.test.classes)


def test_cub_is_framed_as_published(tmp_path):
    names, root = [f"{n:03}.Bird/a.jpg" for n in range(1, 201)], tmp_path / "CUB_200_2011"
    pixels = noise(92, 200, 3)
    fill(root, [f"images/{name}" for name in names], pixels)
    (root / "images.txt").write_text("".join(f"{n} {name}\n" for n, name in enumerate(names)))
    boxes = [f"{n} 10.0 0.0 184.0 92.0\n" for n in range(200)]
    (root / "bounding_boxes.txt").write_text("".join(boxes))
    raw = split_classes(tmp_path, layout="cub")
    assert sizes(raw) == [100, 50, 50]
    assert [images.classes[0] for images in raw] == ["002.Bird", "001.Bird", "003.Bird"]
    assert np.array_equal(raw.train.pixels(92)[0], pixels[:, 54:146])
    assert np.array_equal(raw.test.pixels(84)[0], pixels[4:88, 58:142])
    expected = Image.fromarray(pixels[4:88, 18:186]).resize((84, 84), Image.Resampling.BILINEAR)
    assert np.array_equal(split_classes(root, layout="cub-cropped").val.pixels(84)[0], expected)
    (root / "bounding_boxes.txt").write_text("".join(boxes[1:]))
    with pytest.raises(InputError, match=r"do not give each image a box: '001\.Bird/a\.jpg'"):
        split_classes(root, layout="cub-cropped")


def test_any_folder_is_split_by_its_seed(tmp_path):
    class_folders(tmp_path, classes=22, images=2)
    split = split_classes(tmp_path)
    assert sizes(split) == [12, 5, 5]
    assert len({name for images in split for name in images.classes}) == 22
    for images in split:
        assert [images.classes[n] for n in images.labels] == [n.split("/")[0] for n in images.names]
    assert split_classes(tmp_path, (12, 5, 5)).test.names == split.test.names
    assert split_classes(tmp_path, seed=1).test.names != split.test.names
    assert sizes(split_classes(tmp_path, (3, 2, 4))) == [3, 2, 4]
    with pytest.raises(InputError, match="cannot split 22 classes 12/6/5"):
        split_classes(tmp_path, (12, 6, 5))
    with pytest.raises(InputError, match="unknown layout"):
        split_classes(tmp_path, layout="birds")


def test_a_prepared_folder_keeps_its_split_and_may_not_leak(tmp_path):
    fill(tmp_path, ["train/a/1.png", "train/b/1.png", "val/c/1.png", "test/d/1.png"])
    assert [images.classes for images in split_classes(tmp_path)] == [["a", "b"], ["c"], ["d"]]
    with pytest.raises(InputError, match="already split"):
        split_classes(tmp_path, (2, 2, 2))
    save(tmp_path / "test/b/2.png")
    with pytest.raises(InputError, match="'b' is in more than one"):
        split_classes(tmp_path)


def test_two_spellings_of_a_class_stay_in_one_part(tmp_path):
    fill(tmp_path / "set", [f"{n}{end}/0.png" for n in range(6) for end in ("", ".0")])
    (tmp_path / "set/original").unlink()
    with pytest.warns(match="count as one class"):
        split = split_classes(tmp_path / "set", (2, 2, 2))
    assert sorted(name for images in split for name in images.classes) == list("012345")
    assert [len(images) for images in split] == [4, 4, 4]
