"""What the kernels need to know of the GPU, and of torch's settings."""

import subprocess
from functools import cache
from typing import NamedTuple

import torch

from dnc_ext.ops.private_torch import assume_constant_result

HOPPER = 90


class Card(NamedTuple):
    name: str
    capability: int  # 90 for 9.0
    multiprocessors: int

    @property
    def kind(self) -> str:
        """Cards of one kind get the same tiles and grids, as an H100 SXM and an H200 do."""
        return f"sm{self.capability}x{self.multiprocessors}"


def card_of(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    return Card(found.name, 10 * found.major + found.minor, found.multi_processor_count)


@cache
def driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True).stdout.partition("\n")[0]
    except FileNotFoundError:  # a container may have the driver's libraries alone
        return "unknown"


@assume_constant_result
def capability(device: torch.device) -> int:
    return card_of(device).capability


@assume_constant_result
def precision(dtype: torch.dtype) -> str:
    """The dtype's name, or "tf32" for float32 while torch lets cuDNN's convolutions use it."""
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    if dtype == torch.float32 and settings.fp32_precision == "tf32":
        return "tf32"
    return str(dtype).removeprefix("torch.")
