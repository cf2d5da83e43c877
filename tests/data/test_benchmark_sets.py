"""The benchmark's data sets, on trees and name lists of the real shape."""

import shutil
import warnings

import numpy as np
import pytest
from scipy.io import savemat

from dnc_ext import load_images
from dnc_ext.data.benchmarks import class_trees
from dnc_ext.data.benchmarks.cross_domain import BENCHMARKS, LAST_FIFTH
from dnc_ext.errors import DncWarning, InputError
from tests.pictures import class_folders, noise, save

pytestmark = pytest.mark.filterwarnings("ignore::dnc_ext.errors.DncWarning")

CHESTX = """Image Index,Finding Labels,Follow-up #,OriginalImage[Width,Height]
00000009_000.png,Pneumothorax,0,2682,2749
00000001_001.png,Cardiomegaly|Emphysema,1,2894,2729
00000002_000.png,No Finding,0,2500,2048
00000003_000.png,Pneumonia,0,2500,2048
00000004_000.png,Hernia,0,2500,2048
00000001_000.png,Cardiomegaly,0,2500,2048
"""
ISIC = """image,MEL,NV,BCC,AKIEC,BKL,DF,VASC
ISIC_0000003,0.0,0.0,0.0,1.0,0.0,0.0,0.0
ISIC_0000001,1.0,0.0,0.0,0.0,0.0,0.0,0.0
"""
ISIC_TABLE = "ISIC2018_Task3_Training_GroundTruth"


def tree(root, *names, **texts):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(texts.get(name.rpartition(".")[2], ""), encoding="utf-8")
    return root


def labeled(images):
    return dict(zip(images.names, images.labels.tolist(), strict=True))


def pretend(monkeypatch, root, names_in):
    """Class folders that seem to hold `names_in[class]`."""
    for name in names_in:
        (root / name).mkdir(parents=True)
    monkeypatch.setattr(class_trees, "image_names", lambda folder: sorted(names_in[folder.name]))


def test_eurosat_gives_the_published_list_at_a_fifth_only(tmp_path, monkeypatch):
    counts = dict.fromkeys(class_trees.EUROSAT.split(), 3000) | {"Pasture": 2000}
    counts |= dict.fromkeys(["Highway", "Industrial", "PermanentCrop", "River"], 2500)
    names = {name: [f"{name}_{i + 1}.jpg" for i in range(count)] for name, count in counts.items()}
    pretend(monkeypatch, tmp_path / "2750", names)
    with warnings.catch_warnings(action="error"):
        images = load_images(tmp_path, layout="EuroSAT")
    fifth, rest = images.split(0.2)
    assert fifth.names[:2] == ["Industrial/Industrial_1316.jpg", "Pasture/Pasture_550.jpg"]
    assert (len(fifth), sorted(fifth.names + rest.names)) == (5400, images.names)
    for share, count in ((0.01, 270), (0.05, 1350)):
        drawn = np.random.RandomState(1).choice(images.names, count, replace=False)
        assert images.split(share)[0].names == drawn.tolist()
        assert set(drawn) <= set(rest.names)


def test_only_four_sets_take_their_fifth_from_the_end():
    ends = [name for name in BENCHMARKS if name in LAST_FIFTH]
    assert ends == ["chestx", "isic", "eurosat", "cropdisease"]


def test_places_gives_the_published_subset(tmp_path, monkeypatch):
    files = [f"{number:08}.jpg" for number in range(1, 5001)]
    names = dict.fromkeys([*class_trees.PLACES.split(), "airfield"], files)
    pretend(monkeypatch, tmp_path / "places365_standard" / "train", names)
    images = load_images(tmp_path, layout="places")
    assert (len(images), len(images.classes)) == (27_440, 16)
    published = [2, 5, 10, 13, 15, 16, 23, 24, 26, 30, 31, 32, 33, 34, 35, 38, 40, 43, 45, 46, 50]
    assert images.names[:21] == [f"amusement_arcade/{number:08}.jpg" for number in published]


@pytest.mark.parametrize(
    ("table", "folders"),
    [
        ("Data_Entry_2017.csv", ["images", "images"]),
        ("Data_Entry_2017_v2020.csv", ["images_012/images", "images_001/images"]),
    ],
)
def test_chestx_keeps_single_findings_of_seven(tmp_path, table, folders):
    tree(tmp_path, table, csv=CHESTX)
    save(tmp_path / folders[0] / "00000001_000.png", noise(8, 8))
    save(tmp_path / folders[1] / "00000009_000.png")
    images = load_images(tmp_path, layout="chestx")
    assert labeled(images) == {"00000001_000.png": 1, "00000009_000.png": 6}
    assert np.array_equal(images.pixels(8)[0, ..., 2], noise(8, 8))


@pytest.mark.parametrize("text", [ISIC, "\ufeff" + ISIC.replace(".0", "").replace("\n", "\r\n,\n")])
@pytest.mark.parametrize(
    ("table", "folder"), [("", ""), (f"{ISIC_TABLE}/", "ISIC2018_Task3_Training_Input/")]
)
def test_isic_labels_follow_the_columns(tmp_path, text, table, folder):
    files = [f"{folder}ISIC_000000{number}.jpg" for number in (1, 2, 3)]
    tree(tmp_path, f"{table}{ISIC_TABLE}.csv", f"{folder}LICENSE.txt", *files, csv=text)
    images = load_images(tmp_path, layout="isic")
    assert labeled(images) == {"ISIC_0000001.jpg": 0, "ISIC_0000003.jpg": 3}


