"""Decides what the teacher is made of, and whether training can add to the read-out."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dnc_ext.models import Description
from dnc_ext.recipes.neighbors.teacher import View, teacher_of, views_of, weights_of


@dataclass(frozen=True)
class Plan:
    """Made from the source model alone. A trained model's views cluster well because it was
    trained to make them, so they must not be weighed again.
    """

    weights: list[float]  # of the model's own views, and then of any second teacher's
    inner_weight: float  # of the view of all layers, among the model's own
    second_views: Sequence[View]

    @property
    def is_far(self) -> bool:
        """Whether the inner layers know these images better than the output does. Only then has
        the output something to learn from them."""
        return self.inner_weight > 0.5

    def teacher(self, own_views: Sequence[View]) -> Tensor:
        return teacher_of([view.vectors for view in (*own_views, *self.second_views)], self.weights)


def plan_for(own_views: Sequence[View], second: Description | None) -> Plan:
    second_views = [] if second is None else views_of(second)
    inner_weight = sum(weights_of(own_views)[1:])
    return Plan(weights_of([*own_views, *second_views]), inner_weight, second_views)
