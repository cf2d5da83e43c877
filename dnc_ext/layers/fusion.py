"""The fast path under its names of release 0.1."""

from dnc_ext.layers.fast_path import Coverage, FastPath

fuse = Fused = FastPath
Fusion = Coverage
