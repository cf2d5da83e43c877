"""A small scene whose classes are known, and labels for it."""

import json

import numpy as np

from tests.pictures import noise

CLASSES = ["field", "road", "water"]
HEIGHT, WIDTH, CRS, WEST, NORTH, METRES = 70, 100, "EPSG:32632", 500_000, 5_000_000, 10
ROWS, COLUMNS = np.indices((HEIGHT, WIDTH))
LAKE, ROAD = np.hypot(ROWS - 28, COLUMNS - 62) < 21, abs(ROWS - 60.5 + COLUMNS / 20) < 1
TRUTH = np.select([LAKE, ROAD], [2, 1])
POINTS = {  # as (column, row)
    "field": [(8, 8), (25, 40), (92, 12), (70, 66)],
    "road": [(10, 60), (50, 58), (90, 56)],
    "water": [(62, 12), (48, 30), (76, 36)],
}


def values(bands=4, dtype=np.uint8):
    """Only the last band tells the water from the field."""
    levels = np.full((3, bands), 90)
    levels[1], levels[2, -1] = 200, 20
    found = levels[TRUTH] + noise(HEIGHT, WIDTH, bands) // 16
    return (found * (1 if dtype == np.uint8 else 20)).astype(dtype)


def geotiff(path, pixels, metres=METRES, west=WEST, **profile):
    import rasterio

    height, width, count = (pixels := np.atleast_3d(pixels)).shape
    place = {"crs": CRS, "transform": rasterio.Affine(metres, 0, west, 0, -metres, NORTH)}
    profile = place | {"dtype": pixels.dtype, "photometric": "minisblack"} | profile
    with rasterio.open(path, "w", "GTiff", width, height, count, **profile) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


def on_ground(pixels, crs=CRS):
    """(N, 2) x and y of the centres of these columns and rows."""
    from rasterio.warp import transform

    x, y = ((np.array(pixels) + 0.5) * (METRES, -METRES) + (WEST, NORTH)).T
    return np.transpose(transform(CRS, crs, x, y))


def geojson(path, points=POINTS, place=lambda pixels: on_ground(pixels, "EPSG:4326")):
    features = [
        {
            "type": "Feature",
            "properties": {"id": None, "Class": name},
            "geometry": {"type": "Point", "coordinates": point},
        }
        for name, pixels in points.items()
        for point in np.array(place(pixels)).tolist()
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def strokes():
    """As ilastik and napari save them: classes from 1, and 0 where nothing is drawn."""
    return np.where((COLUMNS % 20 == 10) | (ROWS == 28), TRUTH + 1, 0).astype(np.uint8)
