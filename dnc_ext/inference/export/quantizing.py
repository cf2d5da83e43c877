"""Which layers bear 8 bits: each one's harm is measured, and the harmed ones stay in float."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from dnc_ext.errors import DncError
from dnc_ext.inference.export.integer_graph import IntegerGraph, Layer, Plan, Precision, Ranges
from dnc_ext.inference.export.runtime import MOST_NOISE, features_of, noise_of, session_of
from dnc_ext.progress import Progress, progress_bar

# For each attempt, the noise that the layers' own may add up to.
BUDGETS = MOST_NOISE / 2, MOST_NOISE / 8, MOST_NOISE / 32

Harms = Mapping[Layer, Sequence[float]]  # the noise that a layer alone makes, in each `Precision`


def attempts(
    file: bytes, typical: Iterable[Tensor], probes: Sequence[Tensor], progress: Progress
) -> Iterator[tuple[Plan, bytes]]:
    """Quantised files, from the fastest to the most exact.

    The `typical` batches give the activations' ranges. The few of `probes` run once for each layer
    and precision, but only if a second file is asked for.
    """
    if not (graph := IntegerGraph(file)).layers:
        raise DncError("the model has no convolution or matrix product to quantise")
    ranges, plan = _ranges(graph, typical), {layer: layer.fastest for layer in graph.layers}
    yield plan, graph.quantized(plan, ranges)
    exact, harms = features_of(file, probes), {}
    with progress_bar("Finding the harmed layers", len(plan), progress) as advance:
        for layer in graph.layers:
            alone = ({layer: each} for each in Precision if Precision.FLOAT < each <= layer.fastest)
            found = (features_of(graph.quantized(each, ranges), probes) for each in alone)
            harms[layer] = [0.0, *(noise_of(features, exact) for features in found)]
            advance()
    for budget in BUDGETS:
        if (safer := planned(harms, budget)) != plan and any(safer.values()):
            yield (plan := safer), graph.quantized(safer, ranges)


def planned(harms: Harms, budget: float) -> dict[Layer, Precision]:
    """The layers' errors are nearly independent, so their noises add. Half the budget may go to a
    small file, and the rest goes to a fast one.
    """
    plan, spent = dict.fromkeys(harms, Precision.FLOAT), 0.0
    for layer in sorted(harms, key=lambda each: harms[each][Precision.STORED] / each.weights):
        if spent + (harm := harms[layer][Precision.STORED]) <= budget / 2:
            plan[layer], spent = Precision.STORED, spent + harm
    added = {each: harms[each][-1] - harms[each][Precision.STORED] for each in plan if plan[each]}
    for layer in sorted(added, key=added.__getitem__):
        if spent + added[layer] <= budget:
            plan[layer], spent = layer.fastest, spent + added[layer]
    return plan


def _ranges(graph: IntegerGraph, batches: Iterable[Tensor]) -> Ranges:
    if not graph.activations:
        return {}
    session = session_of(graph.measuring())
    ends = np.array([session.run(None, {"images": batch.numpy()}) for batch in batches])
    lows, highs = ends[:, ::2].min(0).tolist(), ends[:, 1::2].max(0).tolist()
    return dict(zip(graph.activations, zip(lows, highs, strict=True), strict=True))
