"""The figures of maps in docs/results.md.

    python -m bench.maps dubai FOLDER [--model NAME] [--adapter FILE]
    python -m bench.maps large [--model NAME]

`dubai` takes about six minutes of one core. Its FOLDER has images/ and masks/, in which 0 to 4 are
the classes. `large` makes its own scenes, and runs `dnc map` on each in a fresh process.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import uniform_filter
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import jaccard_score

from dnc_ext import map_pixels
from dnc_ext.commands.shared.stages import ready_model
from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.scenes.labeled_pixels import LabeledPixels
from dnc_ext.data.scenes.scene_set import SceneSet
from dnc_ext.inference.maps import fitting
from dnc_ext.settings.groups import Network

CLASSES = ["building", "land", "road", "vegetation", "water"]
POINTS, DRAWS = (5, 20, 100), 4
GRID = np.s_[4::8, 4::8]  # the pixels that are scored
SIDES = 2500, 5000, 10_000


def drawn(masks, count, seed):
    """So many random pixels of each class."""
    rng = np.random.default_rng(seed)
    found = np.concatenate([mask.ravel() for mask in masks])
    pixels = [rng.choice(np.flatnonzero(found == k), count, False) for k in range(len(CLASSES))]
    starts = np.cumsum([0, *(mask.size for mask in masks)])
    images = np.searchsorted(starts, pixels := np.concatenate(pixels), "right") - 1
    rows, columns = np.divmod(pixels - starts[images], [masks[i].shape[1] for i in images])
    places = np.column_stack([images, rows, columns])
    return LabeledPixels(
        CLASSES, found[pixels].astype(int), places, np.arange(len(pixels)), "shape"
    )


def colours(path):
    """(H, W, 27): the pixel, and its surroundings' means and deviations at four sizes."""
    image = np.asarray(Image.open(path).convert("RGB"), np.float32)
    parts = [image]
    for side in 3, 7, 15, 31:
        mean, squares = (uniform_filter(each, (side, side, 1)) for each in (image, image**2))
        parts += [mean, np.sqrt((squares - mean**2).clip(0))]
    return np.concatenate(parts, 2)


def dubai(folder, network):
    """The points lie in every second image. The others are scored, and no fit sees them."""
    files = sorted((folder / "images").iterdir())
    masks = [np.asarray(Image.open(folder / "masks" / f"{file.stem}.png")) for file in files]
    truth = np.concatenate([mask[GRID].ravel() for mask in masks[1::2]])
    scored = truth < len(CLASSES)

    def iou(guesses):
        return 100 * jaccard_score(truth[scored], guesses[scored], average="macro")

    known = [colours(file) for file in files[::2]]
    new = np.concatenate([colours(file)[GRID].reshape(-1, 27) for file in files[1::2]])
    print("| Points a class | Forest on colours | `dnc map` | Confidence, % | Right, % |")
    print("|---|---|---|---|---|")
    with SceneSet(folder / "images", Reading()) as scenes:
        scenes.leave_out(files[1::2])
        # The steps of `fit_pixels`, so that all draws share one pass of the model.
        windows = fitting.windows_for(ready_model(network), scenes, drawn(masks[::2], 100, 0))
        windows.room = 2**31
        features, unlabeled = fitting.look_around(windows, scenes, False)
        for count in POINTS:
            rows = []
            for seed in range(DRAWS):
                marks = drawn(masks[::2], count, seed)
                forest = RandomForestClassifier(random_state=0)
                forest.fit([known[image][y, x] for image, y, x in marks.places], marks.labels)
                legend = fitting.legend_of(marks, None)
                fitted = fitting.taught(windows, features, unlabeled, scenes, marks, legend, False)
                covers = [map_pixels(fitted, file, progress=False) for file in files[1::2]]
                labels = np.concatenate([cover.labels[GRID].ravel() for cover in covers])
                chances = np.concatenate([cover.confidences[GRID].ravel() for cover in covers])
                sure, right = chances[scored].mean(dtype=float), (labels == truth)[scored].mean()
                rows.append([iou(forest.predict(new)), iou(labels), 100 * sure, 100 * right])
            means, errors = np.mean(rows, 0), np.std(rows, 0, ddof=1) / DRAWS**0.5
            cells = [f"{means[i]:.1f} ± {errors[i]:.1f}" for i in (0, 1)]
            print(
                f"| {count} | {' | '.join(cells)} | {means[2]:.0f} | {means[3]:.0f} |", flush=True
            )


