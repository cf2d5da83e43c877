"""One scale for a set: each band's black and white, from a sample of its images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dnc_ext.data.decode.raster import Raster, Request
from dnc_ext.data.decode.rendering import WHITE_16, bands_of, is_known
from dnc_ext.data.listing.source import Source
from dnc_ext.errors import InputError
from dnc_ext.models.input_spec import InputSpec, Range

PERCENTILES = 0.5, 99.5
MOST_IMAGES, LEAST_IMAGES, MOST_PIXELS = 256, 32, 2**26  # large images are sampled less
IMAGE_VALUES = 2**15  # taken from each image, over all of its bands
SPOTTED = 90  # the percentile, over images, of their brightest small object
WINDOWED = 10  # the percentile, over files, of their windows' ends that the set's window reaches
FILLED = 1 / 3  # a picture that spans this much of its type's range keeps that range


def fit_range(source: Source, shuffled: Sequence[int], spec: InputSpec) -> tuple[Range, ...] | None:
    """For each channel, or None if most images have 8 bits: one stray file must not change what
    the others mean. No-data and bad files are left out.
    """
    samples, peaks, whites, depths = [], [], set(), []
    windows = []
    for raster, bands in sampled_images(source, shuffled, spec):
        depths.append(bands is not None)
        if raster and bands is not None and not raster.windowed:
            samples.append(sampled_values(raster, bands, spec.channels))
            peaks.append(_peaks(raster, bands, spec.channels))
            whites.add(1 if bands.dtype.kind == "f" else WHITE_16)
            if raster.window:
                windows.append(raster.window)
    if not any(depths) or 2 * sum(depths) < len(depths):
        return None
    if not samples:
        return ((0.0, 1.0),) * spec.channels  # each has its own window
    if 2 * len(windows) >= len(samples):
        return (_common_window(windows),) * spec.channels
    white = float(max(whites))
    ranges = [_percentiles(column) for column in np.concatenate(samples).T]
    # Spots and defects cover too little to count in a percentile, but they are what matters.
    spots = np.percentile(peaks, SPOTTED, axis=0, method="lower").tolist()
    ranges = [(a, top if top - b > b - a else b) for (a, b), top in zip(ranges, spots, strict=True)]
    low, high = np.min(ranges), np.max(ranges)
    is_picture = spec.channels <= 3 and not spec.bands
    if is_picture and 0 <= low <= high - FILLED * white and high <= white:
        return ((0.0, white),) * spec.channels  # so a 16-bit photo gives what its 8-bit copy does
    return tuple((a, b) if a < b else (min(a, 0.0), max(b, white)) for a, b in ranges)


def _common_window(windows: list[Range]) -> Range:
    """It shows what the files' windows do, such as lungs and soft tissue, but for a stray one."""
    blacks, whites = zip(*windows, strict=True)
    black = np.percentile(blacks, WINDOWED, method="lower")
    return float(black), float(np.percentile(whites, 100 - WINDOWED, method="higher"))


def sampled_images(
    source: Source, shuffled: Sequence[int], spec: InputSpec
) -> Iterator[tuple[Raster | None, np.ndarray | None]]:
    """Each with its bands if it is deep. Of a file of 8 bits, only the header is read."""
    pixels = 0
    for count, index in enumerate(shuffled[:MOST_IMAGES], 1):
        request = Request.of(spec, deep_only=True)
        with suppress(InputError), source.opened(index, request) as raster:
            bands = bands_of(raster, spec) if raster and raster.deep else None
            pixels += 0 if bands is None else bands[..., 0].size
            yield raster, bands
        # A Dataset's items are alike, and asking for one may be costly.
        is_enough = count >= LEAST_IMAGES or not (pixels or source.path(index))
        if is_enough and not 0 < pixels <= MOST_PIXELS:
            return


def sampled_values(raster: Raster, bands: np.ndarray, channels: int) -> np.ndarray:
    """(pixels, channels), with NaN for what is not known."""
    area, count = bands.shape[0] * bands.shape[1], IMAGE_VALUES // max(channels, 4)
    chosen = np.random.default_rng(0).integers(area, size=count) if area > count else range(area)
    values = _known(raster, bands, np.divmod(chosen, bands.shape[1]), np.nan)
    return values[:, np.minimum(range(channels), values.shape[1] - 1)]


def _peaks(raster: Raster, bands: np.ndarray, channels: int) -> np.ndarray:
    """(channels,): the highest value that 3×3 pixels all reach, which no hot pixel or line does."""
    height, width = (side // 3 * 3 for side in bands.shape[:2])
    floor = np.full((height // 3, width // 3, bands.shape[2]), np.inf, np.float32)
    for down, across in np.ndindex(3, 3):
        where = np.s_[down:height:3, across:width:3]
        floor = np.minimum(floor, _known(raster, bands, where, -np.inf))
    peaks = floor.max((0, 1), initial=-np.inf)
    return peaks[np.minimum(range(channels), len(peaks) - 1)]


def _known(raster: Raster, bands: np.ndarray, where: tuple[Any, ...], fill: float) -> np.ndarray:
    """The pixels at `where`, with `fill` for no-data and for what is transparent."""
    known = is_known(values := bands[where], raster.nodata)
    if raster.alpha is not None:
        known &= raster.alpha[where][..., None] > 0
    return np.where(known, values, fill)


def _percentiles(values: np.ndarray) -> Range:
    values = values[~np.isnan(values)].astype(np.float64)
    if not values.size:
        return 0.0, 0.0
    # Rounded inwards, so that one hot pixel is left out of the smallest image too.
    low = np.percentile(values, PERCENTILES[0], method="higher")
    high = np.percentile(values, PERCENTILES[1], method="lower")
    return (float(low), float(high)) if low < high else (float(values.min()), float(values.max()))
