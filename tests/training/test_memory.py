import ctypes
import platform
import resource
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from dnc_ext.data import load_digits
from dnc_ext.training import memory, reusing_memory
from tests.recipes.test_conform import run, small_model

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")

FORDBLKS = 8  # the free bytes, among the ten fields of <malloc.h>'s mallinfo2


class HeapInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def free_heap_bytes():
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo2.restype = HeapInfo
    return mallinfo2().fields[FORDBLKS]


def keeps_freed_memory():
    def megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20

    # Too large for any hole that other tests left, where it would stay whatever the settings.
    block = torch.empty(free_heap_bytes() + (128 << 20), dtype=torch.uint8)
    block[: 128 << 20] = 1
    held = megabytes()
    del block
    return megabytes() > held - 32


@pytest.mark.parametrize(
    ("context", "limit", "kept"),
    [(nullcontext, 1e9, False), (reusing_memory, 1e9, True), (reusing_memory, 1e3, False)],
)
def test_memory_is_kept_only_on_request_and_for_a_small_step(context, limit, kept, monkeypatch):
    monkeypatch.setattr(memory, "MOST_KEPT_BYTES", limit)
    found, images = [], load_digits().split(8)[0]
    with context():
        run(small_model(), images, steps=1, on_step=lambda *_: found.append(keeps_freed_memory()))
    assert (found, keeps_freed_memory()) == ([kept], False)
