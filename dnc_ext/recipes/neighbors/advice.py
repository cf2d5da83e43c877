"""What the user can give `neighbors` besides the images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError


@dataclass(frozen=True)
class Advice:
    features: Sequence[Tensor] = ()  # an outside model's, each (N, d); the first is its output
    teacher: Any = None  # what names them in a checkpoint
    support: ImageSet | None = None  # labeled images, which choose how much of the change is kept


def check_support(support: ImageSet) -> None:
    counts = torch.bincount(support.labeling.indices)
    if (counts > 0).sum() < 2 or counts.max() < 2:
        raise InputError("the support needs two classes, and two images of one of them")
