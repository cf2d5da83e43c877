"""What a precision's name means on a device."""

from functools import cache

import torch

from dnc_ext.ops import native
from dnc_ext.ops.build import targets
from dnc_ext.ops.private_torch import can_use_amx

# Of the CPU kernels, which take the index. Only a token chain has the last.
PRODUCTS = ("float32", "bfloat16", "int16", "int8", "small int8")
INT16, INT8, SMALL_INT8 = range(2, 5)


def resolve_precision(name: str, device: torch.device) -> str:
    """The type of the products' operands: "float32", "bfloat16", "float16" or "int16".

    "int8" starts as "auto" does. The fast path then finds the layers that bear 8 bits.
    """
    if name not in ("auto", "int8"):
        return name
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    if native.backend(device) != "cpu" or targets.cpu_isa() == "portable":
        return "float32"
    # Twice the multiply-adds of float32 in an instruction, as in bfloat16, and less rounding.
    return "int16" if native.available(device) else "float32"


def packs_products(precision: str, device: torch.device) -> bool:
    """Whether our packed kernels multiply at this resolved precision, and not torch's."""
    return (
        native.backend(device) == "cpu"
        and not (precision == "bfloat16" and has_matrix_unit())
        and native.available(device)
    )


@cache
def multiplies_bytes() -> bool:
    """Whether the CPU has VNNI, which does twice as many 8-bit products as 16-bit ones."""
    return targets.cpu_isa() in ("avx512_vnni", "avx512_bf16")


def has_matrix_unit() -> bool:
    """Intel's AMX, which oneDNN uses for bfloat16. ATEN_CPU_CAPABILITY can rule it out."""
    return targets.cpu_isa().startswith("avx512") and can_use_amx()
