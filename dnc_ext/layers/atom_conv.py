"""AtomConv2d: nn.Conv2d with its kernel factored as frozen coefficients times spatial atoms."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from dnc_ext.errors import InputError
from dnc_ext.layers.replacing import copy_as_parameter, hidden_behaviour, is_timms
from dnc_ext.ops.conv.composed import compose
from dnc_ext.ops.conv.functional import Size, convolve, pad_evenly, pair
from dnc_ext.ops.conv.kernel import Plan
from dnc_ext.ops.conv.table import check_algorithm

_KEYWORDS = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
_OPTIONS = ("in_channels", "out_channels", *_KEYWORDS)


class AtomConv2d(nn.Module):
    """A drop-in for nn.Conv2d whose weight is `coefficients @ atoms`.

    `atoms` (m, kh, kw) train, and `coefficients` (n, c/groups, m) are frozen. `plan` names the
    kernels of the last training call or, before any, of the last call.

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype: As for nn.Conv2d, which also gives the shapes.
        num_atoms: m. None means kh·kw, which can express any kernel.
        algorithm: "fused" never forms the weight, "composed" forms it and calls torch, and "auto"
            takes the fastest kernel for each pass, or composes if the coefficients are unfrozen.

    Raises:
        InputError: An argument cannot be used, or "fused" meets unfrozen coefficients.

    Example:
        >>> layer = AtomConv2d(64, 128, 3, padding=1, num_atoms=6)
    """

    in_channels: int
    out_channels: int
    kernel_size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] | str
    dilation: tuple[int, int]
    groups: int
    padding_mode: str
    bias: nn.Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        num_atoms: int | None = None,
        algorithm: str = "auto",
    ) -> None:
        super().__init__()
        check_algorithm(algorithm)
        # nn.Conv2d checks and normalises the options; on the meta device it allocates nothing.
        options: list[Any] = [pair(kernel_size, "kernel_size", 1), stride, padding, dilation]
        options += [groups, bias, padding_mode, "meta"]
        conv = nn.Conv2d(in_channels, out_channels, *options)
        for name in _OPTIONS:
            setattr(self, name, getattr(conv, name))
        m = math.prod(self.kernel_size) if num_atoms is None else num_atoms
        if m < 1:
            raise InputError(f"num_atoms must be at least 1, got {m}")

        def parameter(*shape: int, trains: bool = True) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype), trains)

        self.atoms = parameter(m, *self.kernel_size)
        self.coefficients = parameter(out_channels, in_channels // groups, m, trains=False)
        self.register_parameter("bias", parameter(out_channels) if bias else None)
        self.algorithm = algorithm
        self.plan: Plan | None = None
        self._plan_trained = False
        self.reset_parameters()

    @property
    def num_atoms(self) -> int:
        return self.atoms.shape[0]

    @property
    def weight(self) -> Tensor:
        """A·D, (n, c/groups, kh, kw). Composed at each read, so writing to it changes nothing."""
        return compose(self.atoms, self.coefficients)

    def reset_parameters(self) -> None:
        """Fixed orthonormal atoms, and coefficients that give nn.Conv2d's initial variance."""
        if self.atoms.is_meta:
            return
        taps = math.prod(self.kernel_size)
        bound = 1 / math.sqrt(max(self.coefficients.shape[1], 1) * taps)
        spread = bound * math.sqrt(taps / min(self.num_atoms, taps))
        with torch.no_grad():
            self.atoms.copy_(_frame(self.num_atoms, taps).reshape_as(self.atoms))
            self.coefficients.uniform_(-spread, spread)
            if self.bias is not None:
                self.bias.uniform_(-bound, bound)

    def forward(self, x: Tensor) -> Tensor:
        return _forward(self, x)

    def note_plan(self, plan: Plan, trained: bool) -> None:
        if not torch.compiler.is_compiling() and (trained or not self._plan_trained):
            vars(self).update(plan=plan, _plan_trained=trained)  # skips Module.__setattr__

    def _pad(self, x: Tensor) -> tuple[Tensor, Size | str]:
        return x, self.padding

    @staticmethod
    def refusal(conv: nn.Module) -> str | None:
        """Why replacing `conv` would change what it computes, or None if it would not."""
        if not isinstance(conv, nn.Conv2d):
            return f"{type(conv).__name__} is not an nn.Conv2d"
        return hidden_behaviour(conv, nn.Conv2d)

    @staticmethod
    def from_conv(
        conv: nn.Conv2d,
        num_atoms: int | None = None,
        *,
        atoms: Tensor | None = None,
        coefficients: Tensor | None = None,
        algorithm: str = "auto",
    ) -> "AtomConv2d":
        """A layer with the options and bias of `conv`, and the given factors.

        Without factors, the weight is kept exactly or, with fewer atoms than taps, as its
        truncated SVD. `divide` learns sparse factors instead.
        """
        if reason := AtomConv2d.refusal(conv):
            raise InputError(f"cannot convert this convolution: {reason}")
        if (atoms is None) != (coefficients is None):
            raise InputError("give both atoms and coefficients, or neither")
        kind = AtomConv2dSame if is_timms(conv, "Conv2dSame") else AtomConv2d
        options = {name: getattr(conv, name) for name in _OPTIONS}
        m = num_atoms if atoms is None else len(atoms)
        layer = kind(**options, bias=False, device="meta", num_atoms=m, algorithm=algorithm)
        if atoms is None or coefficients is None:
            atoms, coefficients = _factor(conv.weight.detach(), layer.num_atoms)
        layer.atoms = copy_as_parameter(atoms.reshape(layer.atoms.shape), conv.weight, True)
        shape = layer.coefficients.shape
        layer.coefficients = copy_as_parameter(coefficients.reshape(shape), conv.weight, False)
        if conv.bias is not None:
            layer.bias = copy_as_parameter(conv.bias, conv.bias, conv.bias.requires_grad)
        return layer.train(conv.training)

    def to_conv(self) -> nn.Conv2d:
        """A plain convolution with the composed weight."""
        options = {name: getattr(self, name) for name in _OPTIONS}
        with torch.device("meta"):
            conv = self._plain(options)
        conv.weight = copy_as_parameter(self.weight, self.atoms, self.atoms.requires_grad)
        if self.bias is not None:
            conv.bias = copy_as_parameter(self.bias, self.bias, self.bias.requires_grad)
        return conv.train(self.training)

    def _plain(self, options: dict[str, Any]) -> nn.Conv2d:
        return nn.Conv2d(**options, bias=False)

    def extra_repr(self) -> str:
        defaults = {"padding": (0, 0), "dilation": (1, 1), "groups": 1, "padding_mode": "zeros"}
        shown = [name for name in _KEYWORDS if getattr(self, name) != defaults.get(name)]
        options = [f"{name}={getattr(self, name)!r}" for name in (*shown, "num_atoms", "algorithm")]
        bias = ["bias=False"] if self.bias is None else []
        return ", ".join([str(self.in_channels), str(self.out_channels), *options, *bias])


