"""Sets of images with their features: what `predict`, `suggest` and `check` start from."""

from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.data import Images, ImageSet, as_image_set
from dnc_ext.data.decode.remarks import Facts
from dnc_ext.data.image_set import alike, naming_all
from dnc_ext.errors import UnreadableImages
from dnc_ext.files import StrPath
from dnc_ext.inference.cache import model_digest, through_cache
from dnc_ext.inference.embedding import join_features, require_finite, run_batches
from dnc_ext.inference.familiarity import fit_unfamiliarity, is_featureless, structure_of
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.progress import Progress


class Embedded(NamedTuple):
    images: ImageSet
    features: Tensor  # (N, d) on the CPU, all finite
    structure: Tensor  # (N,), as `structure_of` gives it

    def unfamiliarity(self, labels: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Scores other images by their features and structure. Blanks and noise get 1."""
        scores, own = fit_unfamiliarity(self.features, labels), self.structure
        return lambda rows, structure: scores(rows).masked_fill_(is_featureless(structure, own), 1)


def describer(model: nn.Module, precision: str) -> Callable[[Tensor], Tensor]:
    """From a normalised batch to (N, d + 1): the features, and last the `structure_of`."""
    network = FastPath(models.unwrapped(model), precision, fixed=True)
    return lambda x: require_finite(
        torch.column_stack([models.features(network, x), structure_of(x)])
    )


@torch.no_grad()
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
    run, done = describer(model, precision), list[Embedded]()

    def embedded(images: ImageSet) -> Embedded:
        spec, facts = images.input_spec(model, size), dict[str, Facts]()

        def with_facts(positions: list[int]) -> Generator[Tensor, None, None]:
            part = images.subset(positions)
            part.note, names = facts.__setitem__, iter(part.names)
            with closing(run_batches(model, run, part, spec, None, progress)) as batches:
                for batch in batches:
                    shown = [facts[name] for name in islice(names, len(batch))]
                    yield torch.cat([batch.cpu(), torch.tensor(shown, dtype=torch.float32)], 1)

        if cache is not None and (files := images.whole_files):
            name, count = model_digest(model, spec, precision), len(Facts._fields)
            digests, remarks = images.file_digests(progress=progress), images.remarks(spec)
            rows = through_cache(cache, name, files, digests, with_facts)
            rows, shown = rows[:, :-count], rows[:, -count:]
            for image, own in zip(images.names, shown.numpy(), strict=True):
                remarks.note(image, Facts(*own.tolist()))
            remarks.warn(len(images))
        else:
            with closing(run_batches(model, run, images, spec, None, progress)) as each:
                rows = join_features((batch.cpu() for batch in each), len(images))
        return Embedded(images, rows[:, :-1], rows[:, -1])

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
