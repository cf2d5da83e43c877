"""`dnc map` from drawn labels, and `dnc adapt` on one scene."""

import json
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image

from dnc_ext.adapt import adapter_info
from tests.pictures import save
from tests.scenes import CLASSES, POINTS, TRUTH, geojson, geotiff, strokes, values


def test_from_a_scene_and_points_to_the_next_scene(dnc, weights, tmp_path, monkeypatch):
    rasterio, _ = map(pytest.importorskip, ("rasterio", "pyogrio"))
    monkeypatch.chdir(tmp_path)
    geotiff(tmp_path / "scene.tif", values(dtype=np.uint16))
    codes = dict(zip((11, 21, 41), POINTS.values(), strict=True))
    geojson(tmp_path / "points.geojson", codes | {11: [*codes[11], (900, 9)]})
    tiny = "--model", weights, "--size", 16, "--steps", 2, "--recipe", "simclr"
    assert dnc("adapt", "scene.tif", "--tile", 16, *tiny, "--out", "a.safetensors").status == 0
    assert adapter_info("a.safetensors").preprocessing.bands == (1, 2, 3, 4)

    call = "map", "scene.tif", "--labels", "points.geojson", "--adapter", "a.safetensors"
    more = "--tile", 50, "--size", 96, "--colors", "41=navy", "--save", "c.safetensors"
    ending = dnc(*call, *more, "--out", "cover.tif")
    assert "With each shape held out, the average class is" in ending.out
    assert any("left out 1 label outside the scene" in line for line in ending.log)
    again = dnc("map", "scene.tif", "--classifier", "c.safetensors", "--out", "next.tif", "--json")
    with rasterio.open("cover.tif") as first, rasterio.open("next.tif") as second:
        assert np.array_equal(found := first.read(), second.read())
        assert np.mean(found[0] == np.array([11, 21, 41])[TRUTH]) > 0.97
        assert (second.colormap(1)[41], second.tags(1)["CLASS_41"]) == ((0, 0, 128, 255), "41")
        assert (second.tags()["dnc_ext.format"], second.tags()["values"]) == ("2", "[11, 21, 41]")
    area = json.loads(again.out)["square_metres"]["41"]
    assert area == pytest.approx(100 * np.sum(found[0] == 41), rel=2e-3)
    assert f"{area:,.0f}" in ending.out
    with Image.open("cover.png") as picture:
        assert (0, 0, 128, 255) in {
            color for count, color in picture.getcolors(2**24) if count > 9999
        }
    stored = "--classifier", "c.safetensors", "--out", "other.tif"
    assert "takes no --stride" in dnc("map", "scene.tif", *stored, "--stride", 4).refusal
    assert "dnc map takes it" in dnc("predict", "scene.tif", *stored[:2]).refusal


def test_a_folder_with_masks_needs_no_extra(dnc, weights, tmp_path, monkeypatch):
    for name in "rasterio", "pyogrio", "shapely":
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr("dnc_ext.commands.map.PICTURES", 1)
    save(tmp_path / "cells/a.png", values(3))
    save(tmp_path / "cells/a.bmp", values(3)[:9, :20])
    save(tmp_path / "cells/day 2/b.png", values(3)[::-1])
    save(tmp_path / "masks/a.png.png", strokes())
    call = "map", tmp_path / "cells", "--labels", tmp_path / "masks", "--model", weights
    call += "--tile", 50, "--size", 96, "--classes", "1=field,2=road,3=water", "--json"
    (broken := tmp_path / "cells/z.png").write_bytes((tmp_path / "cells/a.png").read_bytes()[:99])
    assert "cannot read the image" in dnc(*call, "--out", tmp_path / "maps").refusal
    assert not (tmp_path / "maps").exists()
    broken.unlink()
    result = json.loads(dnc(*call, "--out", out := tmp_path / "maps").out)
    written = sorted(str(path.relative_to(out)) for path in out.rglob("*.*"))
    assert written == ["a.bmp.tif", "a.png.tif", "day 2/b.tif", "pictures/a.bmp.png"]
    assert np.mean(tifffile.imread(out / "day 2/b.tif") == TRUTH[::-1] + 1) > 0.97
    with tifffile.TiffFile(out / "a.bmp.tif") as file:
        assert json.loads(file.pages[0].description)["classes"] == CLASSES
        assert file.pages[1].asarray().min() >= 33
    assert sum(result["pixels"].values()) == 2 * TRUTH.size + 180
    assert (result["square_metres"], result["held_out"]["unit"]) == (None, "place")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("a.png --out m.tif", "give points, polygons or a mask as --labels"),
        ("a.png --out m.tif --labels no.gpkg", "no labels at no.gpkg"),
        ("a.png --out m.tif --labels t.csv", "needs --support"),
        ("a.png --out maps --labels a.png", "must name a .tif"),
        (". --out m.tif --labels a.png", "must name a new folder"),
        ("a.png --out m.tif --labels a.png --colors blue", "--colors takes a list like"),
        ("a.png --out m.tif --labels a.png --reject", "takes no --reject"),
        ("a.png --out m.tif --support . --save c.safetensors", "by tiles takes no --save"),
    ],
)
def test_mistakes_are_refused_before_a_model_loads(dnc, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(save(tmp_path / "a.png").parent)
    assert words in dnc("map", *flags.split(), "--model", "no-such-model").refusal
