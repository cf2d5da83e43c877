"""Giving one of timm's transformers another input size, by resampling its learned positions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from dnc_ext.models.backbone import nothing_to_undo

# On the model: the size and the positions that it had first. Resampling loses detail, so each
# new size starts from those.
FIRST = "_first_positions"

Positions = dict[str, nn.Parameter]


def can_resize(model: Any) -> bool:
    return hasattr(model, "set_input_size")


def position_names(model: nn.Module) -> list[str]:
    kinds = "pos_embed", "relative_position_bias_table"
    return [name for name, _ in model.named_parameters() if name.endswith(kinds)]


@torch.no_grad()
def resize(model: Any, size: int) -> Callable[[], None]:
    """In place. Returns a function that gives the model its size and its very parameters back."""
    before = tuple(model.patch_embed.img_size)
    if before == (size, size) or not can_resize(model):
        return nothing_to_undo
    own, had = _positions(model), vars(model).get(FIRST)
    first = had or (before, own)
    if had:
        _put(model, *had)
        model.set_input_size(img_size=before)
        resampled = _positions(model)
        if not all(torch.allclose(own[name], resampled[name], atol=1e-5) for name in own):
            first = before, own  # they have trained since
    _put(model, *first)
    model.set_input_size(img_size=(size, size))
    for name, parameter in _positions(model).items():
        parameter.requires_grad_(own[name].requires_grad)
    vars(model)[FIRST] = first
    return partial(_undo, model, before, own, had)


def _undo(model: Any, size: tuple[int, ...], positions: Positions, first: Any) -> None:
    _put(model, size, positions)
    vars(model)[FIRST] = first


def _positions(model: nn.Module) -> Positions:
    return {name: model.get_parameter(name) for name in position_names(model)}


@torch.no_grad()
def _put(model: Any, size: tuple[int, ...], positions: Positions) -> None:
    model.set_input_size(img_size=size)
    for name, parameter in positions.items():
        like, (owner, _, attribute) = model.get_parameter(name), name.rpartition(".")
        if (parameter.device, parameter.dtype) != (like.device, like.dtype):  # the model has moved
            parameter = nn.Parameter(parameter.to(like), parameter.requires_grad)
        setattr(model.get_submodule(owner), attribute, parameter)
