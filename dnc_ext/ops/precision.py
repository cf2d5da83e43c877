"""What a precision's name means on a device."""

import torch

from dnc_ext.errors import InputError

PRECISIONS = ("auto", "float32", "bfloat16")


def check_precision(name: str) -> None:
    if name not in PRECISIONS:
        raise InputError(f"unknown precision {name!r}; choose from {', '.join(PRECISIONS)}")


def resolve_precision(name: str, device: torch.device) -> str:
    """The type of the products' operands: "float32", "bfloat16", "float16" or "int16"."""
    check_precision(name)
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    return "float32"
