"""The classes of a large scene, tile by tile."""

import logging
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.alike import alike
from dnc_ext.data.decode.band_options import Numbers, Reading
from dnc_ext.data.decode.remarks import Remarks
from dnc_ext.data.scenes.canvas import Axis, Tiles
from dnc_ext.data.scenes.footprint import Footprint
from dnc_ext.data.scenes.ground import pixel_metres
from dnc_ext.data.scenes.scene import Scene, open_scene
from dnc_ext.errors import InputError, warn
from dnc_ext.files import StrPath, write_atomically
from dnc_ext.inference.classifier import Classifier, support_classes
from dnc_ext.inference.embedded import Embedded
from dnc_ext.inference.encoder import Encoded, Encoder
from dnc_ext.inference.familiarity import LIMIT
from dnc_ext.inference.feature_rows import join_each
from dnc_ext.inference.maps.cover import Cover
from dnc_ext.inference.maps.legend import Legend
from dnc_ext.progress import Progress, progress_bar

MAX_TILES = 50_000_000
FEW_STRANGE = 0.25  # of the tiles; a twentieth of the support's own kind would be
SAME_GROUND = 1.5  # the ratio of two pixel sizes up to which things look alike
SAME_SIZE = 0.02  # projections stretch one sensor's pixels by less than this
LEAST_SIDE = 4  # of a tile, in pixels

Sides = tuple[int, int]  # a width and a height, in pixels
Encode = Callable[[Tensor], Encoded]

log = logging.getLogger(__name__)


