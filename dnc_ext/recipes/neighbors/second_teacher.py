"""Another model's description of the images. It joins the teacher, and is not needed afterwards."""

import os
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor, nn

from dnc_ext import models
from dnc_ext.data import ImageSet
from dnc_ext.errors import InputError, first_line, listed
from dnc_ext.files import StrPath
from dnc_ext.inference.encoder import Encoder
from dnc_ext.models import Description
from dnc_ext.progress import Progress
from dnc_ext.recipes.neighbors.enlarged import LARGEST_SIZE

TeacherLike = StrPath | nn.Module | Tensor | np.ndarray


class SecondTeacher:
    """Building one loads and checks `teacher`, which is quick. `describe` does the work."""

    def __init__(self, teacher: TeacherLike, size: int | None, images: ImageSet) -> None:
        self.model: nn.Module | None = None
        self.identity: Any = None  # for a checkpoint; without it, the features themselves
        self._ours = False
        if isinstance(teacher, nn.Module):
            self.model, self.size = teacher, models.input_spec_of(teacher, size).size
            self.identity = [self.size, *teacher.parameters()]
        elif isinstance(teacher, str | os.PathLike) and Path(teacher).suffix.lower() != ".npz":
            self.model, self._ours = models.load_backbone(teacher), True
            size = size or min(models.input_spec_of(self.model).size, LARGEST_SIZE)
            self.size = models.input_spec_of(self.model, size).size
            self.identity = f"{os.fspath(teacher)} at size {self.size}"
        elif size is not None:
            raise InputError("the teacher's size is for a model, not for its features")
        elif isinstance(teacher, str | os.PathLike):
            self._rows, self._table = _read(Path(teacher), images)
        else:
            self._table = _checked(teacher, len(images))
            self._rows = {name: row for row, name in enumerate(images.names)}

    def model_on(self, device: torch.device) -> nn.Module | None:
        """A model that the user gave stays where it is."""
        return self.model.to(device) if self.model is not None and self._ours else self.model

    def describe(self, images: ImageSet, device: torch.device, progress: Progress) -> Description:
        """Of any of the images that it was built with, on the CPU."""
        if (model := self.model_on(device)) is None:
            return Description(self._table[[self._rows[name] for name in images.names]].cpu(), [])
        encoder = Encoder(model, images.input_spec(model, self.size), "auto")
        description = encoder.describe_set(images, progress, decoding=progress)
        self.model_on(torch.device("cpu"))  # which leaves the card to the training
        return description


def _read(path: Path, images: ImageSet) -> tuple[dict[str, int], Tensor]:
    """Each name's row, and the rows, of a file as `dnc embed` writes it."""
    try:
        with np.load(path.expanduser()) as stored:
            names, features = stored["names"].tolist(), stored["features"]
    except (OSError, EOFError, ValueError, KeyError, TypeError, BadZipFile) as error:
        raise InputError(
            f"cannot read the arrays features and names from {path}: {first_line(error)}"
        ) from error
    rows = {name: row for row, name in enumerate(names)}
    if missing := [name for name in images.names if name not in rows]:
        raise InputError(f"{path} has no features for {listed(missing)}")
    return rows, _checked(features, len(names))


def _checked(features: Tensor | np.ndarray, images: int) -> Tensor:
    try:
        table = torch.as_tensor(features).detach().float()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"teacher must be a model or numbers: {first_line(error)}") from error
    if table.ndim != 2 or len(table) != images or not table.numel():
        raise InputError(
            f"the teacher's features have the shape {tuple(table.shape)}, but must have one row "
            f"for each of {images:,} images"
        )
    if not table.isfinite().all():
        raise InputError("the teacher's features are not finite")
    return table
