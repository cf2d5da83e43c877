"""Which files of a tree are its images, and which classes and groups they get."""

import shutil

import openpyxl
import pytest

from dnc_ext import load_images
from dnc_ext.data.class_split import split_classes
from dnc_ext.errors import DncWarning, InputError
from tests.pictures import save


def tree(root, *names):
    for name in names:
        save(root / name, format="TIFF" if ".tif" in name else "PNG")
    return root


def classes_of(images):
    return {
        n: images.classes[k] for n, k in zip(images.names, images.labeling.indices, strict=True)
    }


def with_tables(root, *texts, **options):
    tables = [root / f"{number}.csv" for number in range(len(texts))]
    for table, text in zip(tables, texts, strict=True):
        table.write_text(text)
    return load_images(root, labels=tables, **options)


@pytest.mark.filterwarnings("error")
def test_sidecars_and_backups_are_not_images(tmp_path):
    ends = "", ".ovr", ".msk", ".msk.ovr", ".OVR.ovr", "_original", "~", ".bak"
    tree(tmp_path, *(f"a.tif{end}" for end in ends), "clip.THM", "only.tif.bak")
    (tmp_path / "a.tif.aux.xml").write_text("<PAMDataset/>")
    assert load_images(tmp_path).names == ["a.tif", "only.tif.bak"]


def test_files_that_are_not_read_are_counted_and_named(tmp_path):
    for name in *(f"{n}.mp4" for n in range(6)), "head.nii.gz", "notes.txt":
        (tmp_path / name).write_text("not an image")
    with pytest.raises(InputError, match=r"no images .* 7 files .*6 \.mp4 and 1 \.nii\.gz.*0\.mp4"):
        load_images(tmp_path)
    shutil.copy(tree(tmp_path, "a.png", "b.tif") / "b.tif", tmp_path / "raw.NEF")
    with pytest.warns(DncWarning, match=r"8 files .*6 \.mp4, 1 \.nii\.gz and 1 \.nef"):
        assert load_images(tmp_path).names == ["a.png", "b.tif"]


@pytest.mark.parametrize("parts", ["train valid test", "Training Testing", "train"])
def test_the_parts_of_a_split_share_their_class_folders(tmp_path, parts):
    right = {f"{part}/{kind}/0.png": kind for part in parts.split() for kind in ("cat", "dog")}
    assert classes_of(load_images(tree(tmp_path, *right))) == right


@pytest.mark.parametrize("below", ["", "images/"])
def test_parts_without_classes_are_unlabeled(tmp_path, below):
    assert load_images(tree(tmp_path, f"train/{below}0.png", f"test/{below}1.png")).labels is None


def test_a_train_may_be_a_class(tmp_path):
    assert load_images(tree(tmp_path, "train/0.png", "bus/1.png")).classes == ["bus", "train"]


def test_roboflows_tables(tmp_path):
    for part in "train", "valid":
        tree(tmp_path / part, "a.png", "b.png")
        (tmp_path / part / "_classes.csv").write_text("filename, x, y\na.png, 0, 1\nb.png, 1, 0\n")
    assert list(classes_of(load_images(tmp_path)).values()) == ["y", "x", "y", "x"]
    table = tmp_path / "valid" / "_classes.csv"
    for options in {}, {"labels": table}:
        assert classes_of(load_images(table.parent, **options)) == {"a.png": "y", "b.png": "x"}
    table.write_text("filename, x, y\na.png, 1, 1\nb.png, 1, 0\n")
    with pytest.raises(InputError, match=r"valid/a.png has several classes"):
        _ = load_images(tmp_path).labeling


def test_meta_training_keeps_a_split_by_class_and_redraws_one_by_image(tmp_path):
    parts = {"train": "ab", "valid": "cd", "test": "ef"}
    tree(tmp_path / "class", *(f"{part}/{kind}/0.png" for part in parts for kind in parts[part]))
    assert ["".join(own.classes) for own in split_classes(tmp_path / "class")] == [*parts.values()]
    tree(tmp_path / "image", *(f"{part}/{kind}/0.png" for part in parts for kind in "abcdef"))
    split = split_classes(tmp_path / "image", (2, 2, 2))
    assert sorted(name for own in split for name in own.classes) == list("abcdef")
    assert list(map(len, split)) == [6, 6, 6]


