"""What each CUDA kernel was measured to cost on a kind of card: shipped, or tuned on this machine.

A kernel that has no timing for a layer has an infinite cost there, so it never runs unasked.
"""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

from dnc_ext.errors import first_line, warn
from dnc_ext.files import write_atomically
from dnc_ext.ops import build
from dnc_ext.ops.conv import card
from dnc_ext.ops.conv.kernel import ConvShape, Costs
from dnc_ext.ops.private_torch import assume_constant_result

FORMAT = 1
SHIPPED = Path(__file__).with_name("cards")
UNKNOWN = math.inf, math.inf

Layer = tuple[object, ...]  # the precision, then a ConvShape without its batch and dtype
_Rows = tuple[tuple[Layer, tuple[tuple[int, Costs], ...]], ...]  # torch.compile can hold tuples


@dataclass
class Timings:
    measured_on: str = ""
    costs: dict[Layer, dict[int, dict[str, Costs]]] = field(default_factory=dict)  # batch, kernel
    disabled: dict[str, str] = field(default_factory=dict)  # what each faulty kernel did

    def add(self, layer: Layer, batch: int, costs: dict[str, Costs]) -> None:
        batches = self.costs.get(layer, {})
        batches[batch] = batches.get(batch, {}) | costs
        self.costs[layer] = dict(sorted(batches.items()))

    def update(self, other: "Timings") -> None:
        self.measured_on = other.measured_on or self.measured_on
        self.disabled |= other.disabled
        for layer, batches in other.costs.items():
            for batch, costs in batches.items():
                self.add(layer, batch, costs)

    def covers(self, shape: ConvShape) -> bool:
        batches = self.costs.get(layer_of(shape))
        return bool(batches) and min(batches or ()) <= shape.batch


def layer_of(shape: ConvShape) -> Layer:
    return card.precision(shape.dtype), *shape[1:-1]


def cost(name: str, shape: ConvShape, device: torch.device) -> Costs:
    """Between two timed batches, the worse of the two. Past the largest, that one."""
    wanted = layer_of(shape)
    for layer, batches in _rows(name, device):
        if layer == wanted:
            below = UNKNOWN
            for batch, here in batches:
                if shape.batch == batch:
                    return here
                if shape.batch < batch:
                    return max(here[0], below[0]), max(here[1], below[1])
                below = here
            return below
    return UNKNOWN


@assume_constant_result
def _rows(name: str, device: torch.device) -> _Rows:
    return _read_rows(name, card.card_of(device))


@cache
def _read_rows(name: str, gpu: card.Card) -> _Rows:
    timings = _known_once(gpu)
    return tuple(
        (layer, tuple((batch, costs.get(name, UNKNOWN)) for batch, costs in batches.items()))
        for layer, batches in timings.costs.items()
        if name not in timings.disabled and any(name in costs for costs in batches.values())
    )


def forget() -> None:
    """Makes the next choice read the files again."""
    _read_rows.cache_clear()
    _known_once.cache_clear()


def known(gpu: card.Card) -> Timings:
    """This machine's timings, and the shipped ones of kernels that have passed its check.

    A shipped table gives speeds only. A kernel has passed on a layer if it was timed there.
    """
    table, own = shipped(gpu), read(tuned_path(gpu))
    timings = Timings(disabled=table.disabled)
    for layer in table.costs.keys() & own.costs.keys():
        passed = {name for costs in own.costs[layer].values() for name in costs}
        for batch, costs in table.costs[layer].items():
            timings.add(layer, batch, {name: costs[name] for name in costs if name in passed})
    timings.update(own)
    return timings


def shipped(gpu: card.Card) -> Timings:
    return read(SHIPPED / f"{gpu.kind}.json")


_known_once = cache(known)


def tuned_path(gpu: card.Card) -> Path:
    key = hashlib.sha256(repr((gpu, card.driver(), source_hash())).encode()).hexdigest()[:16]
    return build.cache_folder() / f"timings-{gpu.kind}-{key}.json"


def source_hash() -> str:
    folder = build.CSRC / "cuda"
    files = sorted([*folder.glob("conv_*.cu"), *folder.glob("*.cuh")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def read(path: Path) -> Timings:
    """Empty if the file is missing, or was measured on other sources than ours."""
    if not path.exists():
        return Timings()
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] != FORMAT:
            raise ValueError(f"its format is {stored['format']}, not {FORMAT}")
        if stored["sources"] != source_hash():
            return Timings()
        timings = Timings(stored["measured_on"], disabled=dict(stored["disabled"]))
        for layer, batches in stored["layers"]:
            layer = tuple(tuple(part) if isinstance(part, list) else part for part in layer)
            for batch, costs in batches.items():
                pairs = {name: (float(f), float(b)) for name, (f, b) in costs.items()}
                timings.add(layer, int(batch), pairs)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        warn(f"ignoring {path} ({first_line(error)}); `dnc tune` writes it again")
        return Timings()
    return timings


def write(path: Path, timings: Timings) -> None:
    """One line for each layer, so that a change to a shipped file reads well."""
    head = {"format": FORMAT, "sources": source_hash(), "measured_on": timings.measured_on}
    layers = ",\n".join(json.dumps(row) for row in sorted(timings.costs.items()))
    start = json.dumps(head | {"disabled": timings.disabled}).removesuffix("}")
    write_atomically(path, f'{start}, "layers": [\n{layers}\n]}}\n'.encode())
    forget()
