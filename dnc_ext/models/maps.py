"""Any backbone's last feature maps, before its global pooling."""

from typing import Any

from torch import Tensor, nn

from dnc_ext.errors import InputError
from dnc_ext.models.backbone import backbone_of
from dnc_ext.models.calling import unwrapped


class FeatureMaps(nn.Module):
    """(N, 3, H, W) → (N, d, h, w), with the modules of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = unwrapped(model)
        self.training = model.training

    def forward(self, x: Tensor) -> Tensor:
        return backbone_of(self.model).maps(x)


def require_maps(output: Any) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim != 4:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"a head needs feature maps (N, d, h, w), but the model gives {found}")
    return output
