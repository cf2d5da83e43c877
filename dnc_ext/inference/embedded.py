"""Sets of images with their features: what `predict`, `suggest` and `check` start from."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.alike import alike
from dnc_ext.data.image_set import naming_all
from dnc_ext.errors import UnreadableImages
from dnc_ext.inference.encoder import Encoder
from dnc_ext.progress import Progress


class Embedded(NamedTuple):
    images: ImageSet
    features: Tensor  # (N, d) on the CPU, all finite
    structure: Tensor  # (N,), as `structure_of` gives it


def embed_sets(
    encoder: Encoder, *sets: Images, skip_bad: bool = False, progress: Progress = True
) -> list[Embedded]:
    """Each set is read with the bands and the range of the first."""
    return embed_each(encoder, alike(encoder.spec, *map(as_image_set, sets)), skip_bad, progress)


def embed_each(
    encoder: Encoder, sets: Sequence[ImageSet], skip_bad: bool, progress: Progress
) -> list[Embedded]:
    """Each set is read in its own way. One error names the unreadable images of all."""

    def embedded(images: ImageSet) -> Embedded:
        own = encoder.taking(images.input_spec(encoder.spec))
        return Embedded(images, *own.encode(images, progress))

    done = []
    for position, images in enumerate(sets):
        later = [] if skip_bad else sets[position + 1 :]
        try:
            with naming_all(images.input_spec(encoder.spec), *later):
                done.append(embedded(images))
        except UnreadableImages as error:
            if not skip_bad:
                raise
            done.append(embedded(images.without(error.causes)))
    return done
