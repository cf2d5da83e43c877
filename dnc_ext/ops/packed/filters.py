"""Keeps a layer's packed filters for as long as its weights hold the same bits."""

from torch import Tensor

from dnc_ext.ops.packed.form import Form
from dnc_ext.ops.packed.operators import fingerprint, pack_filters

Key = tuple[int, ...]


def key_of(weight: Tensor, atoms: Tensor | None) -> Key:
    """By content, since a write through `.data` or by a fused optimiser leaves no other sign."""
    return tuple(int(fingerprint(factor)) for factor in (weight, atoms) if factor is not None)


class FilterCache:
    """One layer's filters for each pass."""

    def __init__(self) -> None:
        self._kept: dict[bool, tuple[Form, Key, Tensor]] = {}

    def get(
        self, weight: Tensor, atoms: Tensor | None, form: Form, backward: bool, key: Key | None
    ) -> Tensor:
        """`key` is that of the forward pass, or None for weights that change at every step."""
        kept = self._kept.pop(backward, None)
        if kept is None or kept[:2] != (form, key):
            del kept  # before its successor takes memory
            filters: Tensor = pack_filters(weight, atoms, form, backward)
            if key is None:
                return filters
            kept = form, key_of(weight, atoms) if backward else key, filters
        self._kept[backward] = kept
        return kept[2]
