"""Batched lasso by coordinate descent. csrc/lasso.h derives the update and the stopping rule."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dnc_ext.errors import InputError
from dnc_ext.ops import native
from dnc_ext.settings import PENALTY

# As in csrc/lasso.h.
MAX_ATOMS = 128
SWEEPS_PER_ROUND = 4

MAX_OMEGA = 1.55  # the quickest for 12 random or learned atoms on pretrained 3×3 kernels
# With m > d the first rounds lower the penalty from 10^-1 to 10^-3 of a row's largest value.
PATH_EXPONENTS, PATH_ROUNDS = (-1, -3), 40


class Terms(NamedTuple):
    """What the update reads of a dictionary and its penalty."""

    projections: Tensor  # (batch, m, d)
    coupling: Tensor  # (batch, m, m)
    steps: Tensor  # (batch, m)
    norms: Tensor  # (batch, m)
    l1: Tensor  # (batch, 1)
    path: Tensor  # (batch, path_rounds)


def lasso(
    signals: Tensor, atoms: Tensor, l1: float, *, tolerance: float = 1e-6, max_sweeps: int = 1000
) -> Tensor:
    """The codes a that minimise ½‖x − aD‖² + l1·‖a‖₁, for each row x of `signals`.

    Args:
        signals: (..., rows, d). Leading dimensions broadcast with those of the atoms.
        atoms: (..., m, d), at most 128, of any norm. A zero atom gets zero codes.
        tolerance: A row stops once a sweep moves no a_k·D_k by more than tolerance·max|x|.
        max_sweeps: Or else after so many, rounded up to a multiple of four.

    Returns:
        (..., rows, m) in the signals' dtype, without a gradient.

    Raises:
        InputError: The shapes do not fit, or a number is out of range.

    Example:
        >>> codes = lasso(torch.randn(1000, 9), torch.randn(12, 9), l1=0.1)
    """
    batch = _checked_batch(signals, atoms)
    PENALTY.require("l1", l1)
    if not (tolerance >= 0 and 1 <= max_sweeps < 2**31):
        raise InputError(
            f"tolerance must be 0 or more and max_sweeps from 1 to 2^31 − 1, "
            f"but they are {tolerance} and {max_sweeps}"
        )
    (rows, d), m, count = signals.shape[-2:], atoms.shape[-2], math.prod(batch)
    dtype = torch.promote_types(signals.dtype, torch.float32)
    device = signals.device if signals.is_cuda else "cpu"  # others may have no float64
    x = signals.detach().to(device, dtype)
    x = x.expand(*batch, rows, d).reshape(count, rows, d).contiguous()
    dictionaries = atoms.detach().to(device).expand(*batch, m, d).reshape(count, m, d)
    codes = descend(x, dictionaries, l1, tolerance=tolerance, max_sweeps=max_sweeps)
    return codes.view(*batch, rows, m).to(signals)


def descend(
    signals: Tensor,
    atoms: Tensor,
    l1: float | Tensor,
    start: Tensor | None = None,
    *,
    tolerance: float,
    max_sweeps: int,
) -> Tensor:
    """`lasso` without its checks, and so without waiting for the device.

    signals (batch, rows, d) are contiguous, and float32 or float64. `l1` may be a tensor
    (batch, 1). Given codes to `start` from, it improves them in place.
    """
    (batch, rows, d), m = signals.shape, atoms.shape[1]
    codes = signals.new_zeros(batch, rows, m) if start is None else start
    rounds = math.ceil(max_sweeps / SWEEPS_PER_ROUND)
    path_rounds = min(PATH_ROUNDS, rounds // 2) if start is None and m > d else 0
    path = torch.logspace(*PATH_EXPONENTS, path_rounds, dtype=torch.float64, device=atoms.device)

    atoms = atoms.double()  # out of reach of autocast and TF32
    gram = atoms @ atoms.mT
    identity = torch.eye(m, dtype=atoms.dtype, device=atoms.device)
    norms = atoms.norm(dim=2)
    live = (norms.square() > torch.finfo(signals.dtype).tiny)[..., None]
    inverse = torch.where(live, 1 / norms[..., None], 0)
    # Young's rule for over-relaxation, with an atom's overlap with the others in place of the
    # spectral radius. Orthogonal atoms get ω = 1, which is exact after one sweep.
    overlap = (gram * inverse * inverse.mT * (1 - identity)).square().sum(2, keepdim=True)
    omega = (2 / (1 + (1 - overlap.amax(1, keepdim=True)).relu().sqrt())).clamp_max(MAX_OMEGA)
    steps = omega * inverse.square()
    terms = Terms(
        projections=steps * atoms,
        coupling=steps * gram - identity * live,
        steps=steps[..., 0],
        norms=norms,
        l1=l1 * norms.new_ones(batch, 1),
        path=path * norms.mean(1, keepdim=True),
    )
    solve = _kernel if native.available(signals.device) else descend_reference
    solve(
        signals, codes, float(tolerance), rounds, [t.to(signals.dtype).contiguous() for t in terms]
    )
    return codes


@torch.library.custom_op("dnc_ext::lasso", mutates_args=["codes"])
def _kernel(
    signals: Tensor, codes: Tensor, tolerance: float, max_rounds: int, terms: list[Tensor]
) -> None:
    """Returns nothing, so torch derives its fake kernel."""
    stop = {"tolerance": tolerance, "max_rounds": max_rounds}
    native.launch("lasso", signals=signals, codes=codes, **Terms(*terms)._asdict(), **stop)


def descend_reference(
    signals: Tensor, codes: Tensor, tolerance: float, max_rounds: int, terms: list[Tensor]
) -> None:
    """What the kernels compute, in plain torch. Updates `codes` (batch, rows, m) in place."""
    projections, coupling, steps, norms, l1, path = terms
    targets = (projections.double() @ signals.double().mT).to(signals.dtype)  # (batch, m, rows)
    largest = signals.abs().amax(2)
    busy = torch.ones_like(largest, dtype=torch.bool)
    current = codes.mT.clone(memory_format=torch.contiguous_format)
    for index in range(max_rounds):
        penalty = l1.maximum(path[:, index, None] * largest) if index < path.shape[1] else l1
        for _ in range(SWEEPS_PER_ROUND):
            before = current.clone()
            for k in range(current.shape[1]):
                free = targets[:, k] - (coupling[:, k, :, None] * current).sum(1)
                threshold = steps[:, k, None] * penalty
                current[:, k] = free - free.clamp(-threshold, threshold)
        torch.where(busy[..., None], current.mT, codes, out=codes)
        moved = ((current - before).abs() * norms[..., None]).amax(1)
        busy &= (penalty > l1) | (moved > tolerance * largest)
        if not busy.any():
            break


def _checked_batch(signals: Tensor, atoms: Tensor) -> torch.Size:
    shapes = f"signals {tuple(signals.shape)} and atoms {tuple(atoms.shape)}"
    if min(signals.ndim, atoms.ndim) < 2 or not signals.shape[-1] == atoms.shape[-1] > 0:
        raise InputError(f"lasso needs signals (rows, d) and atoms (m, d), but got {shapes}")
    if not 1 <= atoms.shape[-2] <= MAX_ATOMS:
        raise InputError(f"lasso takes 1 to {MAX_ATOMS} atoms, but got {atoms.shape[-2]}")
    if signals.device != atoms.device:
        raise InputError(f"the signals are on {signals.device} but the atoms on {atoms.device}")
    for name, tensor in (("signals", signals), ("atoms", atoms)):
        if not tensor.is_floating_point():
            raise InputError(f"the {name} must be floating-point, but they are {tensor.dtype}")
        if tensor.numel() and not tensor.abs().max().isfinite():
            raise InputError(f"the {name} hold NaN or infinite values")
    try:
        return torch.broadcast_shapes(signals.shape[:-2], atoms.shape[:-2])
    except RuntimeError:
        raise InputError(f"the leading dimensions of {shapes} do not broadcast") from None
