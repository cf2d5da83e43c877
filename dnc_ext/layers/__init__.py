"""Modules that stand in for a backbone's own."""

from dnc_ext.layers.atom_conv import AtomConv2d
from dnc_ext.layers.atom_linear import AtomLinear
from dnc_ext.layers.updated import UpdatedLayer

AtomLayer = AtomConv2d | AtomLinear  # each has `atoms` and `coefficients`

__all__ = ["AtomConv2d", "AtomLayer", "AtomLinear", "UpdatedLayer"]
