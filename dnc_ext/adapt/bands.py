"""Giving an RGB model more bands: its stem gets weights for them, which start at zero and train."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from dnc_ext.adapt.division import stem_of
from dnc_ext.adapt.surgery import replace_modules
from dnc_ext.errors import InputError
from dnc_ext.layers import UpdatedLayer
from dnc_ext.models import InputSpec, backbone_of, info_of, input_spec_of
from dnc_ext.models.info import note


@torch.no_grad()
def widened(stem: nn.Module | None, spec: InputSpec) -> nn.Conv2d:
    """A copy of the stem that takes all of the channels, and computes what it did from three."""
    wide = copy.deepcopy(stem)
    wide = wide.fold() if isinstance(wide, UpdatedLayer) else wide
    if isinstance(wide, nn.Conv2d) and (wide.in_channels, wide.groups) == (3, 1) and spec.visible:
        visible, own = list(spec.visible), wide.weight
        shape = 1, spec.channels, *(4 * side for side in wide.kernel_size)
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(own)
        expected = wide(x[:, visible])
        weight = own.new_zeros(len(own), spec.channels, *wide.kernel_size)
        weight[:, visible] = own
        wide.weight, wide.in_channels = nn.Parameter(weight), spec.channels
        if (wide(x) - expected).norm() <= 0.02 * expected.norm():  # not if it standardises them
            return wide
    raise InputError(
        f"this model's first layer, a {type(stem).__name__}, cannot take more than three bands; "
        "choose three, as in --bands 4,3,2"
    )


@contextmanager
def taking(model: nn.Module, spec: InputSpec) -> Iterator[None]:
    """Around a training: makes the model take `spec`. It is undone if the training is."""
    undo = backbone_of(model).take_size(spec.size)
    try:
        with _taking_bands(model, spec):
            yield
    except BaseException:
        undo()
        raise


@contextmanager
def _taking_bands(model: nn.Module, spec: InputSpec) -> Iterator[None]:
    if spec.channels == input_spec_of(model).channels:
        yield
        return
    before, stem = info_of(model), stem_of(model)
    modules = model.named_modules()
    name, old = next(((n, m) for n, m in modules if stem in (m, getattr(m, "base", m))), ("", None))
    wide = widened(old, spec)
    assert old is not None
    replace_modules(model, {old: wide})
    start = wide.weight.detach().clone()
    note(model, input_spec=spec, origin=before.origin and replace(before.origin, stem=name))
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or wide.weight.equal(start):
            replace_modules(model, {wide: old})
            note(model, input_spec=before.input_spec, origin=before.origin)
        raise


def added_values(model: nn.Module, spec: InputSpec) -> int:
    """How many weights the model will gain, and train, to take `spec`."""
    stem, more = stem_of(model), spec.channels - input_spec_of(model).channels
    return more * stem.out_channels * math.prod(stem.kernel_size) if stem else 0


def added_weight(model: nn.Module) -> nn.Parameter | None:
    """The weight of a prepared model's stem, if it was given more bands."""
    origin = info_of(model).origin
    return model.get_parameter(f"{origin.stem}.weight") if origin and origin.stem else None


def keep_visible(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Puts the visible bands' weights back after each step. A masked gradient would leave decay."""
    if (weight := added_weight(model)) is not None:
        visible = torch.tensor(input_spec_of(model).visible, device=weight.device)
        kept = weight.detach()[:, visible]

        def restore(*_: object) -> None:
            weight.detach().index_copy_(1, visible, kept)

        optimizer.register_step_post_hook(restore)
