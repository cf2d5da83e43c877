"""The methods of `prepare`: which layers are converted, and which parameters then train."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field

import torch
from torch import nn

from dnc_ext.adapt.division import DEFAULT_L1, check_num_atoms, divide
from dnc_ext.adapt.fingerprint import source_fingerprint
from dnc_ext.adapt.report import LayerReport, Report
from dnc_ext.adapt.surgery import Role, add_updates
from dnc_ext.errors import InputError
from dnc_ext.layers import AtomLayer, UpdatedLayer
from dnc_ext.layers.low_rank import LoHa, LoKr, LoRA, Update, check_rank
from dnc_ext.models.info import Origin, note, origin_of, unwrapped

N = 0  # as a rank: the number in the method's name
PARTS = {"atoms", "coefficients", "norm", "rest"}  # each parameter is of one


@dataclass(frozen=True)
class Method:
    trains: Set[str]  # of PARTS. A parameter that has an update never does
    divides: bool = False  # into N atoms
    linear: bool = False  # whether it divides a transformer's linear layers too
    ranks: Mapping[Role, int] = field(default_factory=dict)  # of the layers that get an update
    update: type[Update] = LoRA


_DC: dict[Role, int] = {"linear": 3}  # the paper's choice for ConvNeXt
_LODC: dict[Role, int] = {"linear": N, "1×1": N}
_LOCO: dict[Role, int] = {"coefficients": N}
_EVERYWHERE: dict[Role, int] = {"linear": N, "1×1": N, "spatial": N}

METHODS = {
    "atoms": Method({"atoms", "norm"}, divides=True, linear=True),
    "atoms-N": Method({"atoms", "norm"}, divides=True, linear=True),
    "dc-N": Method(PARTS - {"coefficients"}, divides=True, ranks=_DC),
    "dc-N+loco": Method(PARTS - {"coefficients"}, divides=True, ranks=_DC | _LOCO),
    "dc-N-coeff": Method(PARTS - {"atoms"}, divides=True),
    "lodc-N": Method(PARTS - {"coefficients"}, divides=True, ranks=_LODC),
    "lodc-N+loco": Method(PARTS - {"coefficients"}, divides=True, ranks=_LODC | _LOCO),
    "lora-N": Method(PARTS, ranks=_EVERYWHERE),
    "loha-N": Method(PARTS, ranks=_EVERYWHERE, update=LoHa),
    "lokr-N": Method(PARTS, ranks=_EVERYWHERE, update=LoKr),
    "norm": Method({"norm"}),
    "full": Method(PARTS),
}


def prepare(
    model: nn.Module,
    method: str = "atoms",
    *,
    l1: float = DEFAULT_L1,
    seed: int = 0,
    algorithm: str = "auto",
) -> Report:
    """Converts the model's layers and freezes all that `method` does not train, in place.

    Args:
        method: "atoms" (or "atoms-12", for 12 of them) trains atoms and normalisation; "norm"
            normalisation alone; "full" everything. The paper's are "dc-9", "lodc-9", "dc-9+loco",
            "lodc-9+loco", "dc-9-coeff", "lora-3", "loha-3" and "lokr-32", with any number.
        l1, seed, algorithm: As for `divide`. `seed` also draws the low-rank factors.

    Returns:
        A report that prints the layers, and how many values train.

    Raises:
        InputError: The method is unknown or finds nothing to train, or the model is prepared.

    Example:
        >>> prepare(model).trainable
    """
    model = unwrapped(model)
    check_method(method, algorithm)
    chosen, number = _parse(method)
    generator = torch.Generator().manual_seed(seed)
    layers: tuple[LayerReport, ...] = ()
    if chosen.divides:
        report = divide(model, number, l1=l1, seed=seed, algorithm=algorithm, linear=chosen.linear)
        layers = report.layers
    origin = (chosen.divides and origin_of(model)) or Origin(method, source_fingerprint(model))
    ranks = {role: rank or number or 0 for role, rank in chosen.ranks.items()}
    updated = add_updates(model, chosen.update, ranks, generator)
    if ranks and not (updated or chosen.divides):
        raise InputError(f"the method '{method}' finds no convolution to update in this model")
    trainable = _trainable(model, chosen)
    if not trainable:
        raise InputError(f"the method '{method}' finds nothing to train in this model")
    origin.method = method
    note(model, origin=origin)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in trainable)
        parameter.grad = None  # an optimiser would go on applying a frozen one's old gradient
    return Report.of(model, layers, updated)


def check_method(method: str, algorithm: str = "auto") -> None:
    """Raises what `prepare` would for these names, before any model is loaded."""
    chosen, _ = _parse(method)
    trained = {*chosen.trains, *chosen.ranks}
    if algorithm == "fused" and chosen.divides and "coefficients" in trained:
        raise InputError(
            f"'{method}' trains the coefficients, which the fused kernel gives no gradient; "
            "use the algorithm 'auto' or 'composed'"
        )


def is_papers(method: str) -> bool:
    """Whether it is one of the paper's, which were made for ResNet-18."""
    return method.partition("-")[0] not in ("atoms", "norm", "full")


def divides(method: str) -> bool:
    """Whether the method learns atoms, so that `l1` matters to it."""
    return _parse(method)[0].divides


def _parse(method: str) -> tuple[Method, int | None]:
    for pattern, chosen in METHODS.items():
        if match := re.fullmatch(re.escape(pattern).replace("N", "([0-9]{1,9})"), str(method)):
            number = int(match[1]) if match.groups() else None
            if number is not None:
                (check_num_atoms if chosen.divides else check_rank)(number)
            return chosen, number
    raise InputError(f"unknown method {method!r}; choose from {', '.join(METHODS)} (N is a number)")


def _trainable(model: nn.Module, method: Method) -> set[torch.Tensor]:
    chosen: set[torch.Tensor] = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.is_floating_point() and _part(module, name) in method.trains
    }
    return chosen - {layer.source for layer in model.modules() if isinstance(layer, UpdatedLayer)}


def _part(module: nn.Module, name: str) -> str:
    if isinstance(module, AtomLayer) and name in PARTS:
        return name
    # timm and transformers define layers such as GlobalResponseNorm that share no base class.
    return "norm" if any("Norm" in cls.__name__ for cls in type(module).__mro__) else "rest"
