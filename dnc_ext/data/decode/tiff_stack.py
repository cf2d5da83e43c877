"""Which pages of a TIFF file are its image, and which of those are bands and which are frames."""

import math
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from dnc_ext.data.decode.raster import Request

# For these kinds, tifffile would put together one series from all the files of an experiment.
OWN_PAGES: dict[str, Any] = {"is_ome": False, "is_mmstack": False, "is_ndtiff": False}
BAND_AXES, UNNAMED_AXES = "CSE", "IQ"  # channels, samples and wavelengths; pages, and anything
PREVIEW_AREA = 1 / 4  # a page of at most this much of another's area is a preview, tagged or not
# By the tag Orientation, the axes that libtiff flips when it gives colours.
FLIPPED = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


class Stack(NamedTuple):
    page: TiffPage  # whose tags hold for all
    frames: int
    bands: int
    nbytes: int  # that reading one frame takes
    read: Callable[[int], np.ndarray]  # a frame, as (H, W, bands)
    others: int = 0  # the frames of the file's other images, such as further wells


def stack_of(tiff: TiffFile, request: Request) -> Stack:
    if tiff.pages.first.is_ome and (images := _ome_images(tiff)):
        areas = [_area(tiff.pages[int(pages[0, 0])].aspage()) for pages in images]
        main = next(at for at, area in enumerate(areas) if area > PREVIEW_AREA * max(areas))
        others = sum(
            len(pages) for pages, area in zip(images, areas, strict=True) if area == areas[main]
        )
        stack = _paged(tiff.pages, images[main], request)
        return stack._replace(others=others - len(images[main]))
    series = _main_series(tiff)
    page, axes, shape = series.keyframe, series.axes, series.shape
    # Microscopes store each band as a grey page of its own, often without saying so.
    unnamed_are_bands = not request.frames and (page.samplesperpixel == 1 or len(series) == 1)
    in_frame = "YX" + BAND_AXES + UNNAMED_AXES * unnamed_are_bands
    outer = len(axes) - len(page.axes)  # the axes that count pages
    is_paged = len(series) == math.prod(shape[:outer]) and shape[outer:] == page.shape
    of_frames = [at for at, axis in enumerate(axes) if axis not in in_frame]
    if len(series) == 1 and page.samplesperpixel > 1:  # only an axis of slices or times overrules
        of_frames = [at for at in of_frames if axes[at] in "ZT"]
    frames = math.prod(shape[at] for at in of_frames)
    if is_paged and all(at < outer for at in of_frames):
        pages = np.arange(len(series)).reshape(shape[:outer])
        pages = np.moveaxis(pages, of_frames, range(len(of_frames))).reshape(frames, -1)
        return _paged(series, pages, request)
    if not {"Y", "X"} <= set(axes) or (frames == 1 and page.samplesperpixel > 1):
        return _paged(series, np.zeros((1, 1), int), request)

    # The frames are not pages of their own, as in ImageJ's largest files, so all are read.
    order = [*of_frames, axes.index("Y"), axes.index("X")]
    height, width = (shape[at] for at in order[-2:])
    bands = series.size // (frames * height * width)
    if _are_bands(bands, request):
        order, frames, bands = order[-2:], 1, frames * bands

    @cache
    def whole() -> np.ndarray:
        moved = np.moveaxis(series.asarray(), order, range(len(order)))
        return moved.reshape(frames, height, width, bands)

    return Stack(page, frames, bands, series.nbytes, lambda index: whole()[index])


def _paged(pages: Any, grid: np.ndarray, request: Request) -> Stack:
    """`grid` is (frames, pages of a frame), and holds positions in `pages`."""
    page = pages[int(grid[0, 0])].aspage()
    if page.samplesperpixel == 1 and _are_bands(grid.shape[1], request):
        grid = np.sort(grid, axis=None)[None]

    def read(index: int) -> np.ndarray:
        parts = [_samples(pages[at]) for at in grid[index].tolist()]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 2)

    frames, count = grid.shape
    return Stack(page, frames, count * page.samplesperpixel, count * page.nbytes, read)