@pytest.mark.parametrize(
    ("layout", "old", "new", "cause"),
    [
        ("chestx", ",", ";", "comma-separated header"),
        ("chestx", "Hernia", "mass", "line 6 of Data_Entry_2017.csv has the unknown finding"),
        ("chestx", "00000004_000", "00000002_000", "line 6 .* repeats the image"),
        ("chestx", "Hernia", '"Hernia', "as UTF-8 CSV"),
        ("chestx", "Hernia", "Mass", "1 of the 3 images .* missing, such as '00000004_000.png'"),
        ("isic", "3,0.0", "3,1.0", "line 2 .* must have one 1"),
        ("isic", "1,1.0", "1,yes", "line 3 .* must have one 1"),
        ("isic", ",DF", "", "has one 'DF'"),
    ],
)
def test_damaged_table(tmp_path, layout, old, new, cause):
    tree(tmp_path, "Data_Entry_2017.csv", csv=CHESTX.replace(old, new))
    tree(tmp_path, f"{ISIC_TABLE}.csv", csv=ISIC.replace(old, new))
    tree(tmp_path, "images/00000001_000.png", "images/00000009_000.png")
    with pytest.raises(InputError, match=cause):
        load_images(tmp_path, layout=layout)


def annotations(path, field, rows):
    path.parent.mkdir(exist_ok=True)
    fields = [(field, object), ("bbox_x1", object), ("class", object)]
    savemat(path, {"annotations": np.array([[(n, 7, np.uint8(c)) for n, c in rows]], fields)})


def test_cars_are_keyed_by_class_as_strings(tmp_path):
    rows = [("car_ims/000001.jpg", 2), ("car_ims/000002.jpg", 196), ("car_ims/000003.jpg", 1)]
    annotations(tmp_path / "cars_annos.mat", "relative_im_path", rows)
    images = load_images(tree(tmp_path, *dict(rows)), layout="cars")
    assert labeled(images) == {"1/000003.jpg": 0, "196/000002.jpg": 1, "2/000001.jpg": 2}
    (tmp_path / "cars_annos.mat").write_text("<html>")
    with pytest.raises(InputError, match=r"cars_annos\.mat is not a table"):
        load_images(tmp_path, layout="cars")


def test_cars_in_two_parts_are_read_with_a_warning(tmp_path):
    annotations(tmp_path / "devkit" / "cars_train_annos.mat", "fname", [("00001.jpg", 5)])
    annotations(tmp_path / "cars_test_annos_withlabels.mat", "fname", [("00001.jpg", 5)])
    tree(tmp_path, "cars_train/00001.jpg", "cars_test/cars_test/00001.jpg")
    with pytest.warns(DncWarning, match="not named as in car_ims"):
        images = load_images(tmp_path, layout="cars")
    assert images.names == ["5/cars_test/00001.jpg", "5/cars_train/00001.jpg"]


TREES = {
    "eurosat": ("2750", class_trees.EUROSAT.split(), "2750/.DS_Store"),
    "cropdisease": ("dataset/train", ["Apple___scab", "Corn___a b"], "dataset/test/A___b/1.JPG"),
    "cub": ("CUB_200_2011/images", ["001.Albatross", "200.Yellowthroat"], "segmentations/1.png"),
    "places": ("places365_standard/train", class_trees.PLACES.split(), "val/attic/1.jpg"),
    "plantae": ("Plantae", class_trees.PLANTAE.split(), "Plantae/5221/a.jpg"),
    "miniimagenet": ("train", class_trees.MINIIMAGENET.split(), "train/n01855672/1.jpg"),
}


@pytest.mark.parametrize("layout", TREES)
def test_class_tree_from_its_top_or_from_inside(tmp_path, layout):
    inside, classes, stranger = TREES[layout]
    tree(tmp_path, stranger, *(f"{inside}/{name}/a b.JPG" for name in classes))
    for root in (tmp_path, tmp_path / inside):
        with pytest.warns(DncWarning, match=f"has {len(classes)} images, but the benchmark's"):
            images = load_images(root, layout=layout)
        assert labeled(images) == {f"{name}/a b.JPG": label for label, name in enumerate(classes)}


def test_class_lists_have_the_published_lengths():
    lists = [TREES[name][1] for name in ("eurosat", "places", "plantae", "miniimagenet")]
    assert [len(set(classes)) for classes in lists] == [10, 16, 69, 64]


def test_flat_miniimagenet_keeps_the_training_classes(tmp_path):
    names = ["n0153282900000005.jpg", "n0185567200000003.jpg", "n1313361300000001.jpg"]
    images = load_images(tree(tmp_path, *(f"images/{n}" for n in names)), layout="miniimagenet")
    assert labeled(images) == {f"n01532829/{names[0]}": 0, f"n13133613/{names[2]}": 1}


@pytest.mark.parametrize("layout", BENCHMARKS)
def test_wrong_layout_shows_the_right_one(tmp_path, layout):
    for root in (tree(tmp_path, "photos/1.jpg"), tmp_path / "absent"):
        with pytest.raises(InputError, match=r"there (is|are) no") as raised:
            load_images(root, layout=layout)
        assert BENCHMARKS[layout].layout in str(raised.value)


def test_unknown_layout(tmp_path):
    with pytest.raises(InputError, match="choose from chestx"):
        load_images(tmp_path, layout="xray")


def test_at_most_takes_nested_subsets_of_each_class(tmp_path):
    images = load_images(class_folders(tmp_path, classes=3, images=6)).split(2)[1]
    assert images.at_most(3).labels.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert set(images.at_most(2).names) < set(images.at_most(3).names) < set(images.names)
    assert images.at_most(6).names == images.names


def test_digest_follows_the_files_and_not_the_folder(tmp_path):
    first = load_images(class_folders(tmp_path / "a", classes=2, images=2)).digest()
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert load_images(copy).digest() == first
    save(copy / "class 0" / "0.png", noise(9, 9, 3))
    assert load_images(copy).digest() != first
