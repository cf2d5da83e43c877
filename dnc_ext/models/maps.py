"""Any backbone's last feature maps, before its global pooling."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from dnc_ext.errors import InputError
from dnc_ext.models.info import unwrapped


class FeatureMaps(nn.Module):
    """(N, 3, H, W) → (N, d, h, w), with the modules of `model`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = unwrapped(model)
        self.training = model.training

    def forward(self, x: Tensor) -> Tensor:
        model: Any = self.model
        if hasattr(model, "forward_features"):  # timm's name
            maps = model.forward_features(x)
            return maps.permute(0, 3, 1, 2) if getattr(model, "output_fmt", "") == "NHWC" else maps
        if isinstance(x, fx.Proxy):
            raise fx.proxy.TraceError("its maps are found only as it runs")
        with _PoolWatcher() as watcher:
            output = model(x)
        output = getattr(output, "last_hidden_state", output)  # transformers' name
        if isinstance(output, Tensor) and output.ndim == 4 and output.shape[2:] != (1, 1):
            return output
        return output if watcher.pooled is None else watcher.pooled


def require_maps(output: Any) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim != 4:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"a head needs feature maps (N, d, h, w), but the model gives {found}")
    return output


class _PoolWatcher(TorchFunctionMode):
    """Keeps the input of the last global average pooling, whether by a module or a function."""

    pooled: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.adaptive_avg_pool2d:
            self.pooled = args[0]
        return func(*args, **(kwargs or {}))
