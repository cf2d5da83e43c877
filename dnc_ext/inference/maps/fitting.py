"""From scenes and drawn labels to a `PixelClassifier`."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.data import ImageSet
from dnc_ext.data.alike import Reference
from dnc_ext.data.decode.band_options import Numbers, Reading
from dnc_ext.data.scenes import shapes
from dnc_ext.data.scenes.canvas import Axis
from dnc_ext.data.scenes.labeled_pixels import LabeledPixels
from dnc_ext.data.scenes.masks import read_masks
from dnc_ext.data.scenes.scene import Scene
from dnc_ext.data.scenes.scene_set import SceneSet, with_all_bands
from dnc_ext.errors import InputError, counted, warn
from dnc_ext.files import StrPath
from dnc_ext.inference.maps.by_pixel import count_windows, own_spec, require_mappable
from dnc_ext.inference.maps.features import PixelFeatures
from dnc_ext.inference.maps.learning import learn
from dnc_ext.inference.maps.legend import Legend
from dnc_ext.inference.maps.pixel_classifier import PixelClassifier
from dnc_ext.inference.maps.windows import Window, WindowEncoder
from dnc_ext.models import InputSpec
from dnc_ext.progress import Progress, progress_bar
from dnc_ext.settings import between

TILE, LEAST_TILE, ZOOM = 224, 32, 2  # enlarged, a patch of DINOv2 has 7 of the scene's pixels
TILES = between(16, 1024)
SAMPLED_WINDOWS, SAMPLED_PIXELS = 64, 8192  # that stand for the unlabeled scenes

Spot = tuple[int, int]  # a window: its image, and its number there, row by row

log = logging.getLogger(__name__)


def fit_pixels(
    model: nn.Module,
    scenes: StrPath,
    labels: StrPath | Sequence[StrPath],
    *,
    class_column: str | None = None,
    classes: Mapping[int | str, str] | None = None,
    bands: Numbers = None,
    rgb: Numbers = None,
    range: Numbers = None,
    frames: str | None = None,
    tile: int | None = None,
    size: int | None = None,
    precision: str = "float32",
    progress: Progress = True,
) -> PixelClassifier:
    """Learns the classes of pixels from a few that are labeled, and adapts to the others.

    Args:
        model, precision, progress: As for `embed`.
        scenes: An image, such as a GeoTIFF, or a folder of them.
        labels: Vector files of points, lines or polygons; or a mask, or a folder of masks.
        class_column: The title of a vector file's classes, if it is unusual.
        classes: The name of each of a mask's values, as {1: "water"} or {"#0000ff": "water"}. Its
            other values are unlabeled.
        bands, rgb, range, frames: As for `load_images`. By default all bands count.
        tile: A window's side in the scene's pixels. By default 224.
        size: What the model sees it as. By default twice that, up to 448.

    Returns:
        A classifier for `map_pixels`, with its `classes` and its accuracy in `held_out`.

    Raises:
        InputError: A file cannot be read, or the labels lie outside or have only one class.

    Example:
        >>> classifier = fit_pixels(model, "scene.tif", "points.geojson")
        >>> print(classifier.held_out.balanced_accuracy)
    """
    paths = [labels] if isinstance(labels, str | os.PathLike) else labels
    with SceneSet(scenes, Reading.parsed(bands, rgb, range, None).with_frames(frames)) as opened:
        marks = read_marks([Path(p).expanduser() for p in paths], opened, class_column, classes)
        options = tile, size, precision, progress
        return fitted(model, opened, marks, legend_of(marks, None), *options)


def read_marks(
    paths: Sequence[Path],
    scenes: SceneSet,
    class_column: str | None,
    classes: Mapping[int | str, str] | None,
) -> LabeledPixels:
    if missing := next((path for path in paths if not path.exists()), None):
        raise InputError(f"there are no labels at {missing}")
    if paths and all(path.suffix.lower() in shapes.SUFFIXES for path in paths):
        if classes:
            raise InputError("--classes names a mask's values; shapes take --class-column")
        return shapes.read_shapes(paths, scenes, class_column)
    if len(paths) != 1:
        raise InputError("the labels must be vector files, one mask, or one folder of masks")
    if class_column:
        raise InputError("--class-column is for vector files; a mask's values take --classes")
    return read_masks(paths[0], scenes, classes)


def legend_of(marks: LabeledPixels, colors: Mapping[str, str] | None) -> Legend:
    """The map keeps the numbers or the colours that the labels have."""
    numbered = all(name.isdecimal() for name in marks.classes)
    values = marks.values or ([*map(int, marks.classes)] if numbered else None)
    return Legend.of(marks.classes, values, (marks.colours or {}) | dict(colors or {}))


def fitted(
    model: nn.Module,
    scenes: SceneSet,
    marks: LabeledPixels,
    legend: Legend,
    tile: int | None,
    size: int | None,
    precision: str,
    progress: Progress,
) -> PixelClassifier:
    scenes.blank_edges = not _is_edge_a_class(scenes, marks)
    windows = windows_for(model, scenes, marks, tile, size, precision)
    features, unlabeled = look_around(windows, scenes, progress)
    return taught(windows, features, unlabeled, scenes, marks, legend, progress)


def windows_for(
    model: nn.Module,
    scenes: SceneSet,
    marks: LabeledPixels,
    tile: int | None = None,
    size: int | None = None,
    precision: str = "float32",
) -> WindowEncoder:
    """With the bands and the range of these scenes, and the resolution of the first labeled one."""
    TILES.check("tile", tile)
    labeled = np.unique(marks.places[:, 0]).tolist()
    longest = max(max(scenes[index].height, scenes[index].width) for index in labeled)
    usual = min(tile or max(longest, LEAST_TILE), TILE)
    own = models.input_spec_of(model, size or ZOOM * usual)
    is_fixed = not size and own.size < 0.9 * ZOOM * usual  # the model takes one size only
    tile = tile or (own.size // ZOOM if is_fixed else usual)
    metres = scenes[labeled[0]].pixel_metres()
    spec = _with_bands(own, scenes, labeled[0])
    require_mappable(scenes, spec)
    if spec.bands or spec.range or spec.frames:
        log.info(f"Reading {spec.described()}")
    positions = models.backbone_of(model).map_positions()
    pixel = None if metres is None else (float(metres[0]), float(metres[1]))
    return WindowEncoder(model, spec, tile, positions, pixel, precision)


def look_around(
    windows: WindowEncoder, scenes: SceneSet, progress: Progress
) -> tuple[PixelFeatures, Tensor]:
    """Standardises the features on random windows, and gives those of random pixels, (M, d)."""
    counts, rng = np.array(count_windows(windows, scenes)), np.random.default_rng(0)
    ends, order, spots = counts.cumsum(), rng.permutation(counts.sum()), list[Spot]()
    # More are drawn until enough have data, since a scene may be mostly no-data.
    with windows.encoder.running():
        wanted = min(SAMPLED_WINDOWS, len(order))
        with progress_bar("Looking at the scene", wanted, progress) as advance:

            def seen() -> Iterator[Window]:
                left = order
                while len(spots) < wanted and len(left):
                    drawn, left = np.split(left, [wanted - len(spots)])
                    images = np.searchsorted(ends, drawn := np.sort(drawn), "right")
                    numbers = zip(images, drawn - (ends - counts)[images], strict=True)
                    for spot, window, _ in _read(windows, scenes, [*numbers]):
                        spots.append(spot)
                        advance()
                        yield window
                if not spots:
                    raise InputError("the scene has nothing but no-data")

            features = PixelFeatures.fitted(seen())
        rows, tile = [], windows.tile
        for _, window, _ in _read(windows, scenes, sorted(spots)):
            known = window.known_on(tile, tile).flatten().nonzero()[:, 0].numpy()
            count = max(1, SAMPLED_PIXELS * len(known) // (len(spots) * tile**2))
            rows.append(features.at(window, torch.from_numpy(rng.choice(known, count))))
    return features, torch.cat(rows)


def taught(
    windows: WindowEncoder,
    features: PixelFeatures,
    unlabeled: Tensor,
    scenes: SceneSet,
    marks: LabeledPixels,
    legend: Legend,
    progress: Progress,
) -> PixelClassifier:
    """Each labeled pixel is seen in the window whose centre is nearest."""
    members: dict[Spot, list[int]] = {}
    for image in np.unique(marks.places[:, 0]).tolist():
        down, across = windows.axes(scenes[image])
        own = np.flatnonzero(marks.places[:, 0] == image)
        numbers = down.owners(marks.places[own, 1]) * len(across) + across.owners(
            marks.places[own, 2]
        )
        for row, number in zip(own.tolist(), numbers.tolist(), strict=True):
            members.setdefault((image, number), []).append(row)
    rows, has_data = torch.zeros(len(marks.labels), len(features.mean)), marks.labels < 0
    with (
        windows.encoder.running(),
        progress_bar("Reading labels", len(members), progress) as advance,
    ):
        for spot, window, corner in _read(windows, scenes, sorted(members)):
            own = np.array(members[spot])
            inside = marks.places[own, 1:] - corner
            has_data[own] = window.known.numpy()[*inside.T]
            y, x = ((inside + 0.5) * windows.tile / window.known.shape).astype(int).T
            rows[own] = features.at(window, torch.from_numpy(y * windows.tile + x))
            advance()
    kept = marks.take(has_data)
    kept.require_classes("lies on no-data")
    outside = marks.outside
    if marks.unit == "shape":
        outside += len(np.setdiff1d(marks.units, kept.units))
    if outside:
        warn(f"left out {counted(outside, 'label')} outside the scene, or on its no-data")
    layer, held_out = learn(rows[torch.from_numpy(has_data)], kept, unlabeled)
    images = ImageSet(scenes, reading=scenes.reading)
    reference = replace(Reference.of(images, windows.spec), tile=(windows.tile,) * 2)
    parts = windows, features, layer, legend, reference, scenes.blank_edges
    return PixelClassifier(*parts, held_out, outside)


def _read(
    windows: WindowEncoder, scenes: SceneSet, spots: list[Spot]
) -> Iterator[tuple[Spot, Window, tuple[int, int]]]:
    """Those that have data, each with its top left pixel. They come in order, as files are read."""
    for image, own in groupby(spots, lambda spot: spot[0]):
        canvas = scenes[image]
        (down, across), spec = windows.axes(canvas), own_spec(canvas, windows.spec)
        for spot in own:
            rows, columns = map(Axis.span, (down, across), divmod(spot[1], len(across)))
            if window := windows.read(canvas, spec, rows, columns):
                yield spot, window, (rows.start, columns.start)


def _with_bands(own: InputSpec, scenes: SceneSet, labeled: int) -> InputSpec:
    """The model's `own` input, with any further bands of the scenes beside it."""
    reading = scenes.reading
    if own.channels == 3:
        adapted_on = own.bands if len(own.bands or ()) == 3 else None
        reading = with_all_bands(reading, scenes[labeled], adapted_on)
    spec = ImageSet(scenes, reading=reading).input_spec(own, widen=True)
    # The model's bands keep the range that it was adapted on.
    same = spec.rgb().bands == own.bands and not reading.range
    if same and spec.visible and spec.range and own.range:
        ranges = dict(enumerate(spec.range)) | dict(zip(spec.visible, own.range, strict=True))
        spec = replace(spec, range=tuple(ranges.values()))
    scenes.reading = replace(Reading.of(spec), rgb=reading.rgb)
    return spec


def _is_edge_a_class(scenes: SceneSet, marks: LabeledPixels) -> bool:
    """Whether most labels of some class lie on a scene's blank edge, as around cells on black."""
    on_edge = np.zeros(len(marks.labels))
    for image in np.unique(marks.places[:, 0]).tolist():
        if isinstance(scene := scenes[image], Scene) and (edge := scene.blank_edge):
            own = marks.places[:, 0] == image
            cells = marks.places[own, 1:] * edge.near.shape // edge.shape
            on_edge[own] = edge.near[*cells.T]
    return bool((2 * np.bincount(marks.labels, on_edge) > np.bincount(marks.labels)).any())
