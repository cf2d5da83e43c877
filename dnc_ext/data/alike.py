"""Reading other images as the labeled ones were read, with their bands and their range."""

from dataclasses import replace
from functools import cache, partial

from torch import nn

from dnc_ext.data.decode.band_options import Reading
from dnc_ext.data.decode.levels import warn_of_other_levels
from dnc_ext.data.decode.remarks import warn_of_other_depth
from dnc_ext.data.image_set import ImageSet
from dnc_ext.errors import warn
from dnc_ext.models import InputSpec, input_spec_of

LEVEL_IMAGES = 32  # of the new ones, whose levels are compared with the support's


def alike(model: nn.Module, support: ImageSet, *others: ImageSet) -> list[ImageSet]:
    """The sets with the range that `model` takes `support` with, and its bands unless they have
    their own.

    A flag gives its bands to every set. They are meant for the others alone if those have another
    count, and the support lacks them or has the ones that the model was adapted on.
    """
    given, taken, first = support.reading, input_spec_of(model), support
    flagged = [images for images in others if images.reading.bands == given.bands]
    if flagged and isinstance(bands := given.bands, tuple):
        count, recorded = _count_bands(support, taken), taken.bands
        differ = any(_count_bands(images, taken) != count for images in flagged)
        if differ and (max(bands) > count or (recorded and max(recorded) <= count)):
            first = support.read_by(replace(given, bands=None, rgb=None))
        elif recorded and recorded != bands != given.rgb:
            theirs, ours = (",".join(map(str, each)) for each in (recorded, bands))
            warn(f"the model was adapted on bands {theirs}; reading {ours} in their place")
    spec = first.input_spec(model)
    known_levels = cache(partial(first.survey.levels, spec))

    def like_first(images: ImageSet) -> ImageSet:
        reading = Reading.of(spec, first.reading.rgb)
        own = given if images in flagged else images.reading
        if own.bands and own.bands != first.reading.bands:
            reading = replace(reading, bands=own.bands, rgb=own.rgb)
        reading = replace(reading, frames=own.frames or spec.frames)
        read = images.read_by(replace(reading, tile=None if images is first else first.tile))
        if not spec.range and (own_range := read.input_spec(model).range):
            warn_of_other_depth(own_range)
        if spec.range and images.source is not first.source:
            new = read.survey.levels(read.input_spec(model), LEVEL_IMAGES)
            if len(new):
                warn_of_other_levels(known_levels(), new, spec)
        return read

    return [*map(like_first, (first, *others))]


def _count_bands(images: ImageSet, spec: InputSpec) -> int:
    return images.survey.bands(replace(spec, frames=images.reading.frames or spec.frames))