def map_scene(
    model: nn.Module | Classifier,
    support: Images | None,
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
        model, support, reject, size, precision, progress: As for `predict`. A `Classifier` can take
            the model's place; it brings its own support, size and precision.
        scene: A file that rasterio reads, of any size.
        out: A GeoTIFF to write, of classes and confidence on the scene's own pixels.
        tile: A tile's side in the scene's pixels. By default it covers as much ground as a labeled
            image or, if the files do not tell, has as many pixels as the first.
        stride: The pixels from one tile to the next. By default they do not overlap.
        bands: The scene's, from 1, if they lie in other places than the support's.

    Returns:
        The `classes`, and the grids `labels` and `confidences`, with a cell for each tile.

    Raises:
        InputError: The scene cannot be read, is smaller than a tile, is far coarser than the
            support, or has no data.

    Example:
        >>> map_scene(model, load_images("labeled"), "scene.tif", "cover.tif", stride=32)
    """
    with open_scene(scene) as scene:
        if out is not None and Path(out).expanduser().resolve() == scene.path(0).resolve():
            raise InputError(f"the map would replace its scene, {out}; choose another name")
        for name, value in ("tile", tile), ("stride", stride):
            if value is not None and not (isinstance(value, int) and value > 0):
                raise InputError(f"{name} must be a positive number of pixels, not {value!r}")
        if isinstance(model, Classifier) == (support is not None):
            raise InputError("give a model and its support, or a Classifier and None")
        if isinstance(model, Classifier):
            known, labeled, footprint = model.examples.labels, model.reference.tile, model.footprint
        else:
            assert support is not None
            support_classes(tiles := as_image_set(support))
            known, labeled, footprint = tiles.labeling, tiles.tile, Footprint.of(tiles)
        if known.multi_label:
            raise InputError(
                "a map gives each tile one class, so it takes no multi-label classifier"
            )
        fitting = _same_ground(scene, footprint, labeled)
        down, across = _grid(scene, *(sides := _tile(tile, fitting, labeled)), stride)
        _leave_out_edge(scene, footprint)
        seen = (
            sides if sides == fitting else labeled
        )  # as many pixels as the scene has for an image
        if isinstance(model, Classifier):
            classifier, image = model, model.reference.applied(as_image(scene, bands))
            encoder = model.encoder.taking(image.input_spec(model.encoder.spec))
            scene.read(0, encoder.spec)
            if min(seen) * SAME_GROUND < min(*labeled, encoder.spec.size):
                warn(
                    "the scene is coarser than the labeled images, so the classifier may miss "
                    "their detail; with --support, they are blurred to match"
                )
        else:
            tiles, image = alike(model, tiles, as_image(scene, bands))
            encoder = Encoder(model, image.input_spec(model, size), precision)
            scene.read(0, encoder.spec)  # refuses other bands before the long work
            own = encoder.taking(tiles.input_spec(model, size))
            on_support = _blurred(encoder.encoded, labeled, seen, own.spec.size)
            classifier = Classifier.of(own, _embedded(own, on_support, tiles, progress), progress)
        on_scene = _blurred(encoder.encoded, seen, labeled, encoder.spec.size)
        labels = np.full((len(down.starts), len(across.starts)), -1, np.int32)
        confidences, strange = np.zeros(labels.shape, np.float32), np.zeros(labels.shape, bool)
        with closing(_windows(encoder, on_scene, scene, down, across, progress)) as windows:
            for cells, features, structure in windows:
                confidences[cells], labels[cells] = classifier.layer.best(features)
                strange[cells] = classifier.familiarity(features, structure) > LIMIT
        if not (mapped := np.count_nonzero(labels >= 0)):
            raise InputError(f"the scene {scene.names[0]} has nothing but no-data")
        if (share := np.count_nonzero(strange) / mapped) > FEW_STRANGE:
            fate = "they get no class" if reject else "doubt their classes; --reject gives none"
            warn(f"{share:.0%} of the scene's tiles resemble no labeled image, so {fate}")
        labels[strange & reject] = -1
        cover = Cover(Legend.of(classifier.classes), labels, 100 * confidences, down, across)
        if out is not None:
            write_atomically(Path(out).expanduser(), cover.as_file(scene))
    return cover


def as_image(scene: Scene, bands: Numbers) -> ImageSet:
    return ImageSet(scene, reading=Reading.parsed(bands, None, None, None))


def _windows(
    encoder: Encoder, run: Encode, scene: Scene, down: Axis, across: Axis, progress: Progress
) -> Generator[tuple[tuple[np.ndarray, ...], Tensor, Tensor], None, None]:
    """For each window with data: its tiles' rows and columns, features and `structure_of`."""
    remarks, total = Remarks(spec := encoder.spec), len(down.starts) * len(across.starts)

    def batches(tiles: Tiles) -> Iterator[Tensor]:
        images = chain.from_iterable(tiles.blocks(range(len(tiles.names)), spec, remarks.note))
        while batch := list(islice(images, encoder.batch_size)):
            yield torch.from_numpy(np.stack(batch))
            advance(len(batch))

    with encoder.running(), progress_bar("Mapping", total, progress) as advance:
        for cells, tiles, blank in scene.tiles(down, across):
            advance(blank)
            if cells:
                with closing(encoder.run(batches(tiles), run)) as encoded:
                    features, structure = join_each(encoded, len(cells))
                yield tuple(np.transpose(cells)), features, structure
    remarks.warn(total)


def _grid(scene: Scene, width: int, height: int, stride: int | None) -> tuple[Axis, Axis]:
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


def _leave_out_edge(scene: Scene, footprint: Footprint) -> None:
    """Unless most labeled images have one too: then it is their background, as around cells."""
    if not (scene.edge or footprint.edged) and (edge := scene.blank_edge):
        scene.edge = edge
        log.info(f"The scene's edge of value {edge.fill:g} is taken for no-data")


def _same_ground(scene: Scene, footprint: Footprint, labeled: Sides) -> Sides | None:
    """The scene's pixels that cover as much ground as a labeled image, if the files tell."""
    if footprint.metres is None or (own := pixel_metres(scene.dataset)) is None:
        return None
    sides = np.array(footprint.metres) / own
    if np.allclose(sides, labeled, rtol=SAME_SIZE, atol=0):
        return labeled
    width, height = sides.round().clip(1).astype(int).tolist()
    return width, height


def _tile(given: int | None, fitting: Sides | None, labeled: Sides) -> Sides:
    if fitting is None:
        return labeled if given is None else (given, given)
    covers = "a labeled image covers as much ground as {}×{} of the scene's pixels".format(*fitting)
    if given is not None:
        if not 1 / SAME_GROUND < given / math.sqrt(math.prod(fitting)) < SAME_GROUND:
            warn(f"{covers}, which are the tiles without --tile {given}")
        return given, given
    if min(fitting) < min(LEAST_SIDE, *labeled):
        raise InputError(
            f"{covers}, which is too few to tell a class; label images of the scene's resolution, "
            "or give --tile if the georeferencing is wrong"
        )
    if fitting != labeled:
        log.info(f"Cutting tiles by their size on the ground: {covers}")
    return fitting


def _blurred(run: Encode, own: Sides, other: Sides, size: int) -> Encode:
    """`run` for images of `own` pixels, with no more detail than those of `other` pixels have.
    Or else the classifier would learn, or meet, textures that only one side can show.
    """
    width, height = (min(size, *sides) for sides in zip(own, other, strict=True))
    if (width, height) == (min(size, own[0]), min(size, own[1])):
        return run

    def blurring(x: Tensor) -> Encoded:
        coarse = F.adaptive_avg_pool2d(x, (height, width))
        return run(F.interpolate(coarse, size, mode="bilinear"))

    return blurring


def _embedded(encoder: Encoder, run: Encode, support: ImageSet, progress: Progress) -> Embedded:
    with closing(encoder.over(support, run, progress)) as batches:
        return Embedded(support, *join_each(batches, len(support)))
