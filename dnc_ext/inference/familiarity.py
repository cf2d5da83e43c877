"""How little an image resembles the labeled ones. docs/results.md has the measurements."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.inference.feature_rows import ROWS
from dnc_ext.inference.folds import cells_of, units_per_class

LIMIT = 0.5  # the score past which an image resembles no labeled one
KEPT = 0.95  # the share of a labeled class's images that should stay below it
CELLS = 8  # a side, for `structure_of`
NOISE, NOISE_MARGIN = 0.05, 0.75  # noise has less structure than this, and than the support by this
MAX_VALUES = 2**24  # of similarities at a time


def structure_of(x: Tensor) -> Tensor:
    """(N, C, size, size) → (N,): the share of an image's variance that is left on a coarse grid.

    It is 0 for one colour alone, about 0.02 for noise, and 0.1 to 0.9 for most scenes. Features
    cannot stand in for it: a model that was adapted on tiles takes a black frame for calm water.
    """
    x = (x - x[:, :, :1, :1]).float()  # so that one colour is exactly 0
    pooling = _pooling(x.shape[-1]).to(x.device)
    with torch.autocast(x.device.type, enabled=False):
        coarse = pooling.T @ x @ pooling
    whole = (x - coarse.mean((2, 3), keepdim=True)).square_().mean((1, 2, 3))
    share = coarse.var((2, 3), correction=0).mean(1) / whole
    return torch.where(whole > 0, share.clamp(min=1e-9), 0)


def _pooling(size: int) -> Tensor:
    """(size, cells): adaptive pooling as a matrix, since ONNX has it only for equal cells."""
    cells, pixels = min(max(size // CELLS, CELLS // 2), CELLS), torch.arange(size)[:, None]
    edges = torch.arange(cells + 1) * size
    inside = ((pixels + 1) * cells > edges[:-1]) & (pixels * cells < edges[1:])
    return inside / inside.sum(0)


@dataclass(eq=False)
class Familiarity:
    """Scores images from 0 to 1, by the cosine to the nearest class mean and labeled images.

    Means serve a few labels best, and neighbours a class of several looks.
    """

    known: Tensor  # (N, d): the labeled features, of unit length
    labels: Tensor  # (N,) their classes, from 0 without a gap
    structure: Tensor  # (N,) their `structure_of`
    limit: Tensor  # the distance that scores `LIMIT`

    def __post_init__(self) -> None:
        """What follows from those is worked out now, so that an export traces none of it."""
        self._counts = self.labels.bincount()
        self._sums = torch.zeros(len(self._counts), self.known.shape[1])
        self._means = F.normalize(self._sums.index_add_(0, self.labels, self.known))
        self._step = min(ROWS, MAX_VALUES // len(self.known) + 1)
        margins = (NOISE_MARGIN * self.structure).where(self.structure > 0, NOISE)
        self._least_structure = min(margins.min().item(), NOISE)
        self._has_blank = not self.structure.all()

    @classmethod
    @torch.autocast("cpu", enabled=False)
    def fit(
        cls,
        features: Tensor,
        labels: Tensor,
        units: Tensor | None = None,
        structure: Tensor | None = None,
    ) -> "Familiarity":
        """The limit is a distance that few labeled images have from the others, which makes it a
        conformal threshold. Those of an image's own unit do not count as others: no new image will
        lie so near.
        """
        units = torch.arange(len(labels)) if units is None else units
        structure = torch.ones(len(labels)) if structure is None else structure
        unfitted = cls(known := F.normalize(features), labels, structure, torch.ones(()))
        # A class's only unit says how far the classes lie apart, so it counts only if all do.
        alone, usual = units_per_class(labels, units)[labels] == 1, []
        cells = cells_of(labels, units)
        mates = torch.zeros_like(known).index_add_(0, cells, known)
        for held in (alone if alone.all() else ~alone).nonzero()[:, 0].split(unfitted._step):
            rows, own = known[held], labels[held]
            rest = F.cosine_similarity(rows, unfitted._sums[own] - mates[cells[held]])
            rest, hidden = rest.masked_fill(alone[held], -1), units[held, None] == units
            to_means = (rows @ unfitted._means.T).scatter_(1, own[:, None], rest[:, None])
            to_images = (rows @ known.T).masked_fill_(hidden, -1)
            usual.append(unfitted._distances(to_means, to_images, hidden))
        return replace(unfitted, limit=torch.cat(usual).quantile(KEPT).clamp(min=1e-4))

    def __call__(self, features: Tensor, structure: Tensor | None = None) -> Tensor:
        """(N,). Given their `structure_of`, blank images and noise get 1."""
        structure = torch.ones(len(features)) if structure is None else structure
        parts = features.split(self._step), structure.split(self._step)
        with torch.autocast("cpu", enabled=False):
            return torch.cat([*map(self.scores, *parts)])

    def scores(self, features: Tensor, structure: Tensor) -> Tensor:
        """The same in one piece, as an exported graph computes it."""
        rows = F.normalize(features)
        found = self._distances(rows @ self._means.T, rows @ self.known.T)
        is_odd = structure < self._least_structure
        if self._has_blank:  # then they are a class like any other
            is_odd = is_odd & (structure > 0)
        return (found / (found + self.limit)).masked_fill(is_odd, 1)

    def _distances(
        self, to_means: Tensor, to_images: Tensor, hidden: Tensor | None = None
    ) -> Tensor:
        cosines, nearest = to_images.topk(2)
        first = self.labels[nearest[:, 0]]
        gone = 0 if hidden is None else (hidden & (self.labels == first[:, None])).sum(1)
        only = self._counts[first] - gone < 2  # the second would be of another class
        return (2 - to_means.amax(1) - cosines[:, 0].where(only, cosines.mean(1))).clamp(min=0)
