"""Registers a function with torch's dispatcher, for less on each call than `custom_op` costs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("dnc_ext", "FRAGMENT")


def operator(name: str, fake: Callable[..., Any]) -> Callable[[Function], Function]:
    """Makes a function `torch.ops.dnc_ext.<name>`, whose outputs `fake` allocates.

    It must write to no argument, and run where no gradient is recorded: it has no derivative.
    """

    def register(function: Function) -> Function:
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"dnc_ext::{name}", fake, lib=_LIBRARY)
        return cast(Function, getattr(torch.ops.dnc_ext, name).default)

    return register
