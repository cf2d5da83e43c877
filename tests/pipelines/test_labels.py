"""Labels from a CSV file."""

import json
import unicodedata

import pytest

from dnc_ext import load_images
from dnc_ext.data import label_table
from dnc_ext.errors import DncWarning, InputError
from tests.pictures import save

LABELS = {"a/001.png": "Crop, annual", "b/cafe\u0301.png": "Rivière", "c.png": "07"}
CLEAN = 'file,class\na/001.png,"Crop, annual"\nb/café.png,Rivière\nc.png,07\n'


@pytest.fixture
def read(tmp_path):
    for name in *LABELS, "a/twin.png", "b/twin.png":
        save(tmp_path / "images" / name)

    def labels(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.format(root=tmp_path).encode(encoding))
        images = load_images(tmp_path / "images", labels=tmp_path / "labels.csv")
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
        ("file,class\n", "gives no image a class"),
        ("path,image,label\n", "columns 1 and 2 .* could both be the file"),
        (CLEAN + "d.png,x\n", "line 5 .* 'd.png', which is no image"),
        (CLEAN + "../labels.csv,x\n", "line 5 .* no image"),
        (CLEAN + ",x\n", "line 5 .* no file"),
        (CLEAN + "twin.png,x\n", "'a/twin.png' or 'b/twin.png'"),
        (CLEAN + "c,7\n", "line 5 .* '7', but line 4 '07'"),
        (CLEAN.replace('"', ""), "line 2 .* more cells"),
        (CLEAN.replace('annual"', "annual"), "cannot read line 2"),
        (CLEAN.replace(", annual", "\nannual"), "line 2 .* line break"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_not_guessed(read, encoding):
    with pytest.raises(InputError, match="save it as CSV UTF-8"):
        read(CLEAN, encoding)


def test_size_limit(read, monkeypatch):
    monkeypatch.setattr(label_table, "MAX_BYTES", 20)
    with pytest.raises(InputError, match="past the limit"):
        read(CLEAN)


@pytest.mark.parametrize("slip", ["rivière", "Rivière.", "０７", "N/A"])
def test_a_likely_slip_is_kept_with_a_warning(read, slip):
    with pytest.warns(DncWarning, match=slip):
        assert read(f"{CLEAN}a/twin.png,{slip}\n")["a/twin.png"] == slip


def test_commands_take_the_classes_from_the_table(dnc, data, weights, adapter, tmp_path):
    rows = [f"{name},kind {name[6]}\n" for name in load_images(data).names]
    (table := tmp_path / "labels.csv").write_text("".join(["file,class\n", *rows]))
    kinds, flags = [f"kind {label}" for label in range(5)], ("--labels", table, "--json")
    scoring = "eval", data, "--model", weights, "--size", 16, "--episodes", 3
    by_table, by_folders = (json.loads(dnc(*scoring, *more).out) for more in (flags, flags[2:]))
    assert (by_table["images"]["classes"], by_table["accuracy"]) == (kinds, by_folders["accuracy"])
    predicting = "predict", data / "class 0" / "0.png", "--support", data, "--adapter", adapter
    assert json.loads(dnc(*predicting, *flags).out)["classes"] == kinds
    table.write_text("file,class\nabsent.png,x\n")
    assert "absent.png" in dnc("run", data, "--out", tmp_path / "run", *flags).refusal
