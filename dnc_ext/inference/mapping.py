"""The classes of a large scene, tile by tile."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.image_set import alike
from dnc_ext.data.reading import Numbers, Reading
from dnc_ext.data.remarks import Remarks
from dnc_ext.data.scene import Axis, Scene, Tiles, open_scene, pixel_metres
from dnc_ext.errors import InputError, warn
from dnc_ext.files import StrPath, write_atomically
from dnc_ext.inference.cover import Cover
from dnc_ext.inference.embedded import describer, embed_sets
from dnc_ext.inference.embedding import batch_size_for, join_features
from dnc_ext.inference.familiarity import LIMIT
from dnc_ext.inference.prediction import learn, support_classes
from dnc_ext.models.calling import dtype_of
from dnc_ext.progress import Progress, progress_bar

MAX_TILES = 50_000_000
FEW_STRANGE = 0.25  # of the tiles; a twentieth of the support's own kind would be
SAME_GROUND = 1.5  # the ratio of two pixel sizes up to which things look alike


def map_scene(
    model: nn.Module,
    support: Images,
    scene: StrPath | Scene,
    out: StrPath | None = None,
    *,
    tile: int | None = None,
    stride: int | None = None,
    bands: Numbers = None,
    reject: bool = False,
    size: int | None = None,
    precision: str = "float32",
    progress: Progress = True,
) -> Cover:
    """Gives each tile of a large image one of the classes of `support`, as `predict` would.

    Args:
        model, support, reject, size, precision, progress: As for `predict`.
        scene: A file that rasterio reads, of any size.
        out: A GeoTIFF to write, of classes and confidence on the scene's own pixels.
        tile: A tile's side in the scene's pixels. By default, that of the support's first image.
        stride: The pixels from one tile to the next. By default they do not overlap.
        bands: The scene's, from 1, if they lie in other places than the support's.

    Returns:
        The `classes`, and the grids `labels` and `confidences`, with a cell for each tile.

    Raises:
        InputError: The scene cannot be read, is smaller than a tile, or has no data.

    Example:
        >>> map_scene(model, load_images("labeled"), "scene.tif", "cover.tif", stride=32)
    """
    with open_scene(scene) as scene:
        if out is not None and Path(out).expanduser().resolve() == scene.path(0).resolve():
            raise InputError(f"the map would replace its scene, {out}; choose another name")
        classes, own = support_classes(support := as_image_set(support))
        down, across = _grid(scene, *((tile, tile) if tile is not None else support.tile), stride)
        support, image = alike(model, support, as_image(scene, bands))
        spec = image.input_spec(model, size)
        scene.read(0, spec)  # refuses other bands before the long work
        _compare_ground(scene, across.side, support)
        (known,) = embed_sets(model, support, size=size, precision=precision, progress=progress)
        classifier, unfamiliarity = learn(known, progress), known.unfamiliarity(own)
        labels = np.full((len(down.starts), len(across.starts)), -1, np.int32)
        confidences, strange = np.zeros(labels.shape, np.float32), np.zeros(labels.shape, bool)
        with closing(_windows(model, scene, down, across, spec, precision, progress)) as windows:
            for cells, features, structure in windows:
                confidences[cells], labels[cells] = classifier.best(features)
                strange[cells] = unfamiliarity(features, structure) > LIMIT
        if not (mapped := np.count_nonzero(labels >= 0)):
            raise InputError(f"the scene {scene.names[0]} has nothing but no-data")
        if (share := np.count_nonzero(strange) / mapped) > FEW_STRANGE:
            fate = "they get no class" if reject else "doubt their classes; --reject gives none"
            warn(f"{share:.0%} of the scene's tiles resemble no labeled image, so {fate}")
        labels[strange & reject] = -1
        cover = Cover(classes, labels, confidences, down, across)
        if out is not None:
            write_atomically(Path(out).expanduser(), cover.geotiff(scene))
    return cover


def as_image(scene: Scene, bands: Numbers) -> ImageSet:
    return ImageSet(scene, reading=Reading.parsed(bands, None, None, None))


@torch.no_grad()
def _windows(
    model: nn.Module,
    scene: Scene,
    down: Axis,
    across: Axis,
    spec: models.InputSpec,
    precision: str,
    progress: Progress,
) -> Generator[tuple[tuple[np.ndarray, ...], Tensor, Tensor], None, None]:
    """For each window with data: its tiles' rows and columns, features and `structure_of`."""
    run, remarks = describer(model, precision), Remarks(spec)
    device, total = models.device_of(model), len(down.starts) * len(across.starts)

    def batches(tiles: Tiles) -> Iterator[Tensor]:
        images = chain.from_iterable(tiles.blocks(range(len(tiles.cells)), spec, remarks.note))
        while batch := list(islice(images, batch_size_for(spec, device))):
            x = spec.normalize(torch.from_numpy(np.stack(batch)).to(device)).to(dtype_of(model))
            yield run(x).cpu()
            advance(len(batch))

    with models.evaluating(model), progress_bar("Mapping", total, progress) as advance:
        for tiles in scene.tiles(down, across):
            advance(tiles.blank)
            if tiles.cells:
                rows = join_features(batches(tiles), len(tiles.cells))
                yield tuple(np.transpose(tiles.cells)), rows[:, :-1], rows[:, -1]
    remarks.warn(total)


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
            warn(
                f"a tile of the scene is {side * own:,.0f} m wide, and an image of the support "
                f"{fitting * own:,.0f} m; --tile {max(1, round(fitting))} makes them alike"
            )