def _are_bands(bands: int, request: Request) -> bool:
    """Whether to take all frames as bands: ImageJ calls the pages of any plain stack slices."""
    return (
        request.slices_as_bands and not request.frames and (bands == 1 or request.units == "stored")
    )


def _samples(page: Any) -> np.ndarray:
    """(H, W, samples) of a page, or of a frame, which is a page without tags of its own."""
    tags = page.keyframe
    is_converted = tags.compression in tifffile.TIFF.IMAGE_COMPRESSIONS  # as JPEG's decoder does
    if tags.photometric == PHOTOMETRIC.YCBCR and not is_converted:
        import imagecodecs  # large, and few files need it

        (file := page.parent.filehandle).seek(0)
        colours = imagecodecs.tiff_decode(file.read(), index=page.index, asrgb=True)[..., :3]
        return np.flip(colours, FLIPPED.get(tags.tags.valueof("Orientation"), ()))
    moved = np.moveaxis(page.asarray(), [tags.axes.index(axis) for axis in "YX"], (0, 1))
    return moved.reshape(tags.imagelength, tags.imagewidth, -1)


def _main_series(tiff: TiffFile) -> TiffPageSeries:
    """The first that is no preview, and no mask."""
    levels = [level for series in tiff.series for level in series.levels]
    images = [level for level in levels if not level.keyframe.is_mask] or levels
    whole = [level for level in images if not level.keyframe.is_reduced] or images
    largest = max(_area(level.keyframe) for level in whole)
    return next(level for level in whole if _area(level.keyframe) > PREVIEW_AREA * largest)


def _area(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _ome_images(tiff: TiffFile) -> list[np.ndarray]:
    """For each image that has pages in this file, their numbers as (frames, channels).

    Each file of a plate describes the whole plate, and tells by a UUID where each page lies.
    """
    try:
        root = plate = ElementTree.fromstring(tiff.pages.first.description)
        if (pointer := root.find("{*}BinaryOnly")) is not None:  # one file describes them all
            path = Path(tiff.filehandle.dirname, Path(pointer.get("MetadataFile", "")).name)
            is_tiff = path.suffix.lower() not in (".ome", ".xml")
            text = tifffile.tiffcomment(path) if is_tiff else path.read_bytes()
            plate = ElementTree.fromstring(text or "")
    except (ElementTree.ParseError, OSError):  # the pages are then read as any TIFF's are
        return []

    def is_own(uuid: ElementTree.Element | None) -> bool:
        if uuid is None:
            return plate is root
        if "UUID" in root.attrib:
            return uuid.text == root.get("UUID")
        return uuid.get("FileName", "").lower() == tiff.filename.lower()

    images = []
    for pixels in plate.iterfind("{*}Image/{*}Pixels"):
        if not (own := [d for d in pixels.iterfind("{*}TiffData") if is_own(d.find("{*}UUID"))]):
            continue
        axes = pixels.attrib["DimensionOrder"][:1:-1]  # slowest first, and without X and Y
        sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in axes}
        if (channel := pixels.find("{*}Channel")) is not None:
            sizes["C"] = max(1, sizes["C"] // int(channel.get("SamplesPerPixel", 1)))
        shape, frames = tuple(sizes.values()), dict[tuple[int, int], dict[int, int]]()
        for data in own:
            start = np.ravel_multi_index([int(data.get(f"First{a}", 0)) for a in axes], shape)
            page, count = int(data.get("IFD", 0)), data.get("PlaneCount", data.get("NumPlanes"))
            planes = int(count or 0) or (1 if "IFD" in data.attrib else len(tiff.pages))
            for step in range(min(planes, len(tiff.pages) - page, math.prod(shape) - int(start))):
                at = dict(zip(axes, map(int, np.unravel_index(start + step, shape)), strict=True))
                frames.setdefault((at["T"], at["Z"]), {})[at["C"]] = page + step
        rows = [[page for _, page in sorted(frames[key].items())] for key in sorted(frames)]
        if rows:  # a recording that was stopped may lack channels of its last frame
            images.append(np.array([row for row in rows if len(row) == len(rows[0])]))
    return images
