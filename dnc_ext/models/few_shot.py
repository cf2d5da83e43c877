"""The two backbones of fine-grained few-shot learning. Both return maps, 5×5 at size 84."""

from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dnc_ext.models.info import note
from dnc_ext.models.input_spec import IMAGENET

SIZE = 84
SLOPE = 0.1
DROP_RATE = 0.1
DROP_BLOCK, DROP_RAMP_STEPS = 5, 40_000


class _Stack(nn.Sequential):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        note(self, input_spec=replace(IMAGENET, size=SIZE))

    def forward_features(self, x: Tensor) -> Tensor:
        return self(x)


class Conv4(_Stack):
    def __init__(self) -> None:
        super().__init__(
            *(
                # Pooling before the ReLU gives the same values for a quarter of its work.
                nn.Sequential(
                    nn.Conv2d(inputs, 64, 3, padding=1),
                    nn.BatchNorm2d(64),
                    nn.MaxPool2d(2),
                    nn.ReLU(),
                )
                for inputs in (3, 64, 64, 64)
            )
        )


class ResNet12(_Stack):
    def __init__(self) -> None:
        drops = nn.Dropout(DROP_RATE), nn.Dropout(DROP_RATE), DropBlock(), DropBlock()
        widths = pairwise((3, 64, 160, 320, 640))
        super().__init__(*(_Block(*pair, drop) for pair, drop in zip(widths, drops, strict=True)))


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int, drop: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_conv_norm(inputs, width, 3),
            nn.LeakyReLU(SLOPE),
            *_conv_norm(width, width, 3),
            nn.LeakyReLU(SLOPE),
            *_conv_norm(width, width, 3),
        )
        self.shortcut = nn.Sequential(*_conv_norm(inputs, width, 1))
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(F.leaky_relu(F.max_pool2d(self.body(x) + self.shortcut(x), 2), SLOPE))


class DropBlock(nn.Module):
    """In training, zeroes 5×5 squares of each channel, at a rate that grows with the steps."""

    steps: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        self.steps += 1
        height, width = x.shape[2:]
        side = min(DROP_BLOCK, height, width)
        rows, columns = height - side + 1, width - side + 1  # where a square can start
        rate = DROP_RATE * (self.steps / DROP_RAMP_STEPS).clamp(max=1)
        chance = rate * (height * width / (side**2 * rows * columns))
        corners = torch.rand(*x.shape[:2], rows, columns, device=x.device) < chance
        kept = 1 - F.max_pool2d(F.pad(corners.float(), 4 * (side - 1,)), side, stride=1)
        return x * (kept / kept.mean().clamp_min(1e-6)).to(x.dtype)


def _conv_norm(inputs: int, outputs: int, side: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, side, padding=side // 2, bias=False), nn.BatchNorm2d(outputs)


FEW_SHOT = {"conv4": Conv4, "resnet12": ResNet12}
