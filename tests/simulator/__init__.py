"""Runs the CUDA sources on the host. docs/internals/cuda-kernels.md says what that shows."""

from functools import cache
from pathlib import Path

import torch

from dnc_ext.ops import build, native
from dnc_ext.ops.build import targets
from dnc_ext.ops.conv import card as cards

HERE = Path(__file__).parent

# Few multiprocessors, so that persistent blocks loop even on small inputs.
CARDS = {
    "ampere": {"capability": 86, "multiprocessors": 3, "shared_bytes": 99 * 1024},
    "hopper": {"capability": 90, "multiprocessors": 3, "shared_bytes": 227 * 1024},
}


def target():
    compiler = build.tools.host_compiler()
    flags = ("-x", "c++", "-std=c++20", "-O1", "-fPIC", "-fvisibility=hidden")
    checks = ("-fno-strict-aliasing", "-fsanitize=alignment")
    return build.Target(
        name="simulator",
        sources=(*sorted((build.CSRC / "cuda").glob("*.cu")), *sorted(HERE.glob("*.c[pu]*"))),
        compile=(*compiler, *flags, *checks),
        link=compiler,
        include=(HERE, build.CSRC),  # ours first: they stand in for CUDA's headers and the PTX
    )


@cache
def library():
    return build.import_library(build.build(target()))


def configure(card="ampere", seed=0, **changes):
    """Chooses the card, and the seed of the order in which blocks, warps and lanes run."""
    library().launch("configure_simulator", {"seed": seed, **CARDS[card], **changes}, 1, 0, 0)


def install(monkeypatch, card="ampere"):
    """Sends CPU tensors to the simulated CUDA kernels, until `monkeypatch` is undone."""
    configure(card)
    monkeypatch.setattr(native, "backend", lambda device: "cuda")
    simulated = cards.Card(f"simulated {card}", CARDS[card]["capability"], 3)
    monkeypatch.setattr(cards, "card_of", lambda device: simulated)
    for name in "cuda", *targets.convolution_libraries().values():
        monkeypatch.setitem(native.found.libraries, name, library())
    return torch.device("cpu")
