"""Labels as points, lines and polygons, in a vector file of any CRS."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dnc_ext.data.decode.raster import from_extra
from dnc_ext.data.labels.class_names import WHOLE_FLOAT, merged, no_classes
from dnc_ext.data.scenes.canvas import Canvas
from dnc_ext.data.scenes.ground import crs_name, crs_of, mapping_of, to_pixels
from dnc_ext.data.scenes.labeled_pixels import LabeledPixels, quota, require_count
from dnc_ext.data.scenes.scene import Scene
from dnc_ext.data.scenes.scene_set import SceneSet
from dnc_ext.errors import InputError, counted, failing_as, listed, warn

SUFFIXES = ".geojson", ".json", ".gpkg", ".shp", ".zip", ".fgb"
# The class column's usual titles, the surest first. A shapefile cuts a title to ten letters.
TITLES = "class", "classname", "classnam", "label", "landcover", "cover", "category", "classid"
MOST_TRIES = 2**20  # random points in a polygon's bounds


class Layer(NamedTuple):
    crs: str | None
    shapes: np.ndarray  # shapely's points, lines and polygons
    names: list[str]  # each one's class, or ""


def read_shapes(paths: Sequence[Path], scenes: SceneSet, class_column: str | None) -> LabeledPixels:
    layers = [layer for path in paths for layer in _layers(path, class_column)]
    where = listed(list(map(str, paths)))
    given = [name for layer in layers for name in layer.names]
    unnamed = no_classes(given) | {""}
    if count := sum(name in unnamed for name in given):
        warn(f"left out {counted(count, 'label')} of {where} without a class")
    class_of = merged((name for name in given if name not in unnamed), where)
    classes = sorted(set(class_of.values()), key=lambda name: (_number(name), name))
    require_count(classes, where, "; --class-column names the column of the classes")
    positions = {name: classes.index(own) for name, own in class_of.items()}
    labels = np.array([positions.get(name, -1) for name in given])
    most = np.maximum(1, quota(len(classes)) // np.bincount(labels[labels >= 0]))

    rng, found = np.random.default_rng(0), []
    for image in _labeled_images(scenes, where):
        shapes = np.concatenate([_on_canvas(layer, scenes[image]) for layer in layers])
        for unit in np.flatnonzero((labels >= 0) & shapes.astype(bool)):
            pixels = _pixels_in(shapes[unit], scenes[image], int(most[labels[unit]]), rng)
            found.append(np.column_stack([np.tile([unit, image], (len(pixels), 1)), pixels]))
    rows = np.concatenate([np.zeros((0, 4), int), *found])
    if not len(rows):
        raise InputError(_all_outside(where, layers, scenes))
    units, places = rows[:, 0], rows[:, 1:]
    if np.ptp(places, axis=0).max() < 2:
        raise InputError(f"all labels of {where} lie on one spot. {_systems(layers, scenes)}")
    outside = int((labels >= 0).sum()) - len(np.unique(units))
    marks = LabeledPixels(classes, labels[units], places, units, "shape", outside=outside)
    marks.require_classes("lies outside the scene")
    order = rng.permutation(len(units))
    kept = [order[marks.labels[order] == k][: quota(len(classes))] for k in range(len(classes))]
    return marks.take(np.sort(np.concatenate(kept)))


def _layers(path: Path, class_column: str | None) -> Iterator[Layer]:
    """All that have the class column. QGIS keeps points and polygons in layers of their own."""
    pyogrio, shapely = (from_extra(name, "geo", "a vector file") for name in ("pyogrio", "shapely"))
    faults = pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, shapely.GEOSException
    with failing_as(f"cannot read the labels {path}", *faults):
        names = [name for name, kind in pyogrio.list_layers(path.absolute()) if kind]
        titles = {n: [*pyogrio.read_info(path.absolute(), layer=n)["fields"]] for n in names}
        columns = {name: _class_column(own, class_column) for name, own in titles.items()}
        if not any(columns.values()):
            if not (known := sorted({title for own in titles.values() for title in own})):
                raise InputError(f"{path} has no shapes with a column for their class")
            missing = f"no column {class_column!r}" if class_column else "no column of classes"
            raise InputError(
                f"{path} has {missing}; give --class-column one of {listed(known, 20)}"
            )
        for name, column in columns.items():
            if not column:
                warn(f"left out the layer {name} of {path}, which has no column of classes")
                continue
            options = {"layer": name, "columns": [column], "force_2d": True}
            meta, _, blobs, (cells,) = pyogrio.raw.read(path.absolute(), **options)
            shapes, owners = shapely.from_wkb(blobs, on_invalid="fix"), np.arange(len(blobs))
            for _ in range(2):  # a collection may hold multi-polygons
                shapes, parents = shapely.get_parts(shapes, return_index=True)
                owners = owners[parents]
            yield Layer(meta["crs"], shapes, [_as_name(cell) for cell in cells[owners]])


def _class_column(titles: list[str], given: str | None) -> str | None:
    plain = {re.sub(r"[\W_]", "", title.lower()): title for title in titles}
    if given:
        return given if given in titles else plain.get(re.sub(r"[\W_]", "", given.lower()))
    others = [title for key, title in plain.items() if key not in ("id", "fid", "objectid")]
    only = others[0] if len(others) == 1 else None
    return next((plain[title] for title in TITLES if title in plain), only)


def _as_name(cell: Any) -> str:
    """A column of whole numbers that has a gap comes as floats."""
    text = "" if cell is None else str(cell).strip()
    return whole[1] if (whole := WHOLE_FLOAT.fullmatch(text)) else text


def _number(name: str) -> float:
    return int(name) if name.isdecimal() else math.inf


def _labeled_images(scenes: SceneSet, where: str) -> list[int]:
    """Shapes in pixels do not say which image they were drawn on, so in a folder of several only
    those with a place on the ground have labels."""
    if len(scenes) == 1:
        return [0]
    if not (placed := [image for image in range(len(scenes)) if _is_placed(scenes[image])]):
        raise InputError(
            f"the images in {scenes.root} are not georeferenced, so {where} could be of any of "
            "them; map its own with --save and the folder with --classifier, or give masks"
        )
    return placed


def _is_placed(canvas: Canvas) -> bool:
    return isinstance(canvas, Scene) and mapping_of(canvas.dataset) is not None


def _on_canvas(layer: Layer, canvas: Canvas) -> np.ndarray:
    """The shapes with x as the column and y as the row. None for those that lie outside."""
    import shapely

    points, owners = shapely.get_coordinates(layer.shapes, return_index=True)
    placed = to_pixels(canvas.dataset, layer.crs, points) if isinstance(canvas, Scene) else None
    if placed is None:  # pixels already. QGIS counts an image's rows downwards from 0
        placed = points * (1, -1) if (points[:, 1] <= 0).all() else points
    is_finite = np.isfinite(placed)
    shapes = shapely.set_coordinates(layer.shapes.copy(), np.where(is_finite, placed, 0))
    shapes[owners[~is_finite.all(1)]] = None
    shapes[~shapely.intersects(shapes, shapely.box(0, 0, canvas.width, canvas.height))] = None
    return shapes


def _pixels_in(shape: Any, canvas: Canvas, most: int, rng: np.random.Generator) -> np.ndarray:
    """(n, 2) rows and columns. Their number grows with the shape's width, not its area, so that
    one large polygon does not outvote all other labels."""
    import shapely

    if shape.geom_type != "Point":
        shape = shapely.make_valid(shape) & shapely.box(0, 0, canvas.width, canvas.height)
    if shape.area:
        count, (left, top, right, bottom) = min(most, math.ceil(2 * shape.area**0.5)), shape.bounds
        tries = min(MOST_TRIES, math.ceil(2 * count * (right - left) * (bottom - top) / shape.area))
        points = np.floor(rng.uniform((left, top), (right, bottom), (tries, 2))) + 0.5
        points = points[shapely.contains_xy(shape, points)][:count]
    elif shape.length and shape.geom_type != "GeometryCollection":
        count = min(most, math.ceil(2 * shape.length**0.5))
        along = (np.arange(count) + 0.5) / count * shape.length
        points = shapely.get_coordinates(shapely.line_interpolate_point(shape, along))
    else:
        points = np.zeros((0, 2))
    if not len(points):  # a point, or a polygon that holds no pixel's centre
        points = shapely.get_coordinates(shape.representative_point())
    pixels = np.floor(points[:, ::-1]).astype(int).clip(0, (canvas.height - 1, canvas.width - 1))
    return np.unique(pixels, axis=0)


def _all_outside(where: str, layers: list[Layer], scenes: SceneSet) -> str:
    count = sum(len(layer.shapes) for layer in layers)
    return f"all {count:,} labels of {where} lie outside the scene. {_systems(layers, scenes)}"


def _systems(layers: list[Layer], scenes: SceneSet) -> str:
    import shapely

    theirs = listed(sorted({crs_name(layer.crs) for layer in layers}))
    x, y = shapely.get_coordinates(np.concatenate([each.shapes for each in layers]))[:1].T.tolist()
    first = f", the first at {x[0]:.7g}, {y[0]:.7g}" if x else ""
    canvas = scenes[0]
    crs = crs_of(canvas.dataset) if isinstance(canvas, Scene) else None
    return f"They are in {theirs}{first}, and {canvas.names[0]} is in {crs_name(crs)}"
