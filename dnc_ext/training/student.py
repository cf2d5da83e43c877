"""The model that trains, at a precision, with the images that it trains on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dnc_ext import devices, distributed
from dnc_ext.data import PixelStore
from dnc_ext.inference.embedding import join_features
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import InputSpec, device_of, evaluating, features
from dnc_ext.ops.private_torch import BatchNorm
from dnc_ext.progress import Progress, counting
from dnc_ext.training.views import Views


class Student:
    """Building one gives every rank the weights of rank 0, and with them its factorisation."""

    def __init__(
        self,
        model: nn.Module,
        pixels: PixelStore | Tensor,
        spec: InputSpec,
        precision: str = "auto",
    ) -> None:
        self.model, self.spec, self.precision = model, spec, precision
        self.network, self.device = self.at_precision(model), device_of(model)
        self.dtype, self.products = self.network.dtype, self.network.precision
        self.images = Views(pixels, spec, self.device, self.dtype)
        with devices.borrowing(self.device):
            distributed.unite(model)

    def __len__(self) -> int:
        return len(self.images)

    def at_precision(self, module: nn.Module) -> FastPath:
        return FastPath(module, self.precision, estimate=self.precision != "float32")

    def features(self, views: Tensor, network: nn.Module | None = None) -> Tensor:
        """(views, d) in float32, from the model or a stand-in. In a step, the ranks share them."""

        def run(part: Tensor) -> Tensor:
            return features(network or self.network, part).float()

        return distributed.spread(run, views) if torch.is_grad_enabled() else run(views)

    @torch.no_grad()
    def outputs(self, pixels: Tensor) -> Tensor:
        """(N, d): the features of these images, without augmentation."""
        parts = pixels.split(self.images.pass_size)
        return torch.cat([self.features(self.spec.normalize(part)) for part in parts])

    def embed(self, progress: Progress = False, images: Views | None = None) -> Tensor:
        """`outputs` in eval mode, of all the student's images or of others."""
        images = images or self.images
        passes = counting("Embedding", images.passes(), len(images), progress)
        with evaluating(self.model):
            return join_features(map(self.outputs, passes), len(images))

    def width(self) -> int:
        """The length of a feature vector."""
        with evaluating(self.model):
            return self.outputs(self.images.store[:2]).shape[1]

    @contextmanager
    def modes(self, live_statistics: bool, dropout: bool = False) -> Iterator[None]:
        """Whether BatchNorm is in training mode, and whether all the other layers are."""
        with evaluating(self.model), devices.borrowing(self.device):
            for module in self.model.modules():
                module.training = live_statistics if isinstance(module, BatchNorm) else dropout
            yield
