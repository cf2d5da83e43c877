"""Decides what the teacher is made of, and whether training can add to the read-out."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dnc_ext.recipes.neighbors.teacher import View, teacher_of

# The view in which the images form the clearest clusters is mostly the one that knows their
# classes. An output has fewer dimensions, and so clusters somewhat better even if it knows no more.
CLUSTERING_POWER = 20  # a view that clusters 3.5% better gets twice the weight
OUTPUT_DISCOUNT = 0.88
LEAST_OUTPUT_WEIGHT = 0.2
FAR_RATIO = 1.1  # by which the inner layers must cluster better than the output


@dataclass(frozen=True)
class Plan:
    """Made from the source model alone. A trained model's views cluster well because it was
    trained to make them, so they must not be weighed again.
    """

    weights: list[float]  # of the model's own views, and then of the `others`
    others: Sequence[View]  # of the enlarged images, or by a second teacher
    inner_weight: float  # of the inner layers in the read-out
    is_far: bool  # whether the output has much to learn from the inner layers

    def teacher(self, own: Sequence[View]) -> Tensor:
        return teacher_of([view.vectors for view in (*own, *self.others)], self.weights)


def plan_for(own: Sequence[View], others: Sequence[View] = ()) -> Plan:
    output, *inner = others or own  # the closer look tells better
    is_far = any(view.clustering > FAR_RATIO * output.clustering for view in inner)
    return Plan(weights_of([*own, *others]), others, sum(weights_of(own)[1:]), is_far)


def weights_of(views: Sequence[View]) -> list[float]:
    """They sum to 1."""
    outputs = torch.tensor([not view.is_inner for view in views])
    clusterings = torch.tensor([view.clustering for view in views])
    logits = CLUSTERING_POWER * clusterings.where(~outputs, OUTPUT_DISCOUNT * clusterings).log()
    of_outputs = logits.where(outputs, -torch.inf).softmax(0)
    return logits.softmax(0).lerp(of_outputs, LEAST_OUTPUT_WEIGHT).tolist()
