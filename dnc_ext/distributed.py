"""Several processes that train one model. In a lone process, everything here does nothing.

Each collective must be reached by every rank, with tensors on the device of its backend.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dnc_ext.errors import DncError, InputError, failing_as

Value = TypeVar("Value")


def ranks() -> int:
    """How many processes train together."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if ranks() > 1 else 0


def leads() -> bool:
    """Whether this is the one process that should print and write."""
    return rank() == 0


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Joins torchrun's group, if it started this process and others. Yields the rank's device:
    a GPU without an index becomes that of the local rank."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or ranks() > 1:
        yield device
        return
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", "0")) if device.index is None else device.index
        if index >= (count := torch.cuda.device_count()):
            raise InputError(f"this process needs GPU {index}, but torch finds {count} here")
        torch.cuda.set_device(device := torch.device("cuda", index))
    with failing_as("cannot join the other processes", ValueError, dist.DistError, kind=DncError):
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Gives each tensor rank 0's values, in place."""
    for tensor in tensors if ranks() > 1 else ():
        values = tensor.detach().contiguous()
        dist.broadcast(values.view(-1).view(torch.uint8), 0)
        tensor.detach().copy_(values)


def shared(value: Value) -> Value:
    """Rank 0's `value`, which must pickle."""
    values = [value]
    if ranks() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def gathered(value: Value) -> list[Value]:
    """Every rank's `value`, which must pickle."""
    values = [value] * ranks()
    if ranks() > 1:
        dist.all_gather_object(values, value)
    return values


def require_same(values: dict[str, Any]) -> None:
    """Raises on every rank if one of these values differs between any two."""
    first, *others = gathered(values)
    for name, value in first.items():
        if any(other.get(name) != value for other in others):
            raise InputError(f"every rank must make the same call, but they differ in {name}")


def unite(model: nn.Module) -> None:
    """Gives every rank the weights and buffers of rank 0."""
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    shapes = {name: [*tensor.shape, tensor.requires_grad] for name, tensor in tensors.items()}
    require_same({"the model's tensors": shapes})
    broadcast(tensors.values())


def average(tensors: list[Tensor]) -> None:
    """Replaces each tensor by its mean over the ranks, in one message."""
    if ranks() == 1:
        return
    dist.all_reduce(flat := torch.cat([tensor.flatten() for tensor in tensors]))
    means = flat.div_(ranks()).split([tensor.numel() for tensor in tensors])
    for tensor, mean in zip(tensors, means, strict=True):
        tensor.copy_(mean.view(tensor.shape))


def spread(function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """`function(batch)` on every rank, each computing a share of the rows.

    If every rank takes the same loss of the result, the `average` of their gradients is the
    gradient of one process.
    """
    if not 1 < ranks() <= len(batch):
        return function(batch)
    start, stop = (len(batch) * edge // ranks() for edge in (rank(), rank() + 1))
    with _JoinedStatistics():
        rows = function(batch[start:stop])
    return _Sum.apply(F.pad(rows, (0, 0) * (rows.ndim - 1) + (start, len(batch) - stop)))


class _Sum(torch.autograd.Function):
    """The sum over the ranks. Every rank reads it, so its gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        dist.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)


class _JoinedStatistics(TorchFunctionMode):
    """Live BatchNorm over all ranks' rows. torch's SyncBatchNorm needs a GPU, and replaces the
    modules, which loses what a subclass adds; this takes over only their call of batch_norm."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"] and isinstance(args[0], Tensor):
            return _joined_batch_norm(*args, **kwargs)
        return func(*args, **kwargs or {})


def _joined_batch_norm(
    x: Tensor,  # (this rank's rows, channels, ...)
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    last = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
    # In float64, a difference of mean squares keeps the variance of a channel far from zero.
    var, mean = (part.double() for part in torch.var_mean(last.flatten(0, -2), 0, correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, var + mean**2])
    count, total, squares = _Sum.apply(moments * (x.numel() // len(mean)))
    mean = total / count
    var = squares / count - mean**2
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean.detach().to(running_mean), momentum)
        running_var.lerp_((var * count / (count - 1)).detach().to(running_var), momentum)
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    y = (last - mean.to(last)) * scale.to(last)
    return (y if bias is None else y + bias).to(x.dtype).movedim(-1, 1)
