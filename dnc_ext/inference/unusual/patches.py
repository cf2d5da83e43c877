"""What a model's middle layers see in each patch of an image."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby, islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError
from dnc_ext.inference.encoder import Encoder
from dnc_ext.inference.feature_rows import require_finite
from dnc_ext.inference.unusual.tiling import Tiling
from dnc_ext.models import Backbone


class Seen(NamedTuple):
    """One image, on the CPU."""

    patches: Tensor  # (rows, columns, h, w, c) in float16: a map of each tile
    statistics: list[Tensor]  # each (c,): of the same layers, over the whole image
    output: Tensor  # (d,) of unit length


def middle_positions(backbone: Backbone) -> range:
    """The middle half of its `layers`. Earlier ones see little but edges, and later ones have
    learned to overlook a scratch."""
    if not (count := len(backbone.layers())):
        raise InputError(
            "this model has no inner maps whose patches could be compared; use a ConvNet or a "
            "vision transformer, such as vit_small_patch14_dinov2"
        )
    return range(count // 4, count - count // 4)


def look_at(encoder: Encoder, images: ImageSet, tiling: Tiling) -> Generator[Seen, None, None]:
    """Each image in turn. The tiles of several share a batch. Close this when done."""
    backbone, positions = encoder.backbone, middle_positions(encoder.backbone)
    grids = deque[torch.Size]()  # of the images that have been cut, and not yet given out

    def tiles() -> Iterator[Tensor]:
        for pixels in images.resized(encoder.spec, tiling.sides):
            cut = tiling.cut(torch.tensor(pixels))
            grids.append(cut.shape[:2])
            yield from chain.from_iterable(cut)

    def read(seen: Tensor) -> tuple[Tensor, list[Tensor]]:
        return backbone.as_map(seen), backbone.statistics(seen)

    def parts_of_each(x: Tensor) -> Iterator[tuple[Tensor, ...]]:
        output, layers = backbone.watch(encoder.network, x, positions, read)
        maps, statistics = zip(*layers, strict=True)
        parts = joined(maps).half(), output, *chain.from_iterable(statistics)
        return zip(*(require_finite(part).cpu() for part in parts), strict=True)

    pending = tiles()
    batches = map(torch.stack, iter(lambda: list(islice(pending, encoder.batch_size)), []))
    with closing(encoder.run(batches, parts_of_each)) as results:
        for first in (found := chain.from_iterable(results)):
            grid = grids.popleft()
            own = first, *islice(found, grid.numel() - 1)
            patches, *wholes = map(torch.stack, zip(*own, strict=True))
            output, *statistics = (part.mean(0) for part in wholes)
            yield Seen(patches.unflatten(0, grid), statistics, F.normalize(output, dim=0))


def joined(maps: Sequence[Tensor]) -> Tensor:
    """Several layers' maps (N, c, h, w) → (N, h, w, C), on the grid of the last.

    Layers of one shape are averaged, which evens out their noise, and the stages are joined.
    """

    def normalised(each: Tensor) -> Tensor:
        if each.shape[2:] != (grid := maps[-1].shape[2:]):
            each = F.adaptive_avg_pool2d(each, (grid[0], grid[1]))
        return F.layer_norm(each.float().movedim(1, -1), each.shape[1:2])

    stages = (list(stage) for _, stage in groupby(maps, lambda each: each.shape))
    return torch.cat([torch.stack([*map(normalised, stage)]).mean(0) for stage in stages], -1)
