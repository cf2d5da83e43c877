"""Describes each image, without augmentation, by the model's output and by its insides."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.adapt.division import spatial_convolutions
from dnc_ext.progress import Progress, counting
from dnc_ext.training.student import Student

View = Callable[[Tensor], Tensor]  # of (N, size, size, C)

VIEWS: dict[str, View] = {
    "upright": lambda pixels: pixels,
    "mirrored": lambda pixels: pixels.flip(2),
    "upside down": lambda pixels: pixels.flip(1),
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

    def late(self) -> Tensor:
        """As `inner`, but only the output and the means of the network's later half."""
        return joined([*self.means[len(self.means) // 3 :], self.output])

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
    student: Student, view: str | View = "upright", progress: Progress = False
) -> Description:
    shown = VIEWS[view] if isinstance(view, str) else view
    found: list[Tensor] = []  # of one batch
    tables: list[Tensor] = []  # filled in place: small tensors that stay would split the heap

    def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0].float()
        mean = x.mean((2, 3))
        found.extend((mean, (x.square().mean((2, 3)) - mean.square()).clamp_min(0).sqrt()))

    count, passes = student.images.pass_size, student.images.passes()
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
