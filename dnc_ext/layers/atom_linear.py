"""AtomLinear: nn.Linear with each small block of its weight a frozen mix of the layer's atoms."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.errors import InputError
from dnc_ext.layers.replacing import copy_as_parameter, hidden_behaviour
from dnc_ext.ops.blocks import as_blocks, compose_blocks

DEFAULT_ATOMS = 64


class AtomLinear(nn.Module):
    """A drop-in for nn.Linear whose weight, cut into s×s blocks, is `coefficients @ atoms`.

    `atoms` (s², s, s) train, and `coefficients` (n/s, c/s, s²) are frozen. Each atom starts as one
    place of a block, so the coefficients start as the weight's own values.

    Args:
        in_features, out_features, bias, device, dtype: As for nn.Linear.
        num_atoms: At most so many. s is the largest side that divides both counts of features, and
            whose blocks these atoms can all express.

    Raises:
        InputError: `num_atoms` is under 1.

    Example:
        >>> layer = AtomLinear(384, 1536)
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        num_atoms: int = DEFAULT_ATOMS,
    ) -> None:
        super().__init__()
        self._adopt(nn.Linear(in_features, out_features, bias, device, dtype), num_atoms)

    def _adopt(self, source: nn.Linear | nn.Conv2d, num_atoms: int) -> None:
        if num_atoms < 1:
            raise InputError(f"num_atoms must be at least 1, got {num_atoms}")
        weight, bias = source.weight.detach().flatten(1), source.bias
        self.out_features, self.in_features = weight.shape
        sides = range(math.isqrt(num_atoms), 0, -1)
        side = next(s for s in sides if math.gcd(*weight.shape) % s == 0)
        self.atoms = copy_as_parameter(torch.eye(side**2).view(-1, side, side), weight, True)
        self.coefficients = copy_as_parameter(as_blocks(weight, side), weight, False)
        own = None if bias is None else copy_as_parameter(bias, bias, bias.requires_grad)
        self.register_parameter("bias", own)
        self.training = source.training

    @property
    def num_atoms(self) -> int:
        return self.atoms.shape[0]

    @property
    def weight(self) -> Tensor:
        """(n, c). Composed at each read, so writing to it changes nothing."""
        return _compose(self.atoms, self.coefficients)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    @staticmethod
    def refusal(layer: nn.Module) -> str | None:
        """Why replacing `layer` would change what it computes, or None if it would not."""
        if isinstance(layer, nn.Linear):
            return hidden_behaviour(layer, nn.Linear)
        pointwise = {"kernel_size": (1, 1), "padding": (0, 0), "groups": 1}
        if isinstance(layer, nn.Conv2d) and pointwise.items() <= vars(layer).items():
            return hidden_behaviour(layer, nn.Conv2d)
        return f"{type(layer).__name__} is neither an nn.Linear nor a dense 1×1 convolution"

    @staticmethod
    def from_linear(layer: nn.Linear | nn.Conv2d, num_atoms: int = DEFAULT_ATOMS) -> "AtomLinear":
        """A layer with exactly the weight and bias of this linear layer or 1×1 convolution."""
        if reason := AtomLinear.refusal(layer):
            raise InputError(f"cannot convert this layer: {reason}")
        divided = (AtomPointwise if isinstance(layer, nn.Conv2d) else AtomLinear)(
            1, 1, False, "meta"
        )
        divided._adopt(layer, num_atoms)
        return divided

    def to_linear(self) -> nn.Linear | nn.Conv2d:
        """A plain layer with the composed weight."""
        layer = self._plain()
        layer.weight = copy_as_parameter(self.weight, self.atoms, self.atoms.requires_grad)
        if self.bias is not None:
            layer.bias = copy_as_parameter(self.bias, self.bias, self.bias.requires_grad)
        return layer.train(self.training)

    def _plain(self) -> nn.Linear | nn.Conv2d:
        return nn.Linear(self.in_features, self.out_features, False, "meta")

    def extra_repr(self) -> str:
        bias = ", bias=False" if self.bias is None else ""
        return f"{self.in_features}, {self.out_features}, num_atoms={self.num_atoms}{bias}"


class AtomPointwise(AtomLinear):
    """The same for a 1×1 convolution, which is a linear layer on each pixel's channels."""

    kernel_size, padding, dilation, groups, padding_mode = (1, 1), (0, 0), (1, 1), 1, "zeros"

    def _adopt(self, source: nn.Linear | nn.Conv2d, num_atoms: int) -> None:
        super()._adopt(source, num_atoms)
        self.in_channels, self.out_channels = self.in_features, self.out_features
        self.stride: tuple[int, int] = getattr(source, "stride", (1, 1))

    @property
    def weight(self) -> Tensor:
        """(n, c, 1, 1)"""
        return super().weight[:, :, None, None]

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, self.stride)

    def _plain(self) -> nn.Conv2d:
        channels = self.in_channels, self.out_channels
        return nn.Conv2d(*channels, 1, self.stride, bias=False, device="meta")


@torch.fx.wrap  # one node to a tracer, which knows no shapes and no devices
def _compose(atoms: Tensor, coefficients: Tensor) -> Tensor:
    return compose_blocks(atoms, coefficients)
