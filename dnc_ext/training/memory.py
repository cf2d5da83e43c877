"""Keeps a CPU step's memory for the next step, as torch's allocator does on a GPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from <malloc.h>
KEEPING = {M_MMAP_MAX: 0, M_TRIM_THRESHOLD: -1}
# glibc cannot report its settings. These are where its own tuning ends once tensors come and go.
USUAL = {M_MMAP_MAX: 65536, M_MMAP_THRESHOLD: 32 << 20, M_TRIM_THRESHOLD: 64 << 20}
RETURNING = USUAL | {M_MMAP_THRESHOLD: 1 << 20}
MOST_KEPT_BYTES = 1.2e9  # of a step's saved tensors; with more, a kept heap would near 4 GB

_allowed = ContextVar("tuning the allocator", default=False)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Speeds up training on a CPU under glibc, which otherwise hands each large freed tensor back
    to the system and faults it in again. The commands use this; no library call does.

    It affects the whole process, and glibc never again tunes its thresholds by itself.

        with reusing_memory():
            conform(model, images)
    """
    token = _allowed.set(platform.libc_ver()[0] == "glibc")
    tune(KEEPING)
    try:
        yield
    finally:
        tune(USUAL)
        _allowed.reset(token)


@contextmanager
def weighing_step() -> Iterator[None]:
    """For the first step: ends the reuse if the step is large.

    A kept heap grows to about twice its tensors. An aligned request is padded, so it does not fit
    the hole that a tensor of its own size left, and small blocks keep the holes from merging.
    """
    if not _allowed.get():
        yield
        return
    saved: dict[int, int] = {}  # the bytes at each address

    def weigh(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and tensor.is_cpu:
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    tune(RETURNING)
    with saved_tensors_hooks(weigh, lambda tensor: tensor):
        yield
    if sum(saved.values()) <= MOST_KEPT_BYTES:
        tune(KEEPING)


def tune(settings: dict[int, int]) -> None:
    """Within `reusing_memory` only. Also hands back all that is free."""
    if _allowed.get():
        libc = ctypes.CDLL(None)
        for setting in settings.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
