"""Choosing a device, and working on it."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from dnc_ext.errors import InputError, warn


def choose_device(name: str) -> torch.device:
    """The device of this name. "auto" is a GPU that torch can use, or else the CPU.

    Under torchrun, a GPU without an index is this process's own.
    """
    names = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        indices = range(torch.accelerator.device_count())
        names += [accelerator.type, *(f"{accelerator.type}:{index}" for index in indices)]
    chosen = name
    if name == "auto":
        chosen = next(kind for kind in ("cuda", "mps", "cpu") if kind in names)
    if "LOCAL_RANK" in os.environ:
        own = {"cuda": f"cuda:{os.environ['LOCAL_RANK']}", "mps": "cpu"}  # gloo has no mps
        chosen = own.get(chosen, chosen)
    if chosen not in names:
        raise InputError(f"there is no device '{chosen}'; torch finds {', '.join(names)} here")
    if reason := _unsupported(device := torch.device(chosen)):
        if name != "auto":
            raise InputError(f"cannot use {device}: {reason}")
        warn(f"using the CPU: {reason}")
        return torch.device("cpu")
    return device


def _unsupported(device: torch.device) -> str | None:
    """Machine code (sm) serves later cards of its generation, and PTX (compute) all later ones."""
    if device.type != "cuda":
        return None
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    with warnings.catch_warnings(action="ignore"):  # torch says the same in a dozen lines
        card = torch.cuda.get_device_capability(device)
    if not built or any(  # ROCm names its cards otherwise
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in built
    ):
        return None
    served = ", ".join(dict.fromkeys(f"{major}.{minor}" for _, major, minor in built))
    return (
        f"the {torch.cuda.get_device_name(device)} has compute capability {card[0]}.{card[1]}, but "
        f"torch {torch.__version__} was built for {served}; install a build for this card from "
        "pytorch.org"
    )


@contextmanager
def borrowing(device: torch.device) -> Iterator[None]:
    """With `device` as the current one, and with torch's generators put back afterwards."""
    cards, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),
        torch.random.fork_rng(cards, device_type=kind),
    ):
        yield


def seed(device: torch.device, number: int) -> None:
    """The generators that `borrowing` puts back, and no others."""
    torch.default_generator.manual_seed(number)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(number)


def upload(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """Moves values to the device without waiting for the work that is queued there."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