def write_scene(side):
    """Fields of four classes in four bands, with a corner of no-data, and 24 points."""
    import rasterio

    rng = np.random.default_rng(0)
    fields, levels = rng.integers(4, size=(side // 100,) * 2), rng.integers(20, 200, (4, 4))
    place = {"crs": "EPSG:32632", "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 5e6)}
    layout = {"count": 4, "dtype": "uint8", "nodata": 0, "photometric": "minisblack", "tiled": True}
    with rasterio.open("scene.tif", "w", "GTiff", side, side, **place, **layout) as file:
        for top, row in zip(range(0, side, 100), fields, strict=True):
            strip = levels[row.repeat(100)].T[:, None] + rng.integers(40, size=(4, 100, side))
            strip[:, np.add.outer(np.arange(top, top + 100), np.arange(side)) < side // 4] = 0
            file.write(strip.astype(np.uint8), window=((top, top + 100), (0, side)))
    points = [
        {
            "type": "Feature",
            "properties": {"class": int(fields[y, x])},
            "geometry": {"type": "Point", "coordinates": [5e5 + 100 * x + 50, 5e6 - 100 * y - 50]},
        }
        for y, x in rng.integers(len(fields) // 4, len(fields), (24, 2)).tolist()
    ]
    crs = {"type": "name", "properties": {"name": place["crs"]}}
    text = json.dumps({"type": "FeatureCollection", "crs": crs, "features": points})
    Path("points.geojson").write_text(text)
    return fields


def large(model, sides, flags):
    import rasterio

    print("| Scene | Processor seconds | Peak memory, GB | Right, % |\n|---|---|---|---|")
    # A child's peak memory starts at its parent's, so the largest is last, and GDAL keeps little.
    for side in sorted(sides):
        with rasterio.Env(GDAL_CACHEMAX=2**25), tempfile.TemporaryDirectory() as new, chdir(new):
            fields = write_scene(side)
            call = f"-m dnc_ext map scene.tif --labels points.geojson --out cover.tif {flags}"
            arguments = [sys.executable, *call.split(), "--model", model, "--device", "cpu"]
            to_stderr = [(os.POSIX_SPAWN_DUP2, 2, 1)]
            child = os.posix_spawn(sys.executable, arguments, os.environ, file_actions=to_stderr)
            _, status, usage = os.wait4(child, 0)
            if status:
                sys.exit("dnc map failed")
            with rasterio.open("scene.tif") as scene, rasterio.open("cover.tif") as cover:
                assert (cover.crs, cover.transform) == (scene.crs, scene.transform)
                assert np.array_equal(cover.read_masks(1), scene.read_masks(1))
                right = (cover.read(1, masked=True)[50::100, 50::100] == fields).mean()
        seconds, peak = usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss
        print(f"| {side:,}² | {seconds:.0f} | {peak / 1e9:.2f} | {100 * right:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("table", choices=["dubai", "large"])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--sides", nargs="+", type=int, default=SIDES)
    parser.add_argument("--flags", default="", help="more for dnc map")
    given = parser.parse_args()
    network = Network(model=given.model, adapter=given.adapter)
    if given.table == "dubai":
        dubai(given.folder, network)
    else:
        large(network.name, given.sides, given.flags)


if __name__ == "__main__":
    main()
