"""Low-rank updates of a weight: LoRA, LoHa and LoKr. Each starts at zero, and has α = 1."""

import math

import torch
from torch import Tensor, nn

from dnc_ext.settings import between

MAX_RANK = 1024


def check_rank(rank: int | None) -> None:
    between(1, MAX_RANK).require("the rank", rank)


class Update(nn.Module):
    """Holds the factors of a change to a tensor (n, c, …). Calling it gives that change."""

    kind: str  # its name in methods and in adapter files

    def __init__(self, shape: torch.Size, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        check_rank(rank)
        self.shape, self.rank = shape, rank
        self.create_factors(generator)

    def create_factors(self, generator: torch.Generator) -> None:
        raise NotImplementedError

    def product(self) -> Tensor:
        """The change before scaling, in row-major order."""
        raise NotImplementedError

    def forward(self) -> Tensor:
        return self.product().reshape(self.shape) / self.rank

    def extra_repr(self) -> str:
        return f"rank={self.rank}"


class LoRA(Update):
    """up·down. As in microsoft/LoRA, a k×k kernel is an nk×ck matrix, whose rank is r·k.

    Any other tensor, and a depthwise kernel, has a row per output and the rank r.
    """

    kind = "lora"

    def create_factors(self, generator: torch.Generator) -> None:
        k = self.shape[2] if len(self.shape) == 4 and self.shape[1] > 1 else 1
        rows = self.shape[0] * k
        self.up = _zeros(rows, self.rank * k)
        self.down = _kaiming(self.rank * k, self.shape.numel() // rows, generator)

    def product(self) -> Tensor:
        return self.up @ self.down


class LoHa(Update):
    """(up1·down1) ⊙ (up2·down2), with a row per output."""

    kind = "loha"

    def create_factors(self, generator: torch.Generator) -> None:
        rows, columns = self.shape[0], self.shape[1:].numel()
        self.up1 = _kaiming(rows, self.rank, generator)
        self.down1 = _kaiming(self.rank, columns, generator)
        self.up2 = _kaiming(rows, self.rank, generator)
        self.down2 = _zeros(self.rank, columns)

    def product(self) -> Tensor:
        return (self.up1 @ self.down1) * (self.up2 @ self.down2)


class LoKr(Update):
    """outer ⊗ inner, n₁×c₁ and n₂×c₂k², with n = n₁n₂ and c = c₁c₂ nearest to square.

    If r < max(n₂, c₂)/2, inner is up·down.
    """

    kind = "lokr"

    def create_factors(self, generator: torch.Generator) -> None:
        (n1, n2), (c1, c2) = map(_squarest, self.shape[:2])
        columns = c2 * self.shape[2:].numel()
        self.outer = _zeros(n1, c1)
        self.factored = 2 * self.rank < max(n2, c2)
        if self.factored:
            self.up = _kaiming(n2, self.rank, generator)
            self.down = _kaiming(self.rank, columns, generator)
        else:
            self.inner = _kaiming(n2, columns, generator)

    def product(self) -> Tensor:
        inner = self.up @ self.down if self.factored else self.inner
        return self.outer[:, None, :, None] * inner[None, :, None, :]


UPDATES = {update.kind: update for update in (LoRA, LoHa, LoKr)}


def _zeros(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(rows, columns, device="cpu"))


def _kaiming(rows: int, columns: int, generator: torch.Generator) -> nn.Parameter:
    """nn.Linear's initial values, drawn on the CPU so that a seed means the same everywhere."""
    values = torch.empty(rows, columns, device="cpu")
    return nn.Parameter(nn.init.kaiming_uniform_(values, math.sqrt(5), generator=generator))


def _squarest(count: int) -> tuple[int, int]:
    small = next(i for i in range(math.isqrt(count), 0, -1) if count % i == 0)
    return small, count // small
