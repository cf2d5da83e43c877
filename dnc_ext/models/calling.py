"""Calling any module that returns features."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from dnc_ext.errors import InputError, first_line, out_of_memory

OUTPUTS = ("pooler_output", "last_hidden_state", "logits")
WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel, AveragedModel


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any wrappers of torch.compile, DDP, DataParallel and weight averaging."""
    if not hasattr(model, "modules"):
        raise InputError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    while isinstance(model, WRAPPERS) or type(model).__name__ == "OptimizedModule":
        model = next(model.children())
    return model


def features(model: Callable[[Tensor], Any], x: Tensor) -> Tensor:
    """(N, C, H, W) → (N, d). A model that returns maps (N, d, h, w) has them averaged."""
    output = model(x)
    if isinstance(output, Mapping):  # transformers wraps its results
        output = next((output[key] for key in OUTPUTS if key in output), output)
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"the model must return features (N, d) or (N, d, h, w), not {found}")
    return output.mean((2, 3)) if output.ndim == 4 else output


def device_of(model: nn.Module) -> torch.device:
    first = next(chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in model.parameters()), torch.float32)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards gives each module its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        if any(training for _, training in modes):  # setting a mode is slow beside one image's pass
            model.eval()
    except NotImplementedError as error:
        raise InputError(
            "the model has no eval mode, as after torch.export; pass the module it was made from"
        ) from error
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                module.training = training


@contextmanager
def trying_size(size: int, *refusals: type[Exception]) -> Iterator[None]:
    """Around a first call of the model at this size. `refusals` add to torch's and timm's."""
    refusals += RuntimeError, AssertionError  # timm asserts a fixed input size
    try:
        yield
    except refusals as error:
        if out_of_memory(error):
            raise
        raise InputError(
            f"the model cannot take images of size {size}: {first_line(error)}"
        ) from error
