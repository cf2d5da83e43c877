"""Sets of images with their features: what `predict`, `suggest` and `check` start from."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.alike import alike
from dnc_ext.data.image_set import naming_all
from dnc_ext.errors import UnreadableImages
from dnc_ext.files import StrPath
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.familiarity import fit_unfamiliarity, is_featureless
from dnc_ext.progress import Progress


class Embedded(NamedTuple):
    images: ImageSet
    features: Tensor  # (N, d) on the CPU, all finite
    structure: Tensor  # (N,), as `structure_of` gives it

    def unfamiliarity(self, labels: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Scores other images by their features and structure. Blanks and noise get 1."""
        scores, own = fit_unfamiliarity(self.features, labels), self.structure
        return lambda rows, structure: scores(rows).masked_fill_(is_featureless(structure, own), 1)


def embed_sets(
    model: nn.Module,
    *sets: Images,
    size: int | None = None,
    precision: str = "float32",
    cache: StrPath | None = None,
    skip_bad: bool = False,
    progress: Progress = True,
) -> list[Embedded]:
    """Each set is read with the bands and the range of the first.

    With a folder as the `cache`, no file is decoded that this model has embedded before.
    """
    waiting = alike(model, *map(as_image_set, sets))
    encoder, done = Encoder(model, precision=precision, cache=cache), list[Embedded]()

    def embedded(images: ImageSet) -> Embedded:
        own = encoder.taking(images.input_spec(model, size))
        return Embedded(images, *own.encode(images, progress))

    for position, images in enumerate(waiting):
        later = [] if skip_bad else waiting[position + 1 :]
        try:
            with naming_all(images.input_spec(model, size), *later):
                done.append(embedded(images))
        except UnreadableImages as error:
            if not skip_bad:
                raise
            done.append(embedded(images.without(error.causes)))
    return done
