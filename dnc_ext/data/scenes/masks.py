"""Labels as masks: images of the same size, in which a number or a colour stands for a class."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

import numpy as np
import tifffile
from PIL import Image

from dnc_ext.data.decode.raster import Raster, Request
from dnc_ext.data.listing.folder import image_names
from dnc_ext.data.scenes.canvas import Canvas
from dnc_ext.data.scenes.labeled_pixels import (
    CLASS_PIXELS,
    MAX_CLASSES,
    LabeledPixels,
    quota,
    require_count,
)
from dnc_ext.data.scenes.picture import decoded, is_picture, upright
from dnc_ext.data.scenes.scene import Scene, open_scene
from dnc_ext.data.scenes.scene_set import SceneSet
from dnc_ext.errors import InputError, listed

ENDING = re.compile(r"[ _.-]+(masks?|labels?|seg|segmentation|gt)$", re.IGNORECASE)
COLOUR = 1 << 40  # added to 0xRRGGBB, so that no number is taken for a colour
GAP = -1  # no-data, transparent, or negative
STRIP_PIXELS = 2**21
FEW_IMAGES, BLOCKS, LEAST_BLOCK = 5, 8, 64  # fewer images are held out in 8 × 8 blocks each

log = logging.getLogger(__name__)


def read_masks(
    path: Path, scenes: SceneSet, classes: Mapping[int | str, str] | None
) -> LabeledPixels:
    """`classes` names the values. Those that it lacks are unlabeled."""
    named = None if classes is None else {_code(key): name for key, name in classes.items()}
    masks, rng = paired(path, scenes), np.random.default_rng(0)
    counts = Counter[int]()
    drawn: dict[int, np.ndarray] = {}  # for each value (n, 5): a random key, the place and the unit
    for image, mask in masks.items():
        canvas = scenes[image]
        block = max(LEAST_BLOCK, math.ceil(max(canvas.height, canvas.width) / BLOCKS))
        for top, strip in _strips(mask, canvas):
            present = {*np.unique(strip).tolist()} - {GAP}
            if named is None and len(present | counts.keys()) > MAX_CLASSES + 1:
                raise InputError(
                    f"the masks have over {MAX_CLASSES} values by {mask}. A value must stand for "
                    "a class, not for one object; JPEG and soft brushes add values too"
                )
            for code in sorted(present if named is None else present & named.keys()):
                pixels = np.flatnonzero(strip == code)
                counts[code] += len(pixels)
                # The least of so many random keys, which lie about 1 / len(pixels) apart.
                keys = rng.exponential(1 / len(pixels), min(len(pixels), CLASS_PIXELS)).cumsum()
                rows, columns = np.divmod(rng.choice(pixels, len(keys), False), canvas.width)
                rows += top
                part = (rows // block * BLOCKS + columns // block) * (len(masks) < FEW_IMAGES)
                new = np.column_stack([keys, 0 * keys + image, rows, columns, part])
                both = np.concatenate([drawn.get(code, new[:0]), new])
                drawn[code] = both[both[:, 0].argsort()[:CLASS_PIXELS]]
    if named is None:
        named = {code: _text(code) for code in _labeled(counts)}
    elif absent := [f"{_text(code)}={name}" for code, name in named.items() if code not in counts]:
        raise InputError(f"--classes has {listed(absent)}, but {path} has no such pixel")
    first = {named[code]: code for code in sorted(named, reverse=True)}
    names = sorted(first, key=first.__getitem__)
    require_count(names, str(path), "; --classes names each value, as in 0=ground,1=cell")
    parts = []
    for name in names:
        own = np.concatenate([drawn[code] for code in named if named[code] == name])
        parts.append(own[own[:, 0].argsort()[: quota(len(names))], 1:].astype(int))
    labels, found = np.repeat(range(len(names)), [*map(len, parts)]), np.concatenate(parts)
    is_coloured = max(named) >= COLOUR
    return LabeledPixels(
        names,
        labels,
        places=found[:, :3],
        units=found[:, 0] * BLOCKS**2 + found[:, 3],
        unit="place" if len(masks) < FEW_IMAGES else "image",
        values=None if is_coloured else [first[name] for name in names],
        colours={name: _text(first[name]) for name in names} if is_coloured else None,
    )


def paired(path: Path, scenes: SceneSet) -> dict[int, Path]:
    """Each labeled image's mask, which has its name, with any suffix and maybe an `ENDING`."""
    if path.is_file() and len(scenes) == 1:
        scenes.leave_out([path])
        return {0: path}
    names = [path.name] if path.is_file() else image_names(path)
    root = path.parent if path.is_file() else path
    if root.resolve() == scenes.root.resolve():
        names = [name for name in names if ENDING.search(_stem(name))]
    if not names:
        raise InputError(f"there are no masks in {path}; among the images, they end in _mask")
    scenes.leave_out([root / name for name in names])
    images: dict[str, list[int]] = {}
    for index, name in enumerate(scenes.names):
        for key in {name, _stem(name)}:
            images.setdefault(key, []).append(index)
    masks: dict[int, Path] = {}
    for name in names:
        found = images.get(_stem(name)) or images.get(ENDING.sub("", _stem(name)), [])
        if not found and scenes.is_folder:
            raise InputError(f"the mask {root / name} has no image of its name in {scenes.root}")
        if len(found) > 1:
            raise InputError(f"the mask {root / name} fits {listed([*map(scenes.where, found)])}")
        if found and (other := masks.setdefault(found[0], root / name)) != root / name:
            raise InputError(f"{scenes.path(found[0])} has two masks, {other} and {root / name}")
    if not masks:
        raise InputError(f"no mask in {path} has the name of {scenes.names[0]}")
    return masks


