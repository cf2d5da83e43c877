"""Labels from a CSV file."""

import json
import re
import shutil
import unicodedata

import pytest

from dnc_ext import load_images
from dnc_ext.data.labels import table_rows
from dnc_ext.errors import DncWarning, InputError
from tests.pictures import noise, save

LABELS = {"a/001.png": "Crop, annual", "b/cafe\u0301.png": "Rivière", "c.png": "07"}
CLEAN = 'file,class\na/001.png,"Crop, annual"\nb/café.png,Rivière\nc.png,07\n'


@pytest.fixture
def read(tmp_path):
    for name in *LABELS, "a/twin.png", "b/twin.png":
        save(tmp_path / "images" / name)

    def labels(text, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.format(root=tmp_path).encode(encoding))
        images = load_images(tmp_path / "images", labels=tmp_path / "labels.csv", **options)
        classes = [images.classes[label] for label in images.labels]
        return dict(zip(images.names, classes, strict=True))

    return labels


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        unicodedata.normalize("NFD", CLEAN),
        "Survey, May\n\n" + CLEAN + ",\n\n",
        CLEAN + CLEAN,
        CLEAN + "a/twin.png,\nb/twin.png\n",
        CLEAN.replace("a/", ".\\a\\")
        .replace("b/", "images/b/")
        .replace("c.p", "{root}/images/c.p"),
        "sep=;\nLabel;Note;File name;\nCrop, annual;;001.png;\nRivière;x;café;\n07;;c;\n",
        CLEAN.replace("file,class", "id,label"),
        CLEAN.replace("file,class", "filename,labels"),
        'id,filename,labels\n1,a/001.png,"Crop, annual"\n2,b/café.png,Rivière\n3,c.png,07\n',
        CLEAN.replace("a/", "C:\\Users\\x\\im\\a\\").replace("c.p", "\\\\nas\\im\\c.p"),
        CLEAN.replace("b/café", "file:///D:/my%20im/b/caf%C3%A9").replace("c.p", "/home/x/im/c.p"),
        CLEAN.replace("a/001.png", "001.PNG").replace("b/café.png", "old/B/CAFÉ"),
        CLEAN.replace("Rivière", "\u200bRivière") + "\ufeff" + CLEAN,
        "image_id\t category\n001\tCrop,\u00a0annual \nb/café\tRivière\n c.png \t07",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text) == LABELS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs a header"),
        ("c.png,07\n", "needs a header"),
        ("May\nshot;kind;by\nc.png;07;x\n", "titles are 'shot', 'kind' and 'by'; --file-column"),
        ("file,class\nc.png,\n", "fill in its class column"),
        (CLEAN + "old/001.png,x\n" * 2, "'old/001.png', which is no image"),
        (CLEAN + "C:\\im\\TWIN.png,x\n", "'a/twin.png' or 'b/twin.png'"),
        *(
            (f"{CLEAN}a/twin.png,{both}\n", "line 5 .* an image has one class")
            for both in (
                "07|Rivière",
                "07|x",
                "spot|curl",
                "07;rivière",
                '"07, Rivière"',
                "07, Rivière",
                "\"['07', 'Rivière']\"",
                '"07\nRivière"',
            )
        ),
        ("file,class\n", "gives no image a class"),
        ("path,image,label\n", "columns 1 and 2 .* could both be the file"),
        (CLEAN.replace('"', ""), "line 2 .* more cells"),
        (CLEAN.replace('annual"', "annual"), "cannot read line 2"),
        (CLEAN.replace(", annual", "\nannual"), "line 2 .* line break"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("d.png,x", "'d.png', which is no image"),
        ("../labels.csv,x", "no image"),
        (",x", "no file"),
        ("twin.png,x", "'a/twin.png' or 'b/twin.png'"),
        ("c,7", "'7', but line 4 '07'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, row, cause):
    with pytest.raises(InputError, match=f"line 5 .* {cause}"):
        read(f"{CLEAN}{row}\n")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_not_guessed(read, encoding):
    with pytest.raises(InputError, match="save it as CSV UTF-8"):
        read(CLEAN, encoding)


def test_size_limit(read, monkeypatch):
    monkeypatch.setattr(table_rows, "MAX_BYTES", 20)
    with pytest.raises(InputError, match="past the limit"):
        read(CLEAN)


@pytest.mark.parametrize("slip", ["０７", "7", "07 Rivière"])
def test_a_likely_slip_is_kept_with_a_warning(read, slip):
    with pytest.warns(DncWarning, match=re.escape(slip)):
        assert read(f"{CLEAN}a/twin.png,{slip}\n")["a/twin.png"] == slip


def test_a_whole_number_that_became_a_float_is_one_class(read):
    with pytest.warns(DncWarning, match="'1' and '1.0' .* one class"):
        found = read("file,class\n001,1\nc,1.0\nc,1\ncafé,1.5\n")
    assert list(found.values()) == ["1", "1.5", "1"]


def test_other_titles_are_named(read):
    text = CLEAN.replace("file,class", "Shot No.,Art")
    assert read(text, file_column="shot no", class_column="Art") == LABELS
    with pytest.raises(InputError, match=r"columns 'file' and 'Art', .* titles are 'Shot No.'"):
        read(text, class_column="Art")
    with pytest.raises(InputError, match="both the file and the class"):
        read(text, file_column="Art", class_column="Art")


def test_another_machines_folders_give_way_to_a_unique_name(read):
    with pytest.warns(DncWarning, match="a/001.png by name alone"):
        assert read(CLEAN.replace("a/", "C:\\Users\\x\\im\\")) == LABELS


def test_a_file_that_exists_elsewhere_stands_only_for_its_copy(read, tmp_path):
    shutil.copytree(tmp_path / "images", tmp_path / "train")
    text = CLEAN.replace("c.p", "train/c.p")
    assert read(text) == LABELS
    save(tmp_path / "train" / "c.png", noise(9, 9, 3))
    with pytest.raises(InputError, match=r"'train/c.png', which is no image"):
        read(text)


def test_several_tables_add_up(read, tmp_path):
    read(CLEAN)
    (more := tmp_path / "more.csv").write_text("label;path\nx;a/twin.png\n;c.png\n")
    assert len(load_images(tmp_path / "images", labels=[tmp_path / "labels.csv", more])) == 4
    more.write_text("file,class\nc.png,x\n")
    with pytest.raises(InputError, match=r"more.csv gives .* but line 4 of .*labels.csv '07'"):
        load_images(tmp_path / "images", labels=[tmp_path / "labels.csv", more])


def test_class_folders_in_two_spellings_are_one_class(tmp_path):
    for number, folder in enumerate(["café", "cafe\u0301", "1", "1.0"]):
        save(tmp_path / folder / f"{number}.png")
    images = load_images(tmp_path)
    with pytest.warns(DncWarning, match="'1' and '1.0'"), pytest.warns(match="Unicode forms"):
        assert (images.classes, images.labels.bincount().tolist()) == (["1", "café"], [2, 2])


def test_two_unicode_forms_in_a_table_are_one_class(read):
    with pytest.warns(DncWarning, match="two Unicode forms of 'Rivière' .* one class"):
        assert read(f"{CLEAN}a/twin.png,Rivie\u0300re\n")["a/twin.png"] == "Rivière"


@pytest.mark.parametrize("target", ["unplugged/rust", "rust"])
def test_a_class_folder_that_is_a_broken_link_is_named(tmp_path, target):
    save(tmp_path / "healthy" / "0.png")
    (tmp_path / "rust").symlink_to(target)
    with pytest.warns(DncWarning, match=f"rust, a broken link to {target}"):
        assert load_images(tmp_path).classes == ["healthy"]


def test_commands_take_the_classes_from_the_table(dnc, data, weights, adapter, tmp_path):
    rows = [f"{name},kind {name[6]}\n" for name in load_images(data).names]
    (table := tmp_path / "labels.csv").write_text("".join(["shot,kind\n", *rows[:9]]))
    (more := tmp_path / "more.csv").write_text("".join(["shot,kind\n", *rows[9:]]))
    flags = "--labels", table, "--labels", more, "--file-column", "shot", "--class-column", "kind"
    kinds, flags = [f"kind {label}" for label in range(5)], (*flags, "--json")
    scoring = "eval", data, "--model", weights, "--size", 16, "--episodes", 3
    by_table, by_folders = (json.loads(dnc(*scoring, *more).out) for more in (flags, flags[-1:]))
    assert (by_table["images"]["classes"], by_table["accuracy"]) == (kinds, by_folders["accuracy"])
    predicting = "predict", data / "class 0" / "0.png", "--support", data, "--adapter", adapter
    assert json.loads(dnc(*predicting, *flags).out)["classes"] == kinds
    table.write_text("shot,kind\nabsent.png,x\n")
    assert "absent.png" in dnc("run", data, "--out", tmp_path / "run", *flags).refusal


def test_an_unfilled_table_and_the_models_own_guesses_are_named(read, tmp_path):
    with pytest.warns(DncWarning, match="dnc predict's own guesses"):
        read("file,class,confidence\nc.png,07,0.9\n")
    (tmp_path / "1.csv").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "2.csv").write_text("file,class\na/twin.png,\n")
    with pytest.warns(DncWarning, match=r"2\.csv gives no image a class"):
        load_images(tmp_path / "images", labels=[tmp_path / "1.csv", tmp_path / "2.csv"])
