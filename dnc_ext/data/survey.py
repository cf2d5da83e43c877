"""What a sample of a set's files shows: its range of values, its bands, and an image's size."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.decode.levels import levels_of
from dnc_ext.data.decode.ranges import fit_range
from dnc_ext.data.decode.raster import Raster, Request
from dnc_ext.data.decode.rendering import count_bands
from dnc_ext.data.listing.source import Source
from dnc_ext.data.splitting import shuffled
from dnc_ext.errors import InputError
from dnc_ext.models.input_spec import IMAGENET, Frames, InputSpec, Range, Units

FIRST_FEW = 16


class Survey:
    """Opens files only when it is asked, and keeps each answer."""

    def __init__(self, source: Source, indices: Sequence[int]) -> None:
        self._source, self._indices = source, indices
        self.pile: Survey | None = None  # of a table's images: their folder, which sets the range
        self._ranges: dict[Hashable, tuple[Range, ...] | None] = {}
        self._band_counts: dict[Hashable, int] = {}
        self._levels: dict[Hashable, np.ndarray] = {}

    def input_spec(self, own: InputSpec, reading: Reading, widen: bool = False) -> InputSpec:
        """A model's `own` input, with the bands and the range of the `reading` or of the files."""
        spec = reading.applied(own, self.bands)
        return self.fitted(spec if widen or own.channels > 3 else spec.rgb())

    def as_it_is(self, reading: Reading) -> InputSpec:
        """With every band that is read, and no range of our own."""
        return reading.applied(IMAGENET, self.bands)

    def shown(self, reading: Reading) -> InputSpec:
        """As a person would view the images."""
        return self.fitted(self.as_it_is(reading).rgb())

    def fitted(self, spec: InputSpec) -> InputSpec:
        """With a range fitted to the files, if they are deep and `spec` has none."""
        if spec.range or spec.scale == "image":
            return spec
        if (key := (spec.bands, spec.channels, spec.frames, spec.units)) not in self._ranges:
            own = fit_range(self._source, shuffled(self._indices), spec)
            self._ranges[key] = (own and self.pile and self.pile.fitted(spec).range) or own
        return replace(spec, range=self._ranges[key])

    def bands(self, spec: InputSpec) -> int:
        if (key := (spec.frames, spec.units)) not in self._band_counts:
            self._band_counts[key] = count_bands(self._first(*key))
        return self._band_counts[key]

    def levels(self, spec: InputSpec, most: int | None = None) -> np.ndarray:
        """(images, channels): the dark level of each of a sample of the deep images."""
        if (key := (spec.bands, spec.channels, spec.frames, spec.units, most)) not in self._levels:
            self._levels[key] = levels_of(self._source, shuffled(self._indices)[:most], spec)
        return self._levels[key]

    @cached_property
    def tile(self) -> tuple[int, int]:
        return self._first().size

    def _first(self, frames: Frames | None = "first", units: Units = "physical") -> Raster:
        """Of the images that can be read. If the first few cannot, the last one's error."""
        *others, last = self._indices[:FIRST_FEW]
        request = partial(Request, least=1, as_bands=True, raw=True, slices_as_bands=True)
        request = partial(request, frames=frames and "first", units=units)
        for index in others:
            with suppress(InputError), self._source.opened(index, request()) as raster:
                return cast(Raster, raster)
        with self._source.opened(last, request()) as raster:
            return cast(Raster, raster)
