"""Finds the layers that can multiply in 8 bits, by what that does to the model's output."""

from collections.abc import Callable, Sequence
from typing import TypeVar

BYTE_TOLERANCE = 0.045  # the relative error of the output, on the images that it is measured on
MEASURED_IMAGES = 4
GROUPS = 12  # of consecutive layers; each costs one pass over those images

Layer = TypeVar("Layer")


def bearing_bytes(
    layers: Sequence[Layer], error: Callable[[frozenset[Layer]], float]
) -> frozenset[Layer]:
    """As many of `layers` as keep `error` within the tolerance, the least sensitive first.

    The layers' roundings are independent, so their errors add as squares. That is checked.
    """
    if error(frozenset(layers)) <= BYTE_TOLERANCE:
        return frozenset(layers)
    count = min(GROUPS, len(layers))
    groups = [
        frozenset(layers[len(layers) * i // count : len(layers) * (i + 1) // count])
        for i in range(count)
    ]
    errors = {group: error(group) for group in groups}
    taken, squares = [], 0.0
    for group in sorted(groups, key=errors.__getitem__):
        if (squares := squares + errors[group] ** 2) <= BYTE_TOLERANCE**2:
            taken.append(group)
    while taken and error(frozenset().union(*taken)) > BYTE_TOLERANCE:
        taken.pop()
    return frozenset().union(*taken)
