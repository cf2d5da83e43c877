"""A dense CPU convolution on packed filters, with what follows it, in one pass each way."""

from dnc_ext.ops.packed.autograd import Layer, packed_conv
from dnc_ext.ops.packed.filters import FilterCache
from dnc_ext.ops.packed.form import Form

__all__ = ["FilterCache", "Form", "Layer", "packed_conv"]
