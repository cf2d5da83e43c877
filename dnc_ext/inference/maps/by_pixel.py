"""A class for each pixel of a scene, from overlapping windows that fade into each other."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.data import ImageSet
from dnc_ext.data.decode.band_options import Numbers, Reading
from dnc_ext.data.decode.ranges import fit_range
from dnc_ext.data.decode.remarks import Facts, Remarks
from dnc_ext.data.listing.source import TRIAL_SIZE
from dnc_ext.data.scenes.canvas import Axis, Canvas
from dnc_ext.data.scenes.scene_set import SceneSet
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath, write_atomically
from dnc_ext.inference.maps.cover import Cover
from dnc_ext.inference.maps.pixel_classifier import PixelClassifier
from dnc_ext.inference.maps.windows import WindowEncoder
from dnc_ext.models import InputSpec
from dnc_ext.progress import Progress, progress_bar

MAX_PIXELS = 10**9  # of a map, which is held in memory at two bytes each


def map_pixels(
    classifier: PixelClassifier,
    scene: StrPath,
    out: StrPath | None = None,
    *,
    bands: Numbers = None,
    colors: Mapping[str, str] | None = None,
    progress: Progress = True,
) -> Cover:
    """Gives each pixel of an image one of the classifier's classes.

    Args:
        classifier: From `fit_pixels`, or from `PixelClassifier.load`.
        scene: Any image, or a file that rasterio reads.
        out: A TIFF to write, of classes and confidence, with the scene's georeferencing.
        bands: The scene's, from 1, if they lie in other places than the labeled scene's.
        colors: For the file, as {"water": "blue"}.
        progress: As for `embed`.

    Returns:
        The `classes`; `labels` (H, W), which are positions in those, or -1 for no-data; and
        `confidences` (H, W).

    Raises:
        InputError: The scene cannot be read, has other bands, or has no data.

    Example:
        >>> map_pixels(classifier, "scene.tif", "cover.tif", colors={"water": "blue"})
    """
    classifier = replace(classifier, legend=classifier.legend.recoloured(colors))
    with SceneSet(scene, Reading.parsed(bands, None, None, None)) as scenes:
        if scenes.is_folder:
            raise InputError(f"map_pixels takes one image at a time, but {scene} is a folder")
        if out is not None and Path(out).expanduser().resolve() == scenes.path(0).resolve():
            raise InputError(f"the map would replace its scene, {out}; choose another name")
        ((canvas, _, cover),) = covers(classifier, scenes, read_alike(classifier, scenes), progress)
        if out is not None:
            write_atomically(Path(out).expanduser(), cover.as_file(canvas))
    return cover


def read_alike(classifier: PixelClassifier, scenes: SceneSet) -> InputSpec:
    """Makes new scenes open as the labeled ones did, and refuses any that cannot."""
    spec, own = classifier.reference.spec, scenes.reading
    # Transparency and a stack's slices are bands only where the labeled scenes' were.
    scenes.reading = replace(Reading.of(spec), bands=own.bands or spec.bands)
    scenes.blank_edges = classifier.blank_edges
    spec = classifier.reference.applied(ImageSet(scenes, reading=own)).input_spec(spec, widen=True)
    if spec.channels != classifier.reference.spec.channels:
        raise InputError(f"the classifier takes three bands, not {spec.channels}")
    require_mappable(scenes, spec)
    return spec


def require_mappable(scenes: SceneSet, spec: InputSpec) -> None:
    """Refuses a bad file before the long work."""
    remarks = Remarks(spec)

    def note(name: str, _: str, facts: Facts) -> None:
        remarks.note(name, facts._replace(width=1, height=1))  # no shape is squeezed here

    for index, name in enumerate(scenes.names):
        canvas = scenes[index]
        if canvas.height * canvas.width > MAX_PIXELS:
            raise InputError(
                f"{canvas.path(0)} has {canvas.width:,}×{canvas.height:,} pixels, past the limit "
                f"of {MAX_PIXELS // 10**6:,} million; map it in parts, with one classifier"
            )
        canvas.read(0, replace(spec, size=TRIAL_SIZE), partial(note, name))
    remarks.warn(len(scenes))


def own_spec(canvas: Canvas, spec: InputSpec) -> InputSpec:
    """Where each image has its own range, that must still be one for all of its windows."""
    if spec.scale != "image" and spec.range:
        return spec
    spec = replace(spec, scale="fitted")
    return replace(spec, range=fit_range(canvas, [0], spec))


def covers(
    classifier: PixelClassifier, scenes: SceneSet, spec: InputSpec, progress: Progress
) -> Iterator[tuple[Canvas, InputSpec, Cover]]:
    """Each scene while it is open, how it was read, and its map."""
    total = sum(count_windows(classifier.windows, scenes))
    with classifier.windows.encoder.running(), progress_bar("Mapping", total, progress) as advance:
        for index in range(len(scenes)):
            canvas = scenes[index]
            cover = _cover(classifier, canvas, own := own_spec(canvas, spec), advance)
            if not scenes.is_folder and cover.labels.max() < 0:
                raise InputError(f"the scene {canvas.names[0]} has nothing but no-data")
            yield canvas, own, cover


def count_windows(windows: WindowEncoder, scenes: SceneSet) -> list[int]:
    axes = (windows.axes(scenes[index]) for index in range(len(scenes)))
    return [len(down) * len(across) for down, across in axes]


@torch.autocast("cpu", enabled=False)
def _cover(
    classifier: PixelClassifier, canvas: Canvas, spec: InputSpec, advance: Callable[[], None]
) -> Cover:
    """The windows come row by row. Each completes the pixels up to where the next ones start, and
    only its share of the others' scores is carried on, to the right and downwards.
    """
    (down, across), layer = classifier.windows.axes(canvas), classifier.layer
    shape, classes = (canvas.height, canvas.width), len(layer.classes)
    labels, percents = np.full(shape, -1, np.int8), np.zeros(shape, np.uint8)
    above, fades = torch.zeros(classes, 0, canvas.width), [*_fades(across, canvas.width)]
    for row, (rows, fade_down) in enumerate(_fades(down, canvas.height)):
        height = rows.stop - rows.start
        below = torch.zeros(classes, len(fade_down) - height, canvas.width)
        left = torch.zeros(classes, len(fade_down), 0)
        for column, (columns, fade_across) in enumerate(fades):
            width, fade = columns.stop - columns.start, fade_down[:, None] * fade_across
            scores = torch.zeros(classes, *fade.shape)
            if window := classifier.windows.read(canvas, spec, down.span(row), across.span(column)):
                own = classifier.features.scores(window, layer.weight)
                if own.shape[1:] != window.known.shape:
                    own = F.interpolate(own[None], window.known.shape, mode="bilinear")[0]
                scores += own[:, : len(fade_down), : len(fade_across)] * fade
            scores[:, :, : left.shape[2]] += left
            scores, left = scores[:, :, :width], scores[:, :, width:]
            scores[:, : above.shape[1]] += above[:, :, columns]
            scores, below[:, :, columns] = scores[:, :height], scores[:, height:]
            if window:
                chances, best = (scores + layer.bias[:, None, None]).softmax(0).max(0)
                known = window.known[:height, :width]
                labels[rows, columns] = best.where(known, -1).numpy()
                percents[rows, columns] = (100 * chances * known).round().byte().numpy()
            advance()
        above = below
    return Cover(classifier.legend, labels, percents, *(Axis.of(side, 1, 1) for side in shape))


def _fades(axis: Axis, length: int) -> Iterator[tuple[slice, Tensor]]:
    """For each window: the pixels that it completes, and the weight of each of its own. A pixel's
    weights add up to 1, and a window's fall to nearly 0 at its rim, where it sees least.
    """
    rim = torch.arange(axis.side) + 0.5
    taper, total = torch.minimum(rim, rim.flip(0)).square(), torch.zeros(length + axis.side)
    for tile in range(len(axis)):
        total[axis.span(tile)] += taper
    starts = axis.starts.tolist()
    for tile, (start, stop) in enumerate(zip(starts, [*starts[1:], length], strict=True)):
        yield slice(start, stop), (taper / total[axis.span(tile)])[: length - start]
