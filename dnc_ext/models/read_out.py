"""ReadOut: a fixed map from a model's output and inner statistics to better features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dnc_ext.errors import InputError
from dnc_ext.models.backbone import Description


@dataclass(frozen=True, eq=False)
class ReadOut:
    """`conform` fits one to its images, and leaves it beside the model: `model(x)` ignores it.

    With S values in a description, of which the output's d come first, the features join three
    parts: an estimate of the teacher's vector (t), the principal components (k) and the output.
    """

    layers: Tensor  # the positions in `Backbone.layers` that it reads
    mean: Tensor  # (S,) over the images that it was fitted to
    deviation: Tensor  # (S,)
    axes: Tensor  # (S, k) int8: the principal axes, in 8 bits to keep the file small
    row_scales: Tensor  # (S,) what a step of those integers is worth in each row
    centre: Tensor  # (k,)
    component_scales: Tensor  # (k,)
    regression: Tensor  # (k, t) from the components to the teacher's vector
    lengths: Tensor  # (3,) of the three parts

    def __call__(self, description: Description) -> Tensor:
        """(N, t + k + d) in float32."""
        parts = [description.output, *description.statistics]
        ends = list(accumulate(part.shape[1] for part in parts))
        if len(self.mean) not in ends:
            raise InputError("the read-out was fitted to a model with other layers or bands")
        # If the model was given more bands since, their levels follow, and are left out.
        parts = parts[: ends.index(len(self.mean)) + 1]
        with torch.autocast(self.mean.device.type, enabled=False):
            rows = standardised(parts, self.mean, self.deviation)
            components = rows @ self._projection - self.centre
            output = description.output - self.mean[: description.output.shape[1]]
            found = components @ self.regression, components * self.component_scales, output
            return torch.cat([self.lengths[i] * F.normalize(x) for i, x in enumerate(found)], 1)

    def plain_output(self, features: Tensor) -> Tensor:
        """(N, d): the model's output again, as nearly as its features tell. They keep its direction
        from the mean, so its distance is taken to be the usual one."""
        directions = F.normalize(features[:, sum(self.regression.shape) :])
        width = directions.shape[1]
        return self.mean[:width] + self.deviation[:width].norm() * directions

    @cached_property
    def _projection(self) -> Tensor:
        return self.axes.float() * self.row_scales[:, None]

    @cached_property
    def positions(self) -> list[int]:
        return self.layers.tolist()

    def to(self, device: torch.device) -> "ReadOut":
        return replace(self, **{name: t.to(device) for name, t in self.tensors().items()})

    def tensors(self) -> dict[str, Tensor]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any]) -> "ReadOut":
        """Raises KeyError or ValueError if they are not those of a read-out."""
        found = cls(**{each.name: tensors[each.name] for each in fields(cls)})
        values, components = found.axes.shape
        if not (
            found.mean.shape == found.deviation.shape == found.row_scales.shape == (values,)
            and found.centre.shape == found.component_scales.shape == (components,)
            and found.regression.shape[:-1] == (components,)
            and found.lengths.shape == (3,)
        ):
            raise ValueError("the shapes of its read-out disagree")
        return found


def standardised(parts: Sequence[Tensor], mean: Tensor, deviation: Tensor) -> Tensor:
    """(N, S): each part (N, c) standardised by channel and then made of unit length, so that
    every channel and every part has the same weight."""
    widths = [part.shape[1] for part in parts]
    rows = (torch.cat(list(parts), 1) - mean) / deviation
    return torch.cat([F.normalize(part) for part in rows.split(widths, 1)], 1)
