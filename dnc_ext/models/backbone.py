"""Backbone: all that the rest of the library asks of a model, whatever its family."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor, nn

from dnc_ext.models import families
from dnc_ext.models.calling import features, unwrapped

# Of an image's inner statistics. It bounds a read-out's file, and more layers gained nothing.
MOST_STATISTICS = 8192

Network = Callable[[Tensor], Any]  # the model itself, or a faster way to call it
Seen = TypeVar("Seen")


class Description(NamedTuple):
    """What a model makes of N images."""

    output: Tensor  # (N, d)
    statistics: list[Tensor]  # each (N, c): a few for every inner layer that was watched


class Backbone(ABC):
    """A view of a model, which holds no state of its own. `backbone_of` finds the family.

    A family is a subclass, in a file of its own in `families/`.
    """

    precedence: ClassVar[int] = 1  # of the families that fit a model, the highest takes it
    statistics_per_layer: ClassVar[int]
    rate_share: ClassVar[float] = 1  # of a ConvNet's learning rate, that the family bears

    def __init__(self, model: nn.Module) -> None:
        self.model: Any = model

    @staticmethod
    @abstractmethod
    def fits(model: nn.Module) -> bool:
        """Whether the model is of this family. It must not import the family's library."""

    @abstractmethod
    def layers(self) -> list[nn.Module]:
        """The modules whose inputs show what the model knows at each depth, in order.

        Stored read-outs name them by their position, so this must stay the same for a model,
        also when it is divided or merged.
        """

    @abstractmethod
    def width(self, layer: nn.Module) -> int:
        """The channels of that layer's input."""

    @abstractmethod
    def statistics(self, seen: Tensor) -> list[Tensor]:
        """Sums one layer's input up over the image, as a few (N, c) in float32."""

    @abstractmethod
    def as_map(self, seen: Tensor) -> Tensor:
        """One layer's input as (N, c, h, w), for square images."""

    @abstractmethod
    def maps(self, x: Tensor) -> Tensor:
        """(N, C, H, W) → (N, d, h, w): the last features before they are pooled."""

    def linear_layers(self) -> list[nn.Module]:
        """The linear layers that do the model's main work, and so are worth dividing."""
        return []

    def nearest_size(self, size: int) -> int:
        """The side nearest to `size` that the model can take."""
        return size

    def working_size(self, published: int) -> int:
        """The side to adapt at, if the user gives none."""
        return published

    def position_names(self) -> list[str]:
        """The parameters whose shape depends on the size of the input."""
        return []

    def take_size(self, size: int) -> Callable[[], None]:
        """Makes the model take images of this side. Returns a function that undoes that."""
        return nothing_to_undo

    @contextmanager
    def at_size(self, size: int) -> Iterator[None]:
        undo = self.take_size(size)
        try:
            yield
        finally:
            undo()

    def inner_positions(self) -> list[int]:
        """Which of `layers` are worth describing. The first quarter sees little but edges and
        colours. Of a wide model, only every second or third layer is taken.
        """
        layers = self.layers()
        positions = range(len(layers) - 1, len(layers) // 4 - 1, -1)
        values = self.statistics_per_layer * sum(self.width(layers[p]) for p in positions)
        return sorted(positions[:: 1 + values // MOST_STATISTICS])

    def map_positions(self) -> list[int]:
        """Which of `layers` tell the classes of pixels apart: one at each quarter of the depth."""
        count = len(self.layers())
        return sorted({min(count * quarter // 4, count - 1) for quarter in (1, 2, 3, 4)} - {-1})

    def describe(self, network: Network, x: Tensor, positions: Sequence[int]) -> Description:
        """The output and the statistics of those `layers`, from one pass of `network`."""
        output, found = self.watch(network, x, positions, self.statistics)
        statistics = [part for parts in found for part in parts]
        if x.shape[1] > 3 and positions:
            # A model that was trained on RGB is nearly blind to the level of another band. Each
            # statistic weighs the same, so repeating the levels gives them about a seventh.
            statistics += [x.float().mean((2, 3))] * (len(statistics) // 6 + 1)
        return Description(output, statistics)

    def watch(
        self, network: Network, x: Tensor, positions: Sequence[int], read: Callable[[Tensor], Seen]
    ) -> tuple[Tensor, list[Seen]]:
        """The pooled output, and what `read` makes of the input of each of those `layers`.

        This puts hooks on the model while it runs, so two threads may not watch one model at once.
        """
        layers, found = self.layers() if positions else [], dict[int, Seen]()

        def note(position: int, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            found[position] = read(inputs[0])

        with ExitStack() as hooks:
            for p in positions:
                hooks.enter_context(layers[p].register_forward_pre_hook(partial(note, p)))
            output = features(network, x).float()
        # A layer may be skipped in eval mode, as an auxiliary head is.
        return output, [found[p] for p in positions if p in found]


def nothing_to_undo() -> None:
    """Unlike a lambda, it can be pickled."""


def backbone_of(model: nn.Module) -> Backbone:
    """The model as its family sees it. Any module that returns features is at least a ConvNet."""
    model = unwrapped(model)
    return next(family for family in _families() if family.fits(model))(model)


@cache
def _families() -> list[type[Backbone]]:
    names = (f"{families.__name__}.{each.name}" for each in pkgutil.iter_modules(families.__path__))
    found: list[type[Backbone]] = [import_module(name).FAMILY for name in names]
    return sorted(found, key=lambda family: -family.precedence)


def is_instance(model: nn.Module, library: str, *names: str) -> bool:
    """`isinstance` for classes of a library that takes seconds to import."""
    return any(
        base.__name__ in names and base.__module__.startswith(f"{library}.")
        for base in type(model).__mro__
    )
