"""Adam for `neighbors` and `finetune`, with each kind of parameter's rate suited to its size."""

from collections import defaultdict
from itertools import takewhile
from typing import ClassVar

import torch
from torch import Tensor, nn

from dnc_ext.adapt.bands import added_weight
from dnc_ext.adapt.division import spatial_convolutions
from dnc_ext.layers import AtomLayer
from dnc_ext.models import backbone_of, input_spec_of
from dnc_ext.training.recipe import Recipe

BETAS, WARM_UP_STEPS = (0.9, 0.99), 10
ATOM_SHARE = 1.25  # atoms move by this much more than scales do, for their size
WEIGHT_SHARE = 0.025  # of a scale's rate: kernels and low-rank factors have far more values
BAND_SHARE = 0.15
EARLY_SHARE = 0.3  # the first half of a network serves every domain, and its changes spread


class ScaledRecipe(Recipe):
    """Trains with `scaled_adam`. The rate warms up, holds, and falls to zero in a line."""

    decay_share: ClassVar[float]  # of the steps, in which it falls

    def optimizer(self, parameters: list[nn.Parameter], rate: Tensor) -> torch.optim.Optimizer:
        return scaled_adam(self.student.model, parameters, rate)

    def schedule(self, step: int) -> float:
        left = 1 - step / self.settings.steps
        return min(1, (step + 1) / WARM_UP_STEPS) * min(1, left / self.decay_share)


def typical_scale(model: nn.Module) -> float:
    """The median size of the normalisation scales. Training recipes leave it between 0.2 and 2."""
    sizes = [
        weight.detach().square().mean().sqrt()
        for name, weight in model.named_parameters()
        if weight.ndim == 1 and name.endswith("weight")
    ]
    return (torch.stack(sizes).median().item() if sizes else 0.0) or 1.0


def scaled_rate(model: nn.Module, rate: float) -> float:
    """`rate` is for a ConvNet whose scales are of size 1."""
    return rate * typical_scale(model) * backbone_of(model).rate_share


def early_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those of the modules before the middle one of the spatial convolutions."""
    if not (layers := spatial_convolutions(model)):
        return set()
    modules = takewhile(lambda module: module is not layers[len(layers) // 2], model.modules())
    return {parameter for module in modules for parameter in module.parameters(recurse=False)}


def _band_size(model: nn.Module, stem: Tensor) -> float:
    """That of the visible bands' weights. The others' changes add up, so many get less each."""
    visible = stem.detach()[:, list(input_spec_of(model).visible or ())]
    return visible.square().mean().sqrt().item() * (10 / (stem.shape[1] - 3)) ** 0.5


def scaled_adam(model: nn.Module, parameters: list[nn.Parameter], rate: Tensor) -> torch.optim.Adam:
    """`rate` is that of late scales and biases. The others follow it, in a CUDA graph too."""
    atoms = {layer.atoms for layer in model.modules() if isinstance(layer, AtomLayer)}
    scale, early, groups = typical_scale(model), early_parameters(model), defaultdict(list)
    added = added_weight(model)
    for parameter in parameters:
        share = WEIGHT_SHARE if parameter.ndim > 1 else 1.0
        if parameter in atoms:
            share = ATOM_SHARE * parameter[0].numel() ** -0.5 / scale  # orthonormal at the start
        elif parameter is added:
            share = BAND_SHARE * _band_size(model, parameter) / scale
        groups[share * EARLY_SHARE if parameter in early else share].append(parameter)
    options = [{"params": members, "lr": rate.clone()} for members in groups.values()]
    adam = torch.optim.Adam(options, rate, BETAS, fused=True, capturable=rate.is_cuda)

    def follow(*_: object) -> None:
        for share, group in zip(groups, adam.param_groups, strict=True):
            torch.mul(rate, share, out=group["lr"])

    adam.register_step_pre_hook(follow)
    return adam
