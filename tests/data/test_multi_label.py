"""Tables that give an image several labels."""

import openpyxl
import pytest

from dnc_ext import load_images
from dnc_ext.errors import DncWarning, InputError
from tests.pictures import save

LABELS = {"0.png": ["cars", "trees"], "1.png": ["trees"], "2.png": [], "3.png": ["cars"]}
SHAPES = {
    "cells": "file,class\n0,trees|cars\n1,trees\n2,[]\n3,cars\n4,\n",
    "loose cells": "file,class\n0, trees | cars |\n1,trees|trees\n2,[]\n3,cars\n",
    "semicolons": "file,labels\n0,trees;cars\n1,trees\n2,[]\n3,cars\n",
    "commas": 'file,labels\n0,"trees, cars"\n1,trees\n2,[]\n3,cars\n',
    "lines": 'file,labels\n0,"trees\r\ncars"\n1,trees\n2,[]\n3,cars\n',
    "pandas": "file,label\n0,\"['cars', 'trees']\"\n1,['trees']\n2,[]\n3,['cars']\n",
    "studio": 'image,choice\n0,"{""choices"": [""cars"", ""trees""]}"\n1,trees\n2,[]\n3,cars\n',
    "rows": "file,class\n0,trees\n1,trees\n0,cars\n2,[]\n3,cars\n3,cars\n",
    "columns": "file,cars,trees,ships\n0,1,1,0\n1,0,1,0\n2,0,0,0\n3,1,0,0\n4,,,\n",
    "sparse columns": "n;file;cars;trees;note\n0;0;1;1;\n1;1;;1;x\n2;2;0;;\n3;3;1;;\n4;4;;;\n",
    "booleans": ",image,cars,trees\n0,0,True,1.0\n1,1,False,1.0\n2,2,False,0.0\n3,3,TRUE,0.0\n",
}


@pytest.fixture
def read(tmp_path):
    for number in range(5):
        save(tmp_path / "images" / f"{number}.png")

    def labels(text, multi_label=True, table=tmp_path / "labels.csv", **options):
        if text:
            table.write_bytes(text.encode())
        images = load_images(tmp_path / "images", labels=table, multi_label=multi_label, **options)
        return {name: images.labeling.names(row) for row, name in enumerate(images.names)}

    return labels


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_labels_and_needs_the_flag(read, shape, recwarn):
    assert read(SHAPES[shape]) == LABELS
    assert not recwarn
    with pytest.raises(InputError, match="--multi-label"):
        read(SHAPES[shape], multi_label=False)


def test_columns_in_a_workbook_with_groups(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["file", "site", "cars", "trees"])
    for name, own in LABELS.items():
        book.active.append([name, "north", "cars" in own, int("trees" in own)])
    book.save(table := tmp_path / "labels.xlsx")
    assert read("", table=table, group_column="site") == LABELS


def test_columns_that_mark_one_class_each_need_no_flag(read):
    assert read("image,a,b\n0,1.0,0.0\n1,0.0,1.0\n", False) == {"0.png": ["a"], "1.png": ["b"]}


def test_a_stray_value_in_a_labels_column_is_named(read):
    with pytest.raises(InputError, match=r"line 3 .* '-1' for 'trees'"):
        read(SHAPES["columns"].replace("1,0,1,0", "1,0,-1,0"))


def test_spellings_merge_and_a_doubtful_comma_is_named(read):
    with pytest.warns(DncWarning, match="'trees' and 'Trees'"):
        assert read(SHAPES["cells"].replace("1,trees", "1,Trees|N/A") + "0,trees\n") == LABELS
    with pytest.warns(DncWarning, match="'sand, wet' .* one label each"):
        assert read('file,class\n0,"sand, wet"\n1,cars\n')["0.png"] == ["sand, wet"]


def test_folders_and_datasets_give_several_labels_too(tmp_path):
    for name in "a|b/0.png", "b/1.png":
        save(tmp_path / name)
    images = load_images(tmp_path, multi_label=True)
    listed = load_images([*zip(images.paths, (["b", "a"], "b"), strict=True)])
    assert images.labels.tolist() == listed.labels.tolist() == [[True, True], [False, True]]
