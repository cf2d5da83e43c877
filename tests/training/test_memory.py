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


def keeps_freed_memory():
    def megabytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20

    block = torch.ones(32 << 20)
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
