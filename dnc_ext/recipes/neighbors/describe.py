"""Describes each image, without augmentation, by the model's output and by its insides."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.adapt.division import spatial_convolutions
from dnc_ext.errors import InputError
from dnc_ext.inference.feature_rows import require_finite
from dnc_ext.models import features, trying_size
from dnc_ext.progress import Progress, counting
from dnc_ext.training.student import Student, pass_size

LARGEST_SIDE = 224  # of an enlarged image: most models were trained at this size
LEAST_GROWTH, MOST_GROWTH = 1.4, 2

View = Callable[[Tensor], Tensor]  # of (N, size, size, C)

VIEWS: dict[str, View] = {
    "upright": lambda pixels: pixels,
    "mirrored": lambda pixels: pixels.flip(2),
    "turned": lambda pixels: pixels.rot90(1, (1, 2)),
}


@dataclass(frozen=True)
class Description:
    """Spatial statistics (N, c) of each inner layer's input, and the output (N, d)."""

    means: Sequence[Tensor]
    deviations: Sequence[Tensor]
    output: Tensor

    def outer(self) -> Tensor:
        """What the model says of the images, as unit rows."""
        return centred(self.output)

    def inner(self) -> Tensor:
        """Everything, as unit rows in which each statistic of each layer counts alike."""
        return joined([*self.means, *self.deviations, self.output])

    def subset(self, rows: slice | Tensor) -> "Description":
        means, deviations = (
            [part[rows] for part in kind] for kind in (self.means, self.deviations)
        )
        return Description(means, deviations, self.output[rows])

    def averaged_with(self, other: "Description") -> "Description":
        def average(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> list[Tensor]:
            return [(a + b) / 2 for a, b in zip(ours, theirs, strict=True)]

        means = average(self.means, other.means)
        deviations = average(self.deviations, other.deviations)
        return Description(means, deviations, (self.output + other.output) / 2)


def inner_layers(model: nn.Module) -> list[nn.Module]:
    """The convolutions that are divided, or that `divide` would take, but the first quarter."""
    layers = spatial_convolutions(model)
    return layers[len(layers) // 4 :]


def describe(
    student: Student,
    view: str | View = "upright",
    progress: Progress = False,
    side: int | None = None,
) -> Description:
    """`side` is that of what `view` returns, if it is not the student's size."""
    shown = VIEWS[view] if isinstance(view, str) else view
    found: list[Tensor] = []  # of one batch
    tables: list[Tensor] = []  # filled in place: small tensors that stay would split the heap

    def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].float()
        mean = x.mean((2, 3))
        found.extend((mean, (x.square().mean((2, 3)) - mean.square()).clamp_min(0).sqrt()))

    count = pass_size(side or student.spec.size, student.device)
    passes = student.images.store.split(count)
    with ExitStack() as hooks:
        for layer in inner_layers(student.model):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        for number, pixels in enumerate(counting("Describing", passes, len(student), progress)):
            found.append(student.outputs(shown(pixels)))
            tables = tables or [part.new_empty(len(student), part.shape[1]) for part in found]
            for table, part in zip(tables, found, strict=True):
                table[number * count :][:count] = part
            found.clear()
    *statistics, output = tables
    return Description(statistics[::2], statistics[1::2], output)


def enlarged_side(size: int) -> int:
    """0 for images that are large already."""
    side = min(MOST_GROWTH * size, LARGEST_SIDE)
    return side if side >= LEAST_GROWTH * size else 0


def enlarged(student: Student, progress: Progress = False) -> list[Description]:
    """One description, of the images at their `enlarged_side`, or none.

    A model knows more of things at the scale that it was trained on, though no detail is added.
    Raises an InputError if the model takes only its own size.
    """
    spec = student.spec
    if not (side := enlarged_side(spec.size)):
        return []

    def view(pixels: Tensor) -> Tensor:
        planes = pixels.permute(0, 3, 1, 2).float()
        planes = F.interpolate(planes, side, mode="bicubic", antialias=True)
        levels = planes.round_().clamp_(0, torch.iinfo(pixels.dtype).max)
        return levels.to(pixels.dtype).permute(0, 2, 3, 1)

    two = student.images.store[:2]
    with trying_size(side, Exception):  # each library has its own way to refuse a size
        with torch.no_grad():
            rows = len(features(student.model, spec.normalize(view(two))))
        if rows != len(two):
            raise InputError(f"it gives {rows} rows for {len(two)} images")
    found = describe(student, view, progress, side)
    with trying_size(side, InputError):
        require_finite(found.output)
    return [found]


def centred(rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """As unit rows. Any `weights` (N,) sum to 1."""
    return F.normalize(rows - (rows.mean(0) if weights is None else weights @ rows))


def joined(parts: Sequence[Tensor]) -> Tensor:
    """As unit rows, in which each part and each of its channels counts alike."""
    return F.normalize(torch.cat([_standardised(part) for part in parts], 1))


def _standardised(part: Tensor) -> Tensor:
    """The floor under the deviation keeps nearly dead channels from becoming loud noise."""
    deviation = part.std(0)
    floored = (deviation + 0.1 * deviation.mean()).clamp_min(1e-12)
    return F.normalize((part - part.mean(0)) / floored)
