"""The model that trains, at a precision, with the images that it trains on."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dnc_ext import devices, distributed
from dnc_ext.data import PixelStore
from dnc_ext.inference.feature_rows import join_features
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import InputSpec, device_of, evaluating, features
from dnc_ext.ops.augment import augment
from dnc_ext.ops.private_torch import BatchNorm
from dnc_ext.progress import Progress, counting

PASS_PIXELS = 128 * 64 * 64  # in a batch on a CPU; a GPU takes 16 times as many


def pass_size(side: int, device: torch.device) -> int:
    """The images in a batch that needs no gradient."""
    return max(1, PASS_PIXELS * (16 if device.type == "cuda" else 1) // side**2)


class Views:
    """A set of images on the training device, and the views of them that a model sees."""

    def __init__(
        self, pixels: PixelStore | Tensor, spec: InputSpec, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.store = (PixelStore(pixels) if isinstance(pixels, Tensor) else pixels).to(device)
        self.affine, self.dtype = spec.affine().to(device), dtype
        self.pass_size = pass_size(spec.size, device)

    def __len__(self) -> int:
        return len(self.store)

    def passes(self) -> Iterator[Tensor]:
        """Every image's pixels, `pass_size` at a time."""
        return self.store.split(self.pass_size)

    def augmented(self, index: Tensor, draws: Tensor, fetched: Tensor | None = None) -> Tensor:
        """`fetched` is `store[index]`, which a CUDA graph cannot fetch from off the device."""
        if (pixels := self.store.resident) is None:
            pixels = self.store[index] if fetched is None else fetched
            index = torch.arange(len(index), device=pixels.device)
        return augment(pixels, index, draws, self.affine, self.dtype)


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
        self.dtype = self.network.dtype
        self.images = Views(pixels, spec, self.device, self.dtype)
        with devices.borrowing(self.device):
            distributed.unite(model)

    def __len__(self) -> int:
        return len(self.images)

    @property
    def products(self) -> str:
        """The type of the products' operands, which the first batch may yet widen to float32."""
        return self.network.precision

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
