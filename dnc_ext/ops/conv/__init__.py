"""The atom convolution: its kernels, the table that lists them, and the choice among them."""

from dnc_ext.ops.conv.composed import autocast_dtype, compose
from dnc_ext.ops.conv.functional import Size, atom_conv2d, convolve, pad_evenly, pair
from dnc_ext.ops.conv.kernel import Plan
from dnc_ext.ops.conv.table import check_algorithm

__all__ = [
    "Plan",
    "Size",
    "atom_conv2d",
    "autocast_dtype",
    "check_algorithm",
    "compose",
    "convolve",
    "pad_evenly",
    "pair",
]
