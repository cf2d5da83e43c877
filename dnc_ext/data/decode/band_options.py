"""What a user says about a set's bands and values, and what that means for a given model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal, cast, get_args

from dnc_ext.errors import InputError, require_one_of, warn
from dnc_ext.models.input_spec import Frames, InputSpec, Range, Scale, Units

MAX_BANDS = 256

Numbers = str | Sequence[Any] | None


@dataclass(frozen=True)
class Reading:
    """Whatever is None is left to the model's `InputSpec`."""

    bands: tuple[int, ...] | Literal["all"] | None = None
    rgb: tuple[int, ...] | None = None
    range: tuple[Range, ...] | None = None  # one for all bands, or one for each
    scale: Scale | None = None
    tile: tuple[int, int] | None = None  # the width and height of the support's images
    frames: Frames | None = None
    units: Units | None = None

    @classmethod
    def parsed(cls, bands: Numbers, rgb: Numbers, range: Numbers, window: Numbers) -> "Reading":
        """From the arguments of `load_images`."""
        if range is not None and window is not None:
            raise InputError("--range and --window both say what is black and white; give one")
        colours = None if rgb is None else _bands(rgb, "--rgb")
        if colours and not len(set(colours)) == len(colours) == 3:
            raise InputError(f"--rgb takes three different bands, as in 4,3,2, not {rgb!r}")
        reading = cls(colours, colours)
        if bands is not None:
            is_all = isinstance(bands, str) and bands == "all"
            reading = cls("all" if is_all else _bands(bands, "--bands"), colours)
        if isinstance(range, str) and range == "image":
            return replace(reading, scale="image")
        if window is not None:  # DICOM's linear function
            pairs = _pairs(window, "--window", "CENTRE:WIDTH, as in 40:400", lambda _, w: w > 1)
            spans = tuple((centre - width / 2, centre + width / 2 - 1) for centre, width in pairs)
            return replace(reading, range=spans, scale="given")
        if range is not None:
            spans = _pairs(range, "--range", "LOW:HIGH, as in 0:4095, or image", float.__lt__)
            return replace(reading, range=spans, scale="given")
        return reading

    def with_frames(self, frames: str | None) -> "Reading":
        if frames is not None:
            require_one_of("frames", frames, get_args(Frames))
        return replace(self, frames=cast(Frames | None, frames))

    @classmethod
    def of(cls, spec: InputSpec, shown: tuple[int, ...] | None = None) -> "Reading":
        """`shown` has the bands for a picture, if the model has many and no colours of its own."""
        bands, rgb = spec.bands, spec.rgb().bands if spec.visible else None
        if not rgb and len(read := spec.file_bands) > 3:
            rgb = shown if shown and set(shown) <= set(read) else read[:3]
        takes_all = not bands and spec.channels not in (1, 3)
        reading = cls("all" if takes_all else bands, rgb, spec.range, spec.scale)
        return replace(reading, frames=spec.frames, units=spec.units)

    def applied(self, spec: InputSpec, count_bands: Callable[[InputSpec], int]) -> InputSpec:
        """A model's `spec` with these bands and values. It has more channels if an RGB model is
        given more bands.
        """
        spec = replace(spec, frames=self.frames or spec.frames, units=self.units or spec.units)
        bands = self.bands
        if bands and bands == self.rgb and spec.visible:  # --rgb alone, as the model was adapted
            bands = spec.bands
        if bands == "all":
            if (count := count_bands(spec)) > MAX_BANDS:
                raise InputError(f"the images have {count} bands, past the limit of {MAX_BANDS}")
            bands = tuple(range(1, count + 1)) if count > 1 or self.rgb else None
            spec = replace(spec, bands=None)
        if bands:
            spec = self._with_bands(spec, bands)
        if self.scale in (None, "fitted") and not self.range:
            return spec
        if spans := self.range:
            if len(spans) not in (1, spec.channels, len(spec.bands or ())):
                raise InputError(f"--range has {len(spans)} ranges, for {spec.channels} bands")
            spans += spans[-1:] * (spec.channels - len(spans))
        return replace(spec, range=spans, scale=self.scale or "fitted")

    def _with_bands(self, spec: InputSpec, bands: tuple[int, ...]) -> InputSpec:
        if missing := set(self.rgb or ()) - set(bands):
            raise InputError(f"--rgb names band {min(missing)}, which is not among the bands read")
        visible = tuple(map(bands.index, self.rgb)) if self.rgb else None
        if spec.channels != 3:
            if len(bands) != spec.channels:
                raise InputError(f"the model takes {spec.channels} bands, not {len(bands)}")
            if visible and spec.visible and visible != spec.visible:
                theirs = ",".join(str(bands[i]) for i in spec.visible)
                raise InputError(f"the model was adapted with --rgb {theirs}")
            return replace(spec, bands=bands)
        if len(bands) <= 3:
            return replace(spec, bands=self.rgb or bands)
        if not visible and self.bands == "all" and len(bands) > 4:
            warn("taking bands 1, 2 and 3 for red, green and blue; --rgb names others")
        visible = visible or (0, 1, 2)

        def spread(values: tuple[float, ...]) -> tuple[float, ...]:
            own = dict(zip(visible, values, strict=True))
            return tuple(own.get(channel, fmean(values)) for channel in range(len(bands)))

        scale: Scale = "image" if spec.scale == "image" else "fitted"
        mean, std = spread(spec.mean), spread(spec.std)
        return replace(
            spec, mean=mean, std=std, bands=bands, visible=visible, range=None, scale=scale
        )


def _bands(given: Any, flag: str) -> tuple[int, ...]:
    try:
        bands = tuple(
            int(str(band)) for band in (given.split(",") if isinstance(given, str) else given)
        )
    except (TypeError, ValueError):
        bands = ()
    if not bands or min(bands) < 1:
        also = ', or "all"' * (flag == "--bands")
        raise InputError(f"{flag} takes band numbers from 1, as in 4,3,2{also}, not {given!r}")
    if len(bands) > MAX_BANDS:
        raise InputError(f"{flag} has {len(bands)} bands, past the limit of {MAX_BANDS}")
    return bands


def _pairs(
    given: Any, flag: str, form: str, holds: Callable[[float, float], bool]
) -> tuple[Range, ...]:
    """From "A:B,C:D", (A, B) or [(A, B), (C, D)]."""
    try:
        if isinstance(given, str):
            parts = [part.split(":") for part in given.split(",")]
        else:
            parts = given if hasattr(given[0], "__len__") else [given]
        pairs = tuple((float(first), float(second)) for first, second in parts)
        if all(math.isfinite(a + b) and holds(a, b) for a, b in pairs):
            return pairs
    except (IndexError, TypeError, ValueError):
        pass
    raise InputError(f"{flag} takes {form}, not {given!r}")
