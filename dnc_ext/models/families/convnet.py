"""ConvNets, and any module that no other family takes."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from dnc_ext.models.backbone import Backbone


class ConvNet(Backbone):
    precedence = 0
    statistics_per_layer = 2

    @staticmethod
    def fits(model: nn.Module) -> bool:
        return True

    def layers(self) -> list[nn.Module]:
        """The convolutions that look at neighbouring pixels, but for the one that reads the image.

        They are told by their attributes, since a divided one is no longer an nn.Conv2d.
        """
        convolutions: list[Any] = [
            module
            for module in self.model.modules()
            if {"in_channels", "kernel_size", "stride"} <= vars(module).keys()
            and isinstance(module.kernel_size, tuple)
            and len(module.kernel_size) == 2
        ]
        stem = min(convolutions, key=lambda conv: conv.in_channels not in (1, 3), default=None)
        return [
            conv
            for conv in convolutions
            if conv is not stem and conv.kernel_size not in ((1, 1), conv.stride)
        ]

    def width(self, layer: Any) -> int:
        return int(layer.in_channels)

    def statistics(self, seen: Tensor) -> list[Tensor]:
        """Each channel's mean and standard deviation over the image."""
        x = seen.float()
        mean = x.mean((2, 3))
        return [mean, (x.square().mean((2, 3)) - mean.square()).clamp_min(0).sqrt()]

    def as_map(self, seen: Tensor) -> Tensor:
        return seen

    def maps(self, x: Tensor) -> Tensor:
        model = self.model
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


class _PoolWatcher(TorchFunctionMode):
    """Keeps the input of the last global average pooling, whether by a module or a function."""

    pooled: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.adaptive_avg_pool2d:
            self.pooled = args[0]
        return func(*args, **(kwargs or {}))


FAMILY = ConvNet
