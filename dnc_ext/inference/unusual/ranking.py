"""Ranking: what `find_unusual` returns."""

from dataclasses import dataclass, field

from torch import Tensor

from dnc_ext.data import ImageSet
from dnc_ext.inference.unusual.tiling import Tiling


@dataclass(frozen=True, eq=False)
class Ranking:
    """Of N images, the most unusual first."""

    images: ImageSet
    scores: Tensor = field(repr=False)  # (N,)
    heat_maps: list[Tensor] = field(repr=False)  # each (h, w), and covers its whole upright image
    nearest: ImageSet  # for each, the most similar good image, or else the most similar usual one
    limit: float | None  # of a good image's score. None without good images, or with only one
    good_scores: Tensor = field(repr=False)  # of the good images, each while it was held out
    usual_heat: float  # what the worst patches of a usual image reach
    tiling: Tiling
    skipped: list[str]  # the paths that could not be read

    def __len__(self) -> int:
        return len(self.images)

    @property
    def names(self) -> list[str]:
        return self.images.names

    @property
    def flagged(self) -> list[str]:
        """The images past the limit."""
        return [] if self.limit is None else self.names[: int((self.scores > self.limit).sum())]

    def place(self, rank: int) -> tuple[float, float]:
        """An image's hottest patch, as shares of its width and height from the top left."""
        rows, columns = self.heat_maps[rank].shape
        row, column = divmod(int(self.heat_maps[rank].argmax()), columns)
        return (column + 0.5) / columns, (row + 0.5) / rows
