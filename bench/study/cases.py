"""A case of the study: its images, its model and its settings."""

from ast import literal_eval
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from dnc_ext import load_images
from dnc_ext.data import ImageSet, load_digits
from dnc_ext.models import load_backbone

SETS = ("eurosat", "plantvillage", "blood", "ucmerced", "dtd", "caltech101", "birds", "digits")
MODELS = ("resnet18", "resnet50", "convnext_tiny.fb_in22k", "mobilenetv3_small_100")
MOST_TESTED = 1200
SKEW = 0.8  # the share of a skewed pool that its common class has

Record = dict[str, Any]


class Folders(NamedTuple):
    data: Path
    runs: Path
    weights: Path | None = None  # holds MODEL.safetensors, for a machine without the hub

    def model(self, name: str) -> nn.Module:
        return load_backbone(self.located(name))

    def located(self, name: str) -> str:
        return f"{name}={self.weights.absolute() / name}.safetensors" if self.weights else name


@dataclass(frozen=True, order=True)
class Case:
    model: str
    size: int
    pool: int  # the most unlabeled images
    data: str
    variant: str = "default"
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.model}/{self.size}/{self.pool}/{self.data}/{self.variant}/{self.seed}"

    def path(self, folders: Folders) -> Path:
        return folders.runs / f"{self.name}.json"

    @property
    def source(self) -> "Case":
        """The un-adapted model, on the same episodes."""
        return replace(self, pool=0, variant="source", seed=0)

    @property
    def options(self) -> dict[str, Any]:
        """Those of a variant such as "far=1,method=norm"."""
        pairs = (part.split("=") for part in self.variant.split(",") if "=" in part)
        return {key: _value(text) for key, text in pairs}

    def images(self, folders: Folders) -> tuple[ImageSet, ImageSet]:
        """(pool, test). A set always has the same test images, and each seed another pool.

        The pool has its labels, to score teachers by. `conform` reads none.
        """
        rest, test = _split(folders.data, self.data)
        order = np.roll(np.arange(len(rest)), -self.seed * self.pool)
        if (common := self.options.get("skew")) is not None:
            own = rest.labeling.indices.numpy()[order] == common
            many = order[own][: round(SKEW * self.pool)]
            chosen = [*many, *order[~own][: round(len(many) * (1 - SKEW) / SKEW)]]
            order = order[np.isin(order, chosen)]
        return rest.subset(order[: self.pool].tolist()), test


@cache
def _split(root: Path, data: str) -> tuple[ImageSet, ImageSet]:
    images = load_digits() if data == "digits" else load_images(root / data)
    rest, test = images.split(len(images) - min(MOST_TESTED, len(images) // 2))
    positions = {name: position for position, name in enumerate(images.names)}
    return images.subset([positions[name] for name in rest.names]), test


def _value(text: str) -> Any:
    with suppress(ValueError, SyntaxError):
        return literal_eval(text)
    return text
