"""Divide: each layer's weight becomes frozen coefficients times a few atoms."""

from collections import Counter, defaultdict
from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn

from dnc_ext.adapt.dictionary import factorize
from dnc_ext.adapt.fingerprint import digest, source_fingerprint
from dnc_ext.adapt.report import LayerReport, Report
from dnc_ext.adapt.surgery import replace_modules
from dnc_ext.errors import InputError, warn
from dnc_ext.layers import AtomConv2d, AtomLayer, AtomLinear
from dnc_ext.layers.atom_linear import DEFAULT_ATOMS
from dnc_ext.models.backbone import backbone_of
from dnc_ext.models.info import ClosedForm, Origin, note, unwrapped
from dnc_ext.ops.conv.table import check_algorithm
from dnc_ext.ops.lasso import MAX_ATOMS
from dnc_ext.settings import PENALTY, between

DEFAULT_L1 = 1e-6
TOLERATED_ERROR = 0.01


def divide(
    model: nn.Module,
    num_atoms: int | None = None,
    l1: float = DEFAULT_L1,
    *,
    seed: int = 0,
    algorithm: str = "auto",
    linear: bool = True,
) -> Report:
    """Makes spatial convolutions `AtomConv2d` and a transformer's linear layers `AtomLinear`.

    In place, each weight K becomes A·D. The stem, 1×1 and patchify convolutions stay, as does any
    layer that ours cannot stand in for. Only the coefficients A are frozen.

    Args:
        num_atoms: The atoms D of each layer. None means one for each tap, which loses nothing.
            A linear layer never loses anything: fewer than its 64 atoms mean smaller blocks.
        l1: The weight of sparsity in the convolutions' coefficients.
        seed: Of the search for atoms.
        algorithm: How the convolutions compute: "auto", "fused" or "composed".
        linear: Whether to divide linear layers too. The paper's methods do not.

    Returns:
        A report that prints each layer's error, or why it stayed.

    Raises:
        InputError: The model has nothing to divide, or is already prepared. It is then as it was.

    Example:
        >>> print(divide(model, num_atoms=6))
    """
    model = unwrapped(model)
    PENALTY.require("l1", l1)
    check_algorithm(algorithm)
    if num_atoms is not None:
        check_num_atoms(num_atoms)
    origin = Origin(method=None, fingerprint=source_fingerprint(model))
    blocked = set(backbone_of(model).linear_layers() if linear else ())
    skipped = _reasons_to_skip(model, blocked)
    sources: dict[str, Any] = {name: m for name, m in model.named_modules() if m in skipped}
    taken = {name: source for name, source in sources.items() if not skipped[source]}
    kernels = {name: kernel_rows(conv) for name, conv in taken.items() if conv not in blocked}
    if not (taken or any(isinstance(module, AtomLayer) for module in model.modules())):
        counts = "; ".join(f"{why}: {count}" for why, count in Counter(skipped.values()).items())
        why = (
            f"every convolution is skipped ({counts})" if sources else "the model has no nn.Conv2d"
        )
        raise InputError(f"nothing to divide: {why}")
    for name, rows in kernels.items():
        if not rows.square().sum().isfinite():
            raise InputError(f"the kernel of '{name}' holds NaN, infinite or huge values")

    factors = _factorize_alike(kernels, num_atoms, l1, seed)
    layers: dict[str, AtomLayer] = {
        name: AtomConv2d.from_conv(
            sources[name], atoms=atoms, coefficients=codes, algorithm=algorithm
        )
        for name, (atoms, codes) in factors.items()
    }
    for name, source in taken.items():
        if source in blocked:
            layers[name] = AtomLinear.from_linear(source, num_atoms or DEFAULT_ATOMS)
            origin.layers[name] = ClosedForm(None, 0.0, digest(layers[name].coefficients))
    reports = tuple(
        _measure(name, source, layers[name], kernels.get(name))
        if name in layers
        else LayerReport(name, tuple(source.weight.shape), skipped=skipped[source])
        for name, source in sources.items()
    )
    _warn_if_lossy(reports)
    for name, (atoms, _) in factors.items():
        origin.layers[name] = None
        if len(atoms) == atoms.shape[1]:
            source_atoms = atoms.to("cpu", copy=True)
            origin.layers[name] = ClosedForm(source_atoms, l1, digest(layers[name].coefficients))

    replace_modules(model, {sources[name]: layer for name, layer in layers.items()})
    note(model, origin=origin)
    return Report.of(model, reports)


