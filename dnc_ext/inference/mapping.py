"""The classes of a large scene, tile by tile."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import nn

from dnc_ext import models
from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.remarks import Remarks
from dnc_ext.data.scene import Axis, Scene, Tiles, open_scene, pixel_metres
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.files import StrPath, write_atomically
from dnc_ext.inference.cover import Cover
from dnc_ext.inference.embedding import batch_size_for, require_finite
from dnc_ext.inference.prediction import learn
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.progress import progress_bar

MAX_TILES = 50_000_000
SAME_GROUND = 1.5  # the ratio of two pixel sizes up to which things look alike


def map_scene(
    model: nn.Module,
    support: Images,
    scene: StrPath,
    out: StrPath | None = None,
    *,
    tile: int | None = None,
    stride: int | None = None,
    size: int | None = None,
    precision: str = "float32",
    progress: bool = True,
) -> Cover:
    """Gives each tile of a large image one of the classes of `support`, as `predict` would.

    Args:
        model, support, size, precision, progress: As for `predict`.
        scene: A file that rasterio reads, of any size, with the bands of `support`.
        out: A GeoTIFF to write, of classes and confidence on the scene's own pixels.
        tile: A tile's side in the scene's pixels. By default, that of the support's first image.
        stride: The pixels from one tile to the next. By default they do not overlap.

    Returns:
        The `classes`, and the grids `labels` and `confidences`, with a cell for each tile.

    Raises:
        InputError: The scene cannot be read, is smaller than a tile, or has no data.

    Example:
        >>> map_scene(model, load_images("labeled"), "scene.tif", "cover.tif", stride=32)
    """
    with open_scene(Path(scene).expanduser()) as opened:
        options = tile, stride, size, precision, progress
        cover = cover_of(model, as_image_set(support), opened, *options)
        if out is not None:
            write_atomically(Path(out).expanduser(), cover.geotiff(opened))
    return cover


@torch.no_grad()
def cover_of(
    model: nn.Module,
    support: ImageSet,
    scene: Scene,
    tile: int | None,
    stride: int | None,
    size: int | None,
    precision: str,
    progress: bool,
) -> Cover:
    down, across = _grid(scene, *((tile, tile) if tile is not None else support.tile), stride)
    spec = ImageSet(scene).like(support, model).input_spec(model, size)
    scene.read(0, spec)  # refuses other bands before the long work
    _compare_ground(scene, across.side, support)
    classifier = learn(model, support, size=size, precision=precision, progress=progress)
    labels = np.full((len(down.starts), len(across.starts)), -1, np.int32)
    confidences, remarks = np.zeros(labels.shape, np.float32), Remarks(spec)
    network = FastPath(models.unwrapped(model), precision, fixed=True)
    device = models.device_of(model)
    dtype = next((weight.dtype for weight in model.parameters()), torch.float32)

    def batches(tiles: Tiles) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        with closing(tiles.blocks(range(len(tiles.cells)), spec, remarks)) as blocks:
            pairs = zip(tiles.cells, chain.from_iterable(blocks), strict=True)
            while batch := list(islice(pairs, batch_size_for(spec, device))):
                cells, images = map(np.stack, zip(*batch, strict=True))
                yield cells, images

    with models.evaluating(model), progress_bar("Mapping", labels.size, progress) as advance:
        for tiles in scene.tiles(down, across):
            advance(tiles.blank)
            for cells, images in batches(tiles):
                inputs = spec.normalize(torch.from_numpy(images).to(device)).to(dtype)
                features = require_finite(models.features(network, inputs).float())
                confidences[*cells.T], labels[*cells.T] = classifier.best(features)
                advance(len(cells))
    if not (mapped := np.count_nonzero(labels >= 0)):
        raise InputError(f"the scene {scene.names[0]} has nothing but no-data")
    remarks.warn(int(mapped))
    return Cover(classifier.classes, labels, confidences, down, across)


def _grid(scene: Scene, width: int, height: int, stride: int | None) -> tuple[Axis, Axis]:
    for name, value in ("tile", width), ("stride", stride):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise InputError(f"{name} must be a positive number of pixels, not {value!r}")
    if width > scene.width or height > scene.height:
        raise InputError(
            f"the scene has {scene.width}×{scene.height} pixels, which is less than a tile of "
            f"{width}×{height}; give a smaller --tile, or use dnc predict"
        )
    down = Axis.of(scene.height, height, stride or height)
    across = Axis.of(scene.width, width, stride or width)
    if (count := len(down.starts) * len(across.starts)) > MAX_TILES:
        raise InputError(
            f"the map would have {count:,} tiles, past the limit of {MAX_TILES:,}; "
            "give a larger --stride"
        )
    return down, across


def _compare_ground(scene: Scene, side: int, support: ImageSet) -> None:
    (first,) = support.subset([0]).paths
    if first and (theirs := pixel_metres(first)) and (own := pixel_metres(scene.path(0))):
        fitting = support.tile[0] * theirs / own
        if not 1 / SAME_GROUND < side / fitting < SAME_GROUND:
            message = (
                f"a tile of the scene is {side * own:,.0f} m wide, and an image of the support "
                f"{fitting * own:,.0f} m; --tile {max(1, round(fitting))} makes them alike"
            )
            warnings.warn(message, DncWarning, stacklevel=2)
