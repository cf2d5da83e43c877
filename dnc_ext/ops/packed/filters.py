"""Keeps a layer's packed filters for as long as its weights hold the same bits."""

from collections.abc import Callable

from torch import Tensor

from dnc_ext.ops.packed.form import Form
from dnc_ext.ops.packed.operators import fingerprint, pack_filters

Key = tuple[object, ...]


class FilterCache:
    """One layer's filters for each pass. `fixed` promises that nothing writes to its weights."""

    def __init__(self, fixed: bool = False) -> None:
        self._fixed = fixed
        self._known: tuple[tuple[Tensor | None, ...], Key] | None = None
        self._kept: dict[bool, tuple[Key, Tensor]] = {}

    def key(self, *factors: Tensor | None) -> Key:
        """By content: a write through `.data` or by a fused optimiser leaves no other sign."""
        if self._known and list(map(id, self._known[0])) == list(map(id, factors)):
            return self._known[1]
        given = (factor.detach() for factor in factors if factor is not None)
        key = tuple((factor.shape, factor.stride(), fingerprint(factor)) for factor in given)
        self._known = (factors, key) if self._fixed else None
        return key

    def kept(self, backward: bool, key: Key, pack: Callable[[], Tensor]) -> Tensor:
        """The filters that were packed under this key, or else fresh ones."""
        if self._kept.get(backward, [None])[0] != key:
            self._kept.pop(backward, None)  # before its successor takes memory
            self._kept[backward] = key, pack()
        return self._kept[backward][1]

    def get(
        self, weight: Tensor, atoms: Tensor | None, form: Form, backward: bool, key: Key | None
    ) -> Tensor | None:
        """`key` is that of the forward pass. Without one the weights train, and none are kept."""
        if key is None:
            self._kept.pop(backward, None)
            return None
        if backward and self._kept.get(backward, [None])[0] != (form.options, key):
            key = self.key(weight, atoms)  # they may have changed since
        return self.kept(
            backward, (form.options, key), lambda: pack_filters(weight, atoms, form, backward)
        )