@pytest.mark.filterwarnings("error")
def test_label_studios_export(tmp_path):
    tree(tmp_path, "000.png", "may/my leaf (2).png", "may/x.png")
    text = (
        "annotator,choice,id,image\n1,a,1,/data/upload/3/5c1e07a0-000.png\n"
        "1,b,2,http://localhost:8080/data/upload/3/0badf00d-my_leaf_2.png\n"
        "1,c,3,/data/local-files/?d=photos%2Fmay%2Fx.png\n"
    )
    assert list(classes_of(with_tables(tmp_path, text)).values()) == ["a", "b", "c"]
    with pytest.raises(InputError, match=r"could be '000.png' or 'may/000.png'"):
        with_tables(tree(tmp_path, "may/000.png"), text)


def test_a_workbook(tmp_path):
    tree(tmp_path, "007.png", "b.png", "c.png", "d.png")
    book, table = openpyxl.Workbook(), tmp_path / "labels.xlsx"
    book.active.append(["About this survey"])
    sheet = book.create_sheet("May")
    for row in ["Survey"], ["File", "Label"], [7, 1.0], ["b.png", "07", "note"], ["c.png"]:
        sheet.append(row)
    sheet["A3"].number_format = "000"
    book.save(table)
    assert classes_of(load_images(tmp_path, labels=table)) == {"007.png": "1", "b.png": "07"}
    book.copy_worksheet(sheet)
    book.save(table)
    with pytest.raises(InputError, match="sheets May and May Copy"):
        load_images(tmp_path, labels=table)
    table.write_bytes(table.read_bytes()[:300])
    with pytest.raises(InputError, match=r"cannot read .* as \.xlsx"):
        load_images(tmp_path, labels=table)


@pytest.mark.parametrize("missing", ["N/A", "n.a.", "NA", "#N/A", "nan", "NULL", "?", "-", "#REF!"])
def test_a_missing_answer_is_no_class(tmp_path, missing):
    tree(tmp_path, "a.png", "b.png", "c.png")
    with pytest.warns(DncWarning, match="left out 1 row"):
        images = with_tables(tmp_path, f"file,class\na,none\nb,{missing}\nc,Na\n")
    assert classes_of(images) == {"a.png": "none", "c.png": "Na"}


@pytest.mark.parametrize("names", ["+ -", "a A", "AaBb aabb", "Aves|Corvus Aves|Pica"])
def test_names_that_only_look_like_slips_stay(tmp_path, names):
    rows = "".join(f"{number},{name}\n" for number, name in enumerate(names.split()))
    images = with_tables(tree(tmp_path, "0.png", "1.png"), f"file,class\n{rows}")
    assert images.classes == sorted(names.split())


def test_spellings_of_a_word_are_one_class(tmp_path):
    tree(tmp_path, "sea lake/0.png", "sea lake/1.png", "SeaLake/2.png", "Sea_lake./3.png")
    with pytest.warns(DncWarning, match="count as one class"):
        assert load_images(tmp_path).classes == ["sea lake"]


def test_a_list_of_classes_is_no_class(tmp_path):
    tree(tmp_path, "spot/0.png", "spot|curl/1.png")
    with pytest.raises(InputError, match="several classes"):
        _ = load_images(tmp_path).labeling
    with pytest.raises(InputError, match=r"line 3 .* several classes"):
        with_tables(tmp_path, "file,class\n0,spot\n1,spot|curl\n")


def test_a_table_of_groups_beside_class_folders(tmp_path):
    tree(tmp_path, "x/0.png", "x/1.png", "y/2.png", "y/3.png", "y/4.png")
    text = "file,patient\n0,P1\n1,7\n2,p1\n3,N/A\n4,\n1,7.0\ngone.png,P2\n"
    with pytest.warns(DncWarning, match="no 'patient' to 2 images"):
        images = with_tables(tmp_path, text, group_column="patient")
    assert list(classes_of(images).values()) == list("xxyyy")
    assert images.labeling.groups == ["P1", "7", "P1", None, None]
    images = with_tables(tmp_path, "file,class\n1,a\n2,b\n", text, group_column="patient")
    assert (images.classes, images.labeling.groups) == (["a", "b"], ["7", "P1"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,class,site\n0,a,s\n0,a,t\n", "line 3 .* the group 't', but line 2 's'"),
        ("file,class,place\n0,a,s\n", "'site' is no column .* 'class' and 'place'"),
        ("file,class,site\n0,a,\n", "gives no labeled image a group"),
        ("file,site\n0,s\n", "no class column, and the folders give none"),
    ],
)
def test_what_is_wrong_with_groups_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        with_tables(tree(tmp_path, "0.png"), text, group_column="site")
