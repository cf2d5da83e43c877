"""The model that is being trained, and its images, on the training device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dnc_ext import distributed
from dnc_ext.data import normalize
from dnc_ext.data.pixel_file import PixelFile
from dnc_ext.inference.embedding import join_features
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import Preprocessing, device_of, evaluating, features
from dnc_ext.ops.augment import augment, normalising_affine
from dnc_ext.progress import progress_bar
from dnc_ext.training.memory import reusing_memory
from dnc_ext.training.placement import place

EMBED_PIXELS = 128 * 64 * 64  # in a batch on a CPU; a GPU takes 16 times as many


class Student:
    def __init__(
        self,
        model: nn.Module,
        pixels: Tensor | PixelFile,
        preprocessing: Preprocessing,
        precision: str = "auto",
    ) -> None:
        self.model, self.precision = model, precision
        self.network = self.at_precision(model)
        self.preprocessing = preprocessing
        self.device = device_of(model)
        self.pixels = place(pixels, self.device)  # (N, size, size, 3), uint8
        self.dtype = self.network.dtype
        self.affine = normalising_affine(preprocessing.mean, preprocessing.std).to(self.device)
        self._spreading = self._united = False

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def pass_size(self) -> int:
        """The images in a batch that needs no gradient."""
        room = EMBED_PIXELS * (16 if self.pixels.is_cuda else 1)
        return max(1, room // self.preprocessing.size**2)

    def views(self, index: Tensor, draws: Tensor, fetched: Tensor | None = None) -> Tensor:
        """`fetched` is `pixels[index]`, which a CUDA graph cannot fetch from off the device."""
        if isinstance(self.pixels, Tensor):
            return augment(self.pixels, index, draws, self.affine, self.dtype)
        pixels = self.pixels[index] if fetched is None else fetched
        in_order = torch.arange(len(index), device=self.device)
        return augment(pixels, in_order, draws, self.affine, self.dtype)

    def features(self, views: Tensor, network: nn.Module | None = None) -> Tensor:
        """(views, d) in float32, computed in `self.dtype` by the model, or by a stand-in for it."""
        return self.spread(lambda part: features(network or self.network, part).float(), views)

    def spread(self, function: Callable[[Tensor], Tensor], views: Tensor) -> Tensor:
        """`function(views)`, which calls the model. Within a step, the ranks share the views."""
        return distributed.spread(function, views) if self._spreading else function(views)

    def at_precision(self, module: nn.Module) -> FastPath:
        return FastPath(module, self.precision, estimate=self.precision != "float32")

    @torch.no_grad()
    def width(self) -> int:
        """The length of a feature vector."""
        with evaluating(self.model):
            return features(self.model, normalize(self.pixels[:2], self.preprocessing)).shape[1]

    @torch.no_grad()
    def embed(self, progress: bool = False) -> Tensor:
        """(N, d): every image's features, in eval mode and without augmentation."""

        def batches(advance: Callable[[int], None]) -> Iterator[Tensor]:
            for pixels in self.pixels.split(self.pass_size):
                yield self.features(normalize(pixels, self.preprocessing))
                advance(len(pixels))

        with evaluating(self.model), progress_bar("Embedding", len(self), progress) as advance:
            return join_features(batches(advance), len(self))

    def changing(self) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in changing(self.model).items()}

    def unite(self) -> None:
        """Gives every rank the weights of rank 0, and with them its factorisation. Once."""
        if self._united:
            return
        self._united = True
        tensors = dict((*self.model.named_parameters(), *self.model.named_buffers()))
        shapes = {name: [*tensor.shape, tensor.requires_grad] for name, tensor in tensors.items()}
        distributed.require_same({"the model's tensors": shapes}, self.device)
        distributed.broadcast(tensors.values())

    def upload_all(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.upload(tensor) for name, tensor in batch.items()}

    def upload(self, tensor: Tensor) -> Tensor:
        """Moves a tensor to the device without waiting for the work that is queued there."""
        if self.device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

    @contextmanager
    def modes(self, live_statistics: bool, dropout: bool = False) -> Iterator[None]:
        """Whether BatchNorm is in training mode, and whether all the other layers are."""
        with evaluating(self.model):
            for module in self.model.modules():
                module.training = live_statistics if isinstance(module, _BatchNorm) else dropout
            yield

    @contextmanager
    def working(self) -> Iterator[None]:
        """On this device, with memory reused, and with torch's generators put back afterwards."""
        cards = [] if self.device.type == "cpu" else [self.device]
        with (
            reusing_memory(self.device),
            torch.cuda.device_of(self.affine),
            torch.random.fork_rng(cards, device_type=self.device.type if cards else "cuda"),
        ):
            yield

    @contextmanager
    def spreading(self) -> Iterator[None]:
        self._spreading = True
        try:
            yield
        finally:
            self._spreading = False

    def seed_dropout(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)


def changing(module: nn.Module) -> dict[str, Tensor]:
    """What training writes to: the parameters that require grad, and the buffers."""
    trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
    return trained | dict(module.named_buffers())
