"""LabeledPixels: a bounded sample of the labeled pixels, whatever they were drawn as."""

from dataclasses import dataclass, replace

import numpy as np

from dnc_ext.errors import InputError, listed

MAX_CLASSES = 100
CLASS_PIXELS, ALL_PIXELS = 2000, 20_000  # the most that are kept; more gain nothing


@dataclass(frozen=True, eq=False)
class LabeledPixels:
    classes: list[str]
    labels: np.ndarray  # (N,) positions in `classes`
    places: np.ndarray  # (N, 3): the image, the row and the column
    units: np.ndarray  # (N,): the pixels of one shape, or of one place, are held out together
    unit: str  # what those are, in a word
    values: list[int] | None = None  # what stands for each class in the user's masks
    colours: dict[str, str] | None = None  # or which colour does
    outside: int = 0  # the shapes that lie on no image

    def take(self, rows: np.ndarray) -> "LabeledPixels":
        parts = {name: getattr(self, name)[rows] for name in ("labels", "places", "units")}
        return replace(self, **parts)

    def require_classes(self, lost_by: str) -> None:
        """A class that lost all of its pixels would be missing from the map unnoticed."""
        lost = [name for k, name in enumerate(self.classes) if k not in self.labels]
        if lost:
            raise InputError(f"every label of the class {listed(lost)} {lost_by}")


def quota(classes: int) -> int:
    """The most pixels that are kept of each class."""
    return min(CLASS_PIXELS, ALL_PIXELS // classes)


def require_count(classes: list[str], where: str, remedy: str = "") -> None:
    if len(classes) < 2:
        found = f"only {classes[0]}" if classes else "none"
        raise InputError(f"a map needs two classes or more, but {where} has {found}{remedy}")
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{where} has {len(classes):,} classes, past the limit of {MAX_CLASSES}{remedy}"
        )
