"""From an image's values to the pixels that an `InputSpec` asks for."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageOps

from dnc_ext.data.decode.raster import Raster
from dnc_ext.errors import InputError
from dnc_ext.models.input_spec import DEEP_WHITE, InputSpec, Range

WHITE_16 = 65535
NODATA_ROUNDING = 1e-5  # the tag is text, and often has six digits: -3.40282e+38

Crop = Callable[[Image.Image], Image.Image]
Sides = Callable[[int, int], tuple[int, int]]  # from an upright width and height to those wanted


def render(
    raster: Raster, spec: InputSpec, crop: Crop, sides: Sides | None = None
) -> tuple[np.ndarray, float]:
    """(size, size, channels) or with other `sides`, upright, and the share of the values that lay
    outside the range."""

    def shaped(plane: Image.Image) -> np.ndarray:
        if raster.orientation != 1:
            plane.getexif()[ExifTags.Base.Orientation] = raster.orientation
            plane = ImageOps.exif_transpose(plane)
        plane = crop(plane)
        wanted = sides(*plane.size) if sides else (spec.size, spec.size)
        return np.asarray(plane.resize(wanted, Image.Resampling.BILINEAR))

    if isinstance(raster.samples, Image.Image) and spec.format == 1:
        return shaped(on_white(raster.samples)), 0
    samples = bands_of(raster, spec)
    as_stored = raster.alpha is None and not (raster.deep or raster.inverted or spec.range)
    if as_stored and spec.channels == 3 and samples.shape[2] != 2:  # as fast as a JPEG
        picture = Image.fromarray(samples if samples.shape[2] == 3 else samples[..., 0])
        return shaped(on_white(picture)), 0
    ranges = _ranges(raster, samples, spec)
    white, outside = DEEP_WHITE if spec.range else 255, list[float]()

    @cache  # a grey image's channels are one
    def channel(band: int, span: Range) -> np.ndarray:
        if band == samples.shape[2]:  # the blue of two bands
            return np.zeros(channel(0, ranges[0]).shape, np.uint8)
        levels = _levels(samples[..., band], span, white, raster.nodata if raster.deep else None)
        known = levels.size - int(np.count_nonzero(np.isnan(levels)))
        outside.append(np.count_nonzero((levels < -1) | (levels > white + 1)) / max(known, 1))
        levels = _composed(np.nan_to_num(levels, copy=False), raster, white)
        return shaped(Image.fromarray(levels.astype(np.float32 if spec.range else np.uint8)))

    bands = [0] * spec.channels if samples.shape[2] == 1 else range(spec.channels)
    pixels = np.stack(list(map(channel, bands, ranges)), 2)
    return pixels.round().astype(np.int16) if spec.range else pixels, float(np.mean(outside))


def has_own_windows(spec: InputSpec) -> bool:
    """Whether each image of its set had a window, so that the range says nothing of values."""
    return spec.scale == "fitted" and set(spec.range or ()) == {(0, 1)}


def count_bands(raster: Raster) -> int:
    if isinstance(samples := raster.samples, Image.Image):
        return 4 if samples.mode in ("RGBA", "CMYK") else 3
    return samples.shape[2]


def bands_of(raster: Raster, spec: InputSpec) -> np.ndarray:
    """(H, W, bands): one for each channel or, for three channels, maybe one or two."""
    samples = raster.samples
    if isinstance(samples, Image.Image):
        if not spec.bands:
            samples = on_white(samples).convert("L" if spec.channels == 1 else "RGB")
        elif samples.mode not in ("RGB", "RGBA", "CMYK"):
            samples = samples.convert("RGB")
        samples = np.atleast_3d(np.asarray(samples))
    count = samples.shape[2]
    if spec.bands:
        if max(spec.bands) > count:
            raise InputError(f"it has {count} bands, so no band {max(spec.bands)}; see --bands")
        whole = spec.bands == tuple(range(1, count + 1))
        return samples if whole else samples[..., [band - 1 for band in spec.bands]]
    if count != spec.channels and not count < 3 == spec.channels:
        remedy = "three, as in --bands 4,3,2, or give --bands all --rgb 4,3,2"
        if spec.channels != 3:
            remedy = f"the {spec.channels} that the model takes, with --bands"
        raise InputError(f"it has {count} bands or slices; choose {remedy}")
    return samples


def in_physical_units(raster: Raster) -> Raster:
    """With its scales and offsets applied, as floats. No-data is NaN."""
    if not raster.scaled:
        return raster
    stored = np.asarray(raster.samples)
    values = np.full(stored.shape, np.nan, np.result_type(stored.dtype, np.float32))
    for band in range(stored.shape[2]):
        plane, scale, offset = stored[..., band], raster.scales[band], raster.offsets[band]
        known = is_known(plane, raster.nodata)
        values[known, band] = plane[known] * np.float64(scale) + offset
    return replace(raster, samples=values, nodata=None, scales=(), offsets=())


def is_known(samples: np.ndarray, nodata: float | None) -> np.ndarray:
    return np.isfinite(samples) & (~_is_nodata(samples, nodata) if nodata is not None else True)


def _is_nodata(samples: np.ndarray, nodata: float) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):  # a tag may hold more than the type can
        if samples.dtype.kind != "f":
            return samples == nodata
        ends = nodata * (1 - NODATA_ROUNDING), nodata * (1 + NODATA_ROUNDING)
        return (samples >= min(ends)) & (samples <= max(ends))


def stretched_bytes(samples: np.ndarray) -> np.ndarray:
    span = (0, 255) if samples.dtype == np.uint8 else _own_range(samples, None)
    return np.nan_to_num(_levels(samples, span, 255)).clip(0, 255).round().astype(np.uint8)


def _ranges(raster: Raster, samples: np.ndarray, spec: InputSpec) -> tuple[Range, ...]:
    if raster.medical and has_own_windows(spec):
        return (raster.window or _own_range(samples, None),) * spec.channels
    # A fitted range leaves alone what already says what black and white are.
    if spec.range and not raster.windowed and (raster.deep or spec.scale == "given"):
        return spec.range
    if raster.windowed or not raster.deep:
        return ((0, 1 if raster.windowed else 255),) * spec.channels
    return (_own_range(samples, raster.nodata),) * spec.channels


def _own_range(samples: np.ndarray, nodata: float | None) -> Range:
    """The scale "image": the type's own range if the image uses it, or else its extremes."""
    known = (band[is_known(band, nodata)] for band in np.moveaxis(samples, 2, 0))
    ends = [float(end) for part in known if part.size for end in (part.min(), part.max())]
    low, high = min(ends, default=0), max(ends, default=0)
    white = 1 if samples.dtype.kind == "f" else WHITE_16
    # Sensors of 8 to 14 bits fill at most a quarter of 16, and would come out nearly black.
    fits = low >= 0 and high <= white and (white == 1 or high > white / 4)
    return (0, white) if fits or low == high else (low, high)


def _levels(values: np.ndarray, span: Range, white: int, nodata: float | None = None) -> np.ndarray:
    """As floats on which `span` is 0 to `white`. No-data is NaN."""
    with np.errstate(over="ignore"):
        levels = np.subtract(values, span[0], dtype=np.result_type(values.dtype, np.float32))
        levels *= white / (span[1] - span[0])
        if nodata is not None:
            levels[_is_nodata(values, nodata)] = np.nan
    return levels


def _composed(levels: np.ndarray, raster: Raster, white: int) -> np.ndarray:
    """Whole levels from 0 to `white`, with any transparency laid on white."""
    levels.clip(0, white, out=levels).round(out=levels)
    if (alpha := raster.alpha) is not None:
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        cover = np.nan_to_num(_levels(alpha, (0, opaque), 255)).clip(0, 255).round() / 255
        kept = levels if raster.premultiplied else levels * cover
        levels = (kept + white * (1 - cover)).clip(0, white).round()
    return white - levels if raster.inverted else levels


def on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white
