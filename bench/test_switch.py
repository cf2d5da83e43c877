"""Switching ResNet-18 between adapters, and the memory that each takes."""

import copy
import ctypes
import gc
import tracemalloc

import pytest
import torch

from dnc_ext import Adapters, prepare, save_adapter
from dnc_ext.models import load_backbone

EXTRA = 8  # adapters, over which the memory of one is averaged


class Heap(ctypes.Structure):
    """glibc's mallinfo2. Fields 4 and 7 are the bytes in use, mapped and in the arenas."""

    _fields_ = [("fields", ctypes.c_size_t * 10)]


def bytes_held(build):
    """By the result of `build()`. Large Python objects count twice, so this is an upper bound."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap

    def heap():
        gc.collect()
        fields = mallinfo().fields
        return fields[4] + fields[7]

    start = heap()
    tracemalloc.start()
    held = build()
    gc.collect()
    python, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    total = heap() - start + python
    del held
    return total


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("method", ["atoms", "norm", "dc-9", "lora-3", "full"])
def test_switch(race, tmp_path, method, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    source = load_backbone("resnet18.a1_in1k").to(device)
    adapted, paths = copy.deepcopy(source), {name: tmp_path / name for name in "ab"}
    prepare(adapted, method)
    for path in paths.values():
        for weight in adapted.parameters():
            weight.data += 1e-3 * torch.randn_like(weight) * weight.requires_grad
        save_adapter(adapted, path)

    sizes = f"{paths['a'].stat().st_size / 1e3:,.0f} KB on disk"
    if device == "cpu":
        _, few, many = (  # the first warms up
            bytes_held(lambda n=n: Adapters(source, dict.fromkeys(map(str, range(n)), paths["a"])))
            for n in (1, 1, 1 + EXTRA)
        )
        sizes += f", {(many - few) / EXTRA / 1e3:,.0f} KB in memory, the first {few / 1e6:.1f} MB"

    adapters = Adapters(source, paths)
    x = torch.randn(2, 3, 64, 64, device=device)
    with torch.no_grad():
        assert torch.equal(adapters.use("b")(x), adapted(x))
    runners = {
        "between adapters": lambda: [adapters.use(name) for name in ("b", "a")],
        "to and from the source": lambda: [adapters.use(name) for name in (None, "a")],
    }
    race(
        f"switch ResNet-18 on {device}{'' if method == 'atoms' else ', other methods'}",
        method,
        runners,
        ours="to and from the source",
        limit=5e-3 if method == "atoms" else None,
        rounds=51,
        calls=2,
        notes={"between adapters": sizes},
    )
