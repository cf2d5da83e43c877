"""Whether new deep images lie on their support's scale, or have an offset or gain with no tag."""

from collections.abc import Sequence

import numpy as np

from dnc_ext.data.decode.ranges import sampled_images, sampled_values
from dnc_ext.data.listing.source import Source
from dnc_ext.errors import warn
from dnc_ext.models.input_spec import InputSpec

DARK = 5  # the percentile of an image's values: its shadows depend least on what it shows
MARGIN = 0.1  # of the range


def levels_of(source: Source, shuffled: Sequence[int], spec: InputSpec) -> np.ndarray:
    """(images, channels): the dark level of each of a sample of the deep images."""
    found = []
    for raster, bands in sampled_images(source, shuffled, spec):
        if raster and bands is not None and not raster.windowed:
            values = sampled_values(raster, bands, spec.channels)
            if len(values := values[~np.isnan(values).any(1)]):
                found.append(np.percentile(values, DARK, axis=0))
    return np.reshape(found, (-1, spec.channels))


def warn_of_other_levels(support: np.ndarray, new: np.ndarray, spec: InputSpec) -> None:
    """The new images may all be of one class, so only levels beyond every labeled image count."""
    low, high, usual = support.min(0), support.max(0), np.median(new, 0)
    widths = np.ptp(spec.file_range, axis=1)
    margin = MARGIN * widths + (high - low) / len(support)  # few images miss their kind's extremes
    beyond = (np.maximum(low - usual, usual - high) - margin) / widths
    if beyond[worst := int(beyond.argmax())] > 0:
        band = spec.file_bands[min(worst, len(spec.file_bands) - 1)]
        warn(
            f"the images' levels differ from the support's: their dark parts lie near "
            f"{usual[worst]:.5g} in band {band}, and the support's from {low[worst]:.5g} to "
            f"{high[worst]:.5g}; if they have another offset or gain, tag it or remove it"
        )