def check_num_atoms(num_atoms: int) -> None:
    between(1, MAX_ATOMS).require("the number of atoms", num_atoms)


def kernel_rows(conv: nn.Conv2d) -> Tensor:
    """K as a matrix (n·c, kh·kw), in float32 at least."""
    weight = conv.weight.detach()
    weight = weight if weight.is_cuda else weight.cpu()  # other devices may have no float64
    return weight.to(torch.promote_types(weight.dtype, torch.float32)).flatten(2).flatten(0, 1)


def spatial_convolutions(model: nn.Module) -> list[nn.Module]:
    """The divided layers or, in a model that has none, those that `divide` would take."""
    divided: list[nn.Module] = [m for m in model.modules() if isinstance(m, AtomConv2d)]
    return divided or [conv for conv, why in _reasons_to_skip(model, set()).items() if not why]


def stem_of(model: nn.Module) -> nn.Conv2d | AtomConv2d | None:
    """It reads the image, so it takes one or three channels; failing that, it comes first."""
    convs = (module for module in model.modules() if isinstance(module, nn.Conv2d | AtomConv2d))
    return min(convs, key=lambda conv: conv.in_channels not in (1, 3), default=None)


def _reasons_to_skip(model: nn.Module, blocked: Set[nn.Module]) -> dict[nn.Module, str | None]:
    """For each convolution and each layer to be cut into blocks, why it must stay, if it must."""
    stem = stem_of(model)
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))

    def reason(layer: nn.Module) -> str | None:
        if layer is stem:
            return "stem"
        if layer not in blocked and layer.kernel_size == (1, 1):
            return "1×1"
        if layer not in blocked and layer.stride == layer.kernel_size:
            return "patchify"
        if any(owners[parameter] > 1 for parameter in layer.parameters()):
            return "it shares a parameter with another module"
        return (AtomLinear if layer in blocked else AtomConv2d).refusal(layer)

    return {
        layer: reason(layer)
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d) or (isinstance(layer, nn.Linear) and layer in blocked)
    }


def _factorize_alike(
    kernels: dict[str, Tensor], num_atoms: int | None, l1: float, seed: int
) -> dict[str, tuple[Tensor, Tensor]]:
    """One batch for all the layers that agree in taps, dtype and device: most often, all."""
    batches = defaultdict(list)
    for name, rows in kernels.items():
        batches[rows.shape[1], rows.dtype, rows.device].append(name)
    factors: dict[str, tuple[Tensor, Tensor]] = {}
    for (taps, _, _), names in batches.items():
        found = factorize([kernels[name] for name in names], num_atoms or taps, l1, seed)
        factors.update(zip(names, found, strict=True))
    return {name: factors[name] for name in kernels}


def _measure(name: str, source: Any, layer: AtomLayer, rows: Tensor | None) -> LayerReport:
    """From the layer's own tensors, so that rounding to its dtype counts.

    `rows` is a convolution's kernel. A linear layer has none, as its values are only moved.
    """
    codes, error = layer.coefficients.detach().flatten(0, 1), 0.0
    if rows is not None:
        factors = (
            each.to(rows.device).double() for each in (codes, layer.atoms.detach().flatten(1))
        )
        lost = torch.addmm(rows.double(), *factors, alpha=-1).norm()
        error = (lost / rows.norm()).nan_to_num(0).item()  # a zero kernel loses nothing
    sparsity = 1 - codes.count_nonzero().item() / codes.numel()
    return LayerReport(name, tuple(source.weight.shape), layer.num_atoms, error, sparsity)


def _warn_if_lossy(reports: tuple[LayerReport, ...]) -> None:
    lossy = [layer for layer in reports if (layer.error or 0) > TOLERATED_ERROR]
    if not lossy:
        return
    worst = max(lossy, key=lambda layer: layer.error or 0)
    taps = worst.shape[2] * worst.shape[3]
    remedy = f"use {taps} atoms" if (worst.num_atoms or 0) < taps else "lower l1"
    warn(
        f"dividing loses more than {TOLERATED_ERROR:.0%} of {len(lossy)} of the kernels, up to "
        f"{worst.error:.1%} in '{worst.name}' with {worst.num_atoms} atoms; {remedy} to keep it"
    )
