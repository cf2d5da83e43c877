"""Another model's view of the images, which joins the teacher and takes no part in the result."""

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
from dnc_ext.inference import embed
from dnc_ext.progress import Progress
from dnc_ext.recipes.neighbors.describe import joined

LARGEST_SIZE = 224  # unless one is given: DINOv2 is published at 518, for seven times the work

TeacherLike = StrPath | nn.Module | Tensor | np.ndarray


class Outside:
    """Building one loads and checks `teacher`, which is quick. `features` does the work."""

    def __init__(self, teacher: TeacherLike, size: int | None, images: ImageSet) -> None:
        self.model: nn.Module | None = None
        self.identity: Any = None  # for a checkpoint; without it, the features themselves
        self._movable = False
        if isinstance(teacher, nn.Module):
            self.model, self.size = teacher, models.input_spec_of(teacher, size).size
            self.identity = [self.size, *teacher.parameters()]
        elif isinstance(teacher, str | os.PathLike) and Path(teacher).suffix.lower() != ".npz":
            self.model, self._movable = _pooled(models.load_backbone(teacher), size), True
            self.size = models.input_spec_of(self.model).size
            self.identity = f"{os.fspath(teacher)} at size {self.size}"
        elif size is not None:
            raise InputError("the teacher's size is for a model, not for its features")
        elif isinstance(teacher, str | os.PathLike):
            self._rows, self._table = _read(Path(teacher), images)
        else:
            self._table = _checked(teacher, len(images))
            self._rows = {name: row for row, name in enumerate(images.names)}

    def model_for(self, device: torch.device) -> nn.Module | None:
        """A model that the user gave stays where it is."""
        return self.model.to(device) if self.model is not None and self._movable else self.model

    def features(self, images: ImageSet, device: torch.device, progress: Progress) -> list[Tensor]:
        """Its descriptions, each (N, d) and the output first, of any images it was built with."""
        if (model := self.model_for(device)) is None:
            return [self._table[[self._rows[name] for name in images.names]].to(device)]
        found = embed(model, images, size=self.size, precision="auto", progress=progress)
        self.model_for(torch.device("cpu"))  # which leaves the card to the training
        found = _checked(found, len(images)).to(device)
        if not isinstance(model, _Tokens):
            return [found]
        tokens = found.unflatten(1, (-1, model.transformer.num_features))
        return [tokens[:, :2].flatten(1), joined(tokens[:, 2:].unbind(1))]


class _Tokens(nn.Module):
    """A transformer's class token and mean patch; then each inner block's, and a deviation.

    The mean patch knows textures. Far from photos, the inner blocks know more than the last.
    """

    def __init__(self, transformer: Any) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, x: Tensor) -> Tensor:
        blocks = len(self.transformer.blocks)
        last, inner = self.transformer.forward_intermediates(
            x, blocks - blocks // 4, return_prefix_tokens=True, norm=True, output_fmt="NLC"
        )
        patches = last[:, self.transformer.num_prefix_tokens :]
        parts = [last[:, 0], patches.mean(1)]
        for patches, prefix in inner:
            parts += [prefix[:, 0], patches.mean(1), patches.std(1, correction=0)]
        return torch.cat(parts, 1)


def _pooled(model: Any, size: int | None) -> nn.Module:
    from timm.models import Beit, Eva, VisionTransformer

    spec = models.input_spec_of(model, size or min(models.input_spec_of(model).size, LARGEST_SIZE))
    with torch.no_grad(), models.trying_size(spec.size):
        if hasattr(model, "set_input_size"):  # timm's transformers
            model.set_input_size(img_size=(spec.size, spec.size))
        if isinstance(model, Beit | Eva | VisionTransformer) and model.num_prefix_tokens:
            model = _Tokens(model).eval()
        models.features(model, torch.zeros(1, spec.channels, spec.size, spec.size))
    models.record_input_spec(model, spec)
    return model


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