class AtomConv2dSame(AtomConv2d):
    """timm's Conv2dSame: pads each input so that the output has ceil(size / stride) pixels."""

    def _pad(self, x: Tensor) -> tuple[Tensor, Size | str]:
        axes = zip(x.shape[-2:], self.kernel_size, self.stride, self.dilation, strict=True)
        rows, columns = [max((k - 1) * d - (size - 1) % s, 0) for size, k, s, d in axes]
        return pad_evenly(x, rows, columns)

    def _plain(self, options: dict[str, Any]) -> nn.Conv2d:
        from timm.layers import Conv2dSame

        del options["padding_mode"]
        return Conv2dSame(**options, bias=False)


@torch.fx.wrap  # one node to a tracer: the choice of kernels depends on the input
def _forward(layer: AtomConv2d, x: Tensor) -> Tensor:
    algorithm = layer.algorithm
    if layer.coefficients.requires_grad and torch.is_grad_enabled():
        if algorithm == "fused":
            raise InputError(
                "the fused kernel gives no coefficient gradient: freeze .coefficients, "
                "or use algorithm='composed'"
            )
        algorithm = "composed"
    x, padding = layer._pad(x)
    options = layer.stride, padding, layer.dilation, layer.groups, layer.padding_mode
    y, plan = convolve(x, layer.atoms, layer.coefficients, layer.bias, *options, algorithm)
    layer.note_plan(plan, y.requires_grad)
    return y


def _frame(m: int, taps: int) -> Tensor:
    """(m, taps) cosines with orthonormal rows or columns, whichever are fewer."""
    count, length = sorted((m, taps))
    angles = torch.outer(torch.arange(count), torch.arange(length, dtype=torch.float64) + 0.5)
    rows = nn.functional.normalize(torch.cos(angles * math.pi / length), dim=1)
    return rows if m <= taps else rows.T


def _factor(weight: Tensor, m: int) -> tuple[Tensor, Tensor]:
    rows = weight.cpu().double().flatten(0, 1).flatten(1)  # (n·c, taps)
    taps = rows.shape[1]
    if m < taps:
        atoms = torch.linalg.eigh(rows.T @ rows).eigenvectors.T.flip(0)[:m]
    else:
        atoms = torch.eye(taps, dtype=torch.float64) if m == taps else _frame(m, taps)
    return atoms, rows @ atoms.T
