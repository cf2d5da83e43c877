"""Reading other images as the labeled ones were read, with their bands and their range."""

from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.decode.levels import warn_of_other_levels
from dnc_ext.data.decode.remarks import warn_of_other_depth
from dnc_ext.data.image_set import ImageSet
from dnc_ext.errors import warn
from dnc_ext.models import InputSpec, input_spec_of

LEVEL_IMAGES = 32  # of the new ones, whose levels are compared with the support's


@dataclass(frozen=True, eq=False)
class Reference:
    """How labeled images were read, and what they were like: all that others need of them."""

    spec: InputSpec
    rgb: tuple[int, ...] | None  # the bands that show them to a person, if the user named any
    tile: tuple[int, int]  # their width and height
    levels: np.ndarray  # (images, channels): their dark levels, if they are deep

    @classmethod
    def of(cls, support: ImageSet, spec: InputSpec, with_levels: bool = True) -> "Reference":
        is_deep = spec.range and with_levels
        levels = support.survey.levels(spec) if is_deep else np.zeros((0, spec.channels))
        return cls(spec, support.reading.rgb, support.tile, levels)

    def applied(self, images: ImageSet) -> ImageSet:
        """The `images`, read in the same way. It warns if their values lie on another scale."""
        read = images.read_by(_like(self.spec, self.rgb, images.reading, self.tile))
        spec = read.input_spec(self.spec)
        if images.reading.scale:  # the user has said what their values mean
            return read
        if spec.range and not self.spec.range:
            warn_of_other_depth(spec.range)
        if len(self.levels) and len(new := read.survey.levels(spec, LEVEL_IMAGES)):
            warn_of_other_levels(self.levels, new, self.spec)
        return read


def alike(model: nn.Module | InputSpec, support: ImageSet, *others: ImageSet) -> list[ImageSet]:
    """The sets with the range that `model` takes `support` with, and its bands unless they have
    their own.

    A flag gives its bands to every set. They are meant for the others alone if those have another
    count, and the support lacks them or has the ones that the model was adapted on.
    """
    taken = model if isinstance(model, InputSpec) else input_spec_of(model)
    given, first = support.reading, support
    flagged = [images for images in others if images.reading.bands == given.bands]
    if flagged and isinstance(bands := given.bands, tuple):
        count, recorded = _count_bands(support, taken), taken.bands
        differ = any(_count_bands(images, taken) != count for images in flagged)
        if differ and (max(bands) > count or (recorded and max(recorded) <= count)):
            first = support.read_by(replace(given, bands=None, rgb=None))
        elif recorded and recorded != bands != given.rgb:
            theirs, ours = (",".join(map(str, each)) for each in (recorded, bands))
            warn(f"the model was adapted on bands {theirs}; reading {ours} in their place")
    spec = first.input_spec(taken)

    def like_first(images: ImageSet) -> ImageSet:
        own = given if images in flagged else images.reading
        bands = None if own.bands == first.reading.bands else own.bands
        own = Reading(bands, own.rgb, frames=own.frames)
        if images is first:
            return images.read_by(_like(spec, first.reading.rgb, own, None))
        is_new = images.source is not first.source
        return Reference.of(first, spec, with_levels=is_new).applied(images.read_by(own))

    return [*map(like_first, (first, *others))]


def _like(
    spec: InputSpec, rgb: tuple[int, ...] | None, own: Reading, tile: tuple[int, int] | None
) -> Reading:
    """The reading of `spec`, but with any bands, range and frames of its `own`."""
    reading = replace(Reading.of(spec, rgb), frames=own.frames or spec.frames, tile=tile)
    if own.scale:
        reading = replace(reading, range=own.range, scale=own.scale)
    return replace(reading, bands=own.bands, rgb=own.rgb) if own.bands else reading


def _count_bands(images: ImageSet, spec: InputSpec) -> int:
    return images.survey.bands(replace(spec, frames=images.reading.frames or spec.frames))