def _stem(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(""))


def _labeled(counts: Counter[int]) -> list[int]:
    """ilastik and napari leave 0 where nothing is drawn, but in a whole mask it is a class."""
    blank = next((code for code in (0, COLOUR) if code in counts), None)
    if blank is None:
        return sorted(counts)
    if len(counts) > 2 and 2 * counts[blank] > counts.total():
        log.info("Taking the masks' 0 for unlabeled; to make it a class, name it in --classes")
        return sorted(counts.keys() - {blank})
    log.info("Taking the masks' 0 for a class; to leave it out, name the others in --classes")
    return sorted(counts)


def _code(key: int | str) -> int:
    if re.fullmatch("#[0-9a-fA-F]{6}", text := str(key)):
        return COLOUR + int(text[1:], 16)
    if not text.isdecimal():
        raise InputError(f"a mask's value is a whole number or a colour like #0000ff, not {key!r}")
    return int(text)


def _text(code: int) -> str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else str(code)


def _strips(path: Path, canvas: Canvas) -> Iterator[tuple[int, np.ndarray]]:
    """The first row and the codes (h, W) of each strip, on the pixels of the `canvas`."""
    step = max(1, STRIP_PIXELS // canvas.width)
    spans = [slice(y, min(y + step, canvas.height)) for y in range(0, canvas.height, step)]
    if is_picture(path):
        samples, known = _decoded(path)
        _require_size(path, known.shape, canvas)
        is_grey = _is_grey(samples)
        for rows in spans:
            yield rows.start, _codes(path, samples[rows], known[rows], is_grey)
        return
    with ExitStack() as stack:
        mask = stack.enter_context(open_scene(path))
        dataset, is_grey = mask.dataset, mask.dataset.count < 3 or _is_grey(mask.overview[0])
        bands = [1] if is_grey else [1, 2, 3]
        if isinstance(canvas, Scene) and dataset.crs and canvas.dataset.crs:
            from rasterio.vrt import WarpedVRT

            grid = {key: getattr(canvas.dataset, key) for key in ("crs", "transform")}
            # Without alpha, what the mask does not cover would be 0.
            alpha = not {"alpha", "nodata"} & {flag.name for flag in dataset.mask_flag_enums[0]}
            size = {"width": canvas.width, "height": canvas.height}
            dataset = stack.enter_context(WarpedVRT(dataset, add_alpha=alpha, **grid, **size))
        else:
            alpha = False
            _require_size(path, dataset.shape, canvas)
        covered = False
        for rows in spans:
            window = (rows.start, rows.stop), (0, canvas.width)
            samples = dataset.read(bands, window=window).transpose(1, 2, 0)
            if alpha:
                known = dataset.read(dataset.count, window=window) > 0
            else:
                known = dataset.read_masks(bands, window=window).any(0)
            covered |= known.any()
            yield rows.start, _codes(path, samples, known, is_grey)
        if not covered and isinstance(canvas, Scene):
            raise InputError(
                f"the mask {path} has no data on the scene. It is in {mask.dataset.crs}, and "
                f"{canvas.names[0]} is in {canvas.dataset.crs}"
            )


def _decoded(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """(H, W, bands), and where it is not transparent. A palette's indices are the values."""
    raster = decoded(path, Request(units="stored"))
    if path.suffix.lower() in (".tif", ".tiff"):
        with tifffile.TiffFile(path) as file:
            if (page := file.pages.first).photometric == tifffile.PHOTOMETRIC.PALETTE:
                raster = Raster(np.atleast_3d(page.asarray()), frames=len(file.series[0]))
    samples, alpha = raster.samples, raster.alpha
    if isinstance(samples, Image.Image):
        if samples.has_transparency_data:
            alpha = np.asarray(samples.convert("RGBA").getchannel("A"))
        is_plain = samples.mode in ("P", "L", "1")
        samples = np.atleast_3d(np.asarray(samples if is_plain else samples.convert("RGB")))
    if raster.frames > 1 or samples.shape[2] not in (1, 3):
        raise InputError(f"the mask {path} must be one image of numbers or of colours, not a stack")
    known = np.ones(samples.shape[:2], bool) if alpha is None else alpha > 0
    return upright(samples, raster.orientation), upright(known, raster.orientation)


def _is_grey(samples: np.ndarray) -> bool:
    return bool((samples[..., :3] == samples[..., :1]).all())


def _codes(path: Path, samples: np.ndarray, known: np.ndarray, is_grey: bool) -> np.ndarray:
    if samples.dtype.kind == "f":
        known = known & np.isfinite(samples).all(2)
        samples = np.where(known[..., None], samples, 0).clip(min=GAP)
        if (samples % 1).any():
            raise InputError(f"the mask {path} has fractions, but a class is a whole number")
    values = samples.astype(np.int64)
    codes = values[..., 0] if is_grey else COLOUR + values @ np.array([1 << 16, 1 << 8, 1])
    return np.where(known & (codes >= 0), codes, GAP)


def _require_size(path: Path, shape: tuple[int, ...], canvas: Canvas) -> None:
    if tuple(shape) != (canvas.height, canvas.width):
        raise InputError(
            f"the mask {path} has {shape[1]}×{shape[0]} pixels, but {canvas.path(0)} has "
            f"{canvas.width}×{canvas.height}"
        )
