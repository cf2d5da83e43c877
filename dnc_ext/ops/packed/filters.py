"""Keeps a layer's packed filters for as long as its weights hold the same bits."""

from torch import Tensor

from dnc_ext.ops.packed.form import Form
from dnc_ext.ops.packed.operators import fingerprint, pack_filters

Key = tuple[object, ...]


class FilterCache:
    """One layer's filters for each pass. `fixed` promises that nothing writes to its weights."""

    def __init__(self, fixed: bool = False) -> None:
        self._fixed = fixed
        self._known: tuple[Tensor, Tensor | None, Key] | None = None
        self._kept: dict[bool, tuple[Form, Key, Tensor]] = {}

    def key(self, weight: Tensor, atoms: Tensor | None) -> Key:
        """By content: a write through `.data` or by a fused optimiser leaves no other sign."""
        if self._known and self._known[0] is weight and self._known[1] is atoms:
            return self._known[2]
        factors = (weight,) if atoms is None else (weight, atoms)
        key = tuple((f.shape, f.stride(), int(fingerprint(f.detach()))) for f in factors)
        self._known = (weight, atoms, key) if self._fixed else None
        return key

    def get(
        self, weight: Tensor, atoms: Tensor | None, form: Form, backward: bool, key: Key | None
    ) -> Tensor | None:
        """`key` is that of the forward pass. Without one the weights train, and none are kept."""
        kept = self._kept.pop(backward, None)
        if key is None:
            return None
        if kept is None or kept[:2] != (form, key):
            del kept  # before its successor takes memory
            filters = pack_filters(weight, atoms, form, backward)
            kept = form, self.key(weight, atoms) if backward else key, filters
        self._kept[backward] = kept
        return kept[2]
