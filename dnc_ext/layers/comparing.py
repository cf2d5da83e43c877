"""Runs a model and its graph on a few images, leaving no trace, and measures how they differ."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dnc_ext import devices
from dnc_ext.errors import out_of_memory
from dnc_ext.ops.conv.table import recording_shapes
from dnc_ext.ops.private_torch import BatchNorm, without_hooks

LIVE_IMAGES = 8  # a BatchNorm that trains on fewer magnifies rounding


def sample_of(x: Tensor, model: nn.Module, dtype: torch.dtype) -> Tensor:
    """The batch's most varied images, and one of noise, since a blank batch would show nothing."""
    live = any(isinstance(module, BatchNorm) and module.training for module in model.modules())
    x, dtype = x.detach(), dtype if dtype.is_floating_point else x.dtype
    spread = x.reshape(len(x), -1).float().std(1, correction=0)
    chosen = spread.topk(min(len(x), LIVE_IMAGES - 1 if live else 1)).indices
    sample = x[torch.cat([chosen, chosen[:1]])].to(dtype)  # which keeps the batch's layout
    sample[-1] = torch.randn(x.shape[1:], generator=torch.Generator().manual_seed(0))
    return sample


def rehearse(run: Callable[[Tensor], Any], model: nn.Module, x: Tensor) -> list[Tensor] | None:
    """The tensors that `run` returns, or None if it fails.

    No hook sees the call, and the model's buffers and attributes and all generators are put back.
    """
    with (
        _undone(model, x.device),
        without_hooks(model),
        recording_shapes(),  # or the tuner would time this batch too
        torch.autocast(x.device.type, enabled=False),
    ):
        try:
            return [tensor.detach() for tensor in _tensors(run(x.clone()))]
        except Exception as error:  # a forward may raise anything
            if out_of_memory(error):
                raise
            return None


def difference(found: list[Tensor] | None, true: list[Tensor], by_channel: bool = True) -> float:
    """The largest relative error of an output, as a whole or, `by_channel`, in its median one.

    The median shows what one huge channel would hide. A NaN counts as an infinite error.
    """
    if found is None or [t.shape for t in found] != [t.shape for t in true]:
        return math.inf
    errors = [0.0]
    for pair in zip(found, true, strict=True):
        ours, plain = (torch.atleast_2d(t.cpu().float()).movedim(1, 0).flatten(1) for t in pair)
        if not ours.equal(plain):
            gaps, sizes = (ours - plain).norm(dim=1), plain.norm(dim=1)
            errors.append(float(gaps.norm() / sizes.norm()))
            errors += [float((gaps / sizes)[sizes > 0].median())] * by_channel
    return math.inf if any(map(math.isnan, errors)) else max(errors)


@contextmanager
def _undone(model: nn.Module, device: torch.device) -> Iterator[None]:
    attributes = {module: dict(vars(module)) for module in model.modules()}
    buffers = [(m, *named) for m in attributes for named in m.named_buffers(recurse=False)]
    python, numpy = random.getstate(), np.random.get_state()
    # The run gets copies: writing values back would spoil a backward pass that is still to come.
    copies = {buffer: buffer.clone() for _, _, buffer in buffers}
    try:
        for module, name, buffer in buffers:
            setattr(module, name, copies[buffer])
        with devices.borrowing(device):
            yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
        for module, saved in attributes.items():
            vars(module).clear()
            vars(module).update(saved)
        random.setstate(python)
        np.random.set_state(numpy)


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping):
        yield from _tensors(list(output.values()))
    elif is_dataclass(output):
        yield from _tensors(vars(output))
    elif isinstance(output, (list, tuple)):
        for part in output:
            yield from _tensors(part)
