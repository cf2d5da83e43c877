"""Keeps a CPU step's memory for the next step, as torch's allocator does on a GPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from <malloc.h>
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# glibc cannot report its settings. These are where its own tuning ends once tensors come and go.
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}
RETURNING = USUAL | {M_MMAP_THRESHOLD: 1 << 20}
MOST_KEPT_BYTES = 1.2e9  # of a step's saved tensors; with more, a kept heap would near 4 GB


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """glibc hands each large freed tensor back to the system, which faults it in again page by
    page. In this context it keeps them; on leaving, it hands back all that is free."""
    if not _uses_glibc(device):
        yield
        return
    _tune(KEEPING)
    try:
        yield
    finally:
        _tune(USUAL)
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def weighing_step(device: torch.device) -> Iterator[None]:
    """For the first step within `reusing_memory`: ends the reuse if the step is large.

    A kept heap grows to about twice its tensors. An aligned request is padded, so it does not fit
    the hole that a tensor of its own size left, and small blocks keep the holes from merging.
    """
    if not _uses_glibc(device):
        yield
        return
    saved: dict[int, int] = {}  # the bytes at each address

    def weigh(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    _tune(RETURNING)
    with saved_tensors_hooks(weigh, lambda tensor: tensor):
        yield
    if sum(saved.values()) <= MOST_KEPT_BYTES:
        _tune(KEEPING)


def returning_memory(device: torch.device) -> None:
    """Within `reusing_memory`: ends the reuse until a step has been weighed."""
    if _uses_glibc(device):
        _tune(RETURNING)


def _uses_glibc(device: torch.device) -> bool:
    return device.type == "cpu" and platform.libc_ver()[0] == "glibc"


def _tune(settings: dict[int, int]) -> None:
    for setting in settings.items():
        ctypes.CDLL(None).mallopt(*setting)
