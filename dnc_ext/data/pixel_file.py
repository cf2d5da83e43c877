from collections.abc import Sequence

from torch import Tensor

from dnc_ext.data.pixel_store import PixelStore

PixelFile, Index = PixelStore, Tensor | slice | int | Sequence[int]
