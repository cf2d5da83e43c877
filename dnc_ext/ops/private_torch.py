"""All that we ask of torch by a private name, since no public one gives the same answer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _BatchNorm

Function = TypeVar("Function", bound=Callable[..., Any])

BatchNorm = _BatchNorm  # the base of every kind, and of other libraries' kinds


def assume_constant_result(function: Function) -> Function:
    """As torch.compiler's, which imports the whole compiler: that takes as long as torch itself."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def under_torch_func() -> bool:
    """The public torch.func.debug_unwrap tells too, but torch.compile cannot trace it."""
    return torch._C._are_functorch_transforms_active()


def can_use_amx() -> bool:
    """Unlike the processor's flags, this also asks the operating system."""
    return torch.cpu._init_amx()


def pre_hooks(module: nn.Module) -> tuple[Callable[..., Any], ...]:
    return tuple(module._forward_pre_hooks.values())


def forward_hooks(module: nn.Module) -> tuple[Callable[..., Any], ...]:
    return *pre_hooks(module), *module._forward_hooks.values()


def has_hooks(module: nn.Module, plain_pre_hooks: bool = True) -> bool:
    """Without `plain_pre_hooks`, a forward pre-hook counts only if it takes keywords."""
    pre = module._forward_pre_hooks if plain_pre_hooks else module._forward_pre_hooks_with_kwargs
    return bool(
        pre or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    )


@contextmanager
def without_hooks(model: nn.Module) -> Iterator[None]:
    """Within the block, none of the model's modules has a hook."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    tables = [getattr(module, kind) for module in model.modules() for kind in kinds]
    saved = [(table, dict(table)) for table in tables if isinstance(table, dict) and table]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


def with_children(module: nn.Module, change: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """A shallow copy, with the same parameters and hooks, whose children are `change`d."""
    clone = object.__new__(type(module))
    children = {n: None if child is None else change(child) for n, child in module._modules.items()}
    vars(clone).update(vars(module), _modules=children)
    return clone


def has_global_hooks() -> bool:
    return bool(
        modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )
