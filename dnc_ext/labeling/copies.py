"""Near copies among a few images that change with each label, and among a whole pile."""

import threading
from contextlib import suppress

import torch
from torch import Tensor

from dnc_ext.errors import InputError
from dnc_ext.inference import near_copies
from dnc_ext.inference.embedded import Embedded
from dnc_ext.inference.near_copies import BLOCK, SIDE


class Copies:
    """As `near_copies`, but it decodes no image twice, and compares no pair twice."""

    def __init__(self, pile: Embedded) -> None:
        self._pile, self._side = pile, min(pile.images.tile)
        self._thumbnails: dict[int, Tensor] = {}
        self._spectra: dict[int, Tensor] = {}
        self._matches: dict[tuple[int, int], float] = {}

    def among(self, rows: list[int], strata: Tensor) -> Tensor:
        """For each of the `rows`, the position among them of the first that it is linked to."""

        def match(pairs: Tensor) -> Tensor:
            keys = [(rows[first], rows[second]) for first, second in pairs.tolist()]
            new = [key for key in keys if key not in self._matches]
            for start in range(0, len(new), BLOCK):
                self.working(f"compared {start:,} of {len(new):,} pairs")
                self._compare(new[start : start + BLOCK])
            return torch.tensor([self._matches[key] for key in keys])

        new = [row for row in rows if row not in self._thumbnails]
        for start in range(0, len(new), BLOCK):
            self.working(f"read {start:,} of {len(new):,} images")
            self._read(new[start : start + BLOCK])
        spectra, features = torch.stack([self._spectra[row] for row in rows]), self._pile.features
        return near_copies.chained([spectra, features[rows]], match, strata)

    def working(self, doing: str) -> None:
        """Is called between the steps of a search."""

    def _read(self, rows: list[int]) -> None:
        pixels = torch.zeros(len(rows), SIDE, SIDE, 3, dtype=torch.uint8)
        for position, row in enumerate(rows):
            with suppress(InputError):  # a file that has gone since it was embedded has no copy
                pixels[position] = torch.tensor(self._pile.images.read(row, SIDE))
        small = near_copies.in_grey(pixels)
        self._thumbnails |= zip(rows, small, strict=True)
        self._spectra |= zip(rows, near_copies.spectra(small), strict=True)

    def _compare(self, pairs: list[tuple[int, int]]) -> None:
        small = torch.stack([self._thumbnails[row] for pair in pairs for row in pair])
        found = near_copies.match(small.unflatten(0, (-1, 2)), self._side)
        self._matches |= zip(pairs, found.tolist(), strict=True)


class Search(Copies):
    """Looks through the whole pile on a thread of its own, since that decodes every image."""

    def __init__(self, pile: Embedded) -> None:
        super().__init__(pile)
        self.doing: str | None = "starting"  # None once it has ended
        self.firsts: Tensor | None = None
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._run)
        self._thread.start()

    def working(self, doing: str) -> None:
        if self._stopping.is_set():
            raise SystemExit  # ends the thread quietly
        self.doing = doing

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        rows = torch.arange(len(self._pile.features))
        try:
            # With two arbitrary halves as the classes, a chain through most of the pile is taken
            # for a fixed background.
            self.firsts = self.among(rows.tolist(), rows % 2)
        finally:
            self.doing, self._thumbnails, self._spectra, self._matches = None, {}, {}, {}
