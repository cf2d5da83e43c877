"""Divide: each spatial convolution's kernel becomes frozen coefficients times a few atoms."""

from collections import Counter, defaultdict

import torch
from torch import Tensor, nn

from dnc_ext.adapt.dictionary import factorize
from dnc_ext.adapt.fingerprint import digest, source_fingerprint
from dnc_ext.adapt.report import LayerReport, Report
from dnc_ext.adapt.surgery import replace_modules
from dnc_ext.errors import InputError, warn
from dnc_ext.layers import AtomConv2d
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
) -> Report:
    """Replaces the model's spatial convolutions by `AtomConv2d` layers, in place.

    Each kernel K becomes A·D. The stem, 1×1 and patchify convolutions stay, as does any that an
    `AtomConv2d` cannot stand in for. Only the coefficients A are frozen.

    Args:
        num_atoms: The atoms D of each layer. None means one for each tap, which loses nothing.
        l1: The weight of the coefficients' sparsity.
        seed: Of the search for atoms.
        algorithm: How the layers compute: "auto", "fused" or "composed".

    Returns:
        A report that prints each convolution's error, or why it stayed.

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
    skipped = _reasons_to_skip(model)
    convs = {name: conv for name, conv in model.named_modules() if isinstance(conv, nn.Conv2d)}
    kernels = {name: kernel_rows(conv) for name, conv in convs.items() if not skipped[conv]}
    if not (kernels or any(isinstance(module, AtomConv2d) for module in model.modules())):
        counts = "; ".join(f"{why}: {count}" for why, count in Counter(skipped.values()).items())
        why = f"every convolution is skipped ({counts})" if convs else "the model has no nn.Conv2d"
        raise InputError(f"nothing to divide: {why}")
    for name, rows in kernels.items():
        if not rows.square().sum().isfinite():
            raise InputError(f"the kernel of '{name}' holds NaN, infinite or huge values")

    factors = _factorize_alike(kernels, num_atoms, l1, seed)
    layers = {
        name: AtomConv2d.from_conv(
            convs[name], atoms=atoms, coefficients=codes, algorithm=algorithm
        )
        for name, (atoms, codes) in factors.items()
    }
    reports = tuple(
        _measure(name, kernels[name], layers[name])
        if name in layers
        else LayerReport(name, _kernel_shape(conv), skipped=skipped[conv])
        for name, conv in convs.items()
    )
    _warn_if_lossy(reports)
    for name, (atoms, _) in factors.items():
        origin.layers[name] = None
        if len(atoms) == atoms.shape[1]:
            source_atoms = atoms.to("cpu", copy=True)
            origin.layers[name] = ClosedForm(source_atoms, l1, digest(layers[name].coefficients))

    replace_modules(model, {convs[name]: layer for name, layer in layers.items()})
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
    return divided or [conv for conv, why in _reasons_to_skip(model).items() if not why]


def stem_of(model: nn.Module) -> nn.Conv2d | AtomConv2d | None:
    """It reads the image, so it takes one or three channels; failing that, it comes first."""
    convs = (module for module in model.modules() if isinstance(module, nn.Conv2d | AtomConv2d))
    return min(convs, key=lambda conv: conv.in_channels not in (1, 3), default=None)


def _reasons_to_skip(model: nn.Module) -> dict[nn.Conv2d, str | None]:
    """For each convolution, why it must stay, if it must."""
    stem = stem_of(model)
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))

    def reason(conv: nn.Conv2d) -> str | None:
        if conv is stem:
            return "stem"
        if conv.kernel_size == (1, 1):
            return "1×1"
        if conv.stride == conv.kernel_size:
            return "patchify"
        if any(owners[parameter] > 1 for parameter in conv.parameters()):
            return "it shares a parameter with another module"
        return AtomConv2d.refusal(conv)

    return {conv: reason(conv) for conv in model.modules() if isinstance(conv, nn.Conv2d)}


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


def _kernel_shape(conv: nn.Conv2d | AtomConv2d) -> tuple[int, ...]:
    return conv.out_channels, conv.in_channels // conv.groups, *conv.kernel_size


def _measure(name: str, rows: Tensor, layer: AtomConv2d) -> LayerReport:
    """From the layer's own tensors, so that rounding to its dtype counts."""
    codes = layer.coefficients.detach().flatten(0, 1).to(rows.device)
    atoms = layer.atoms.detach().flatten(1).to(rows.device)
    lost = torch.addmm(rows.double(), codes.double(), atoms.double(), alpha=-1).norm()
    error = (lost / rows.norm()).nan_to_num(0).item()  # a zero kernel loses nothing
    sparsity = 1 - codes.count_nonzero().item() / codes.numel()
    return LayerReport(name, _kernel_shape(layer), len(atoms), error, sparsity)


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
