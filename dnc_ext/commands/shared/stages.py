"""What every job starts with: its device, its kernels, its labeled images and its model."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dnc_ext import distributed, models
from dnc_ext.adapt import load_adapter
from dnc_ext.adapt.bands import added_values
from dnc_ext.adapt.division import stem_of
from dnc_ext.adapt.source_model import source_of
from dnc_ext.devices import choose_device
from dnc_ext.ops import native
from dnc_ext.settings.groups import Network
from dnc_ext.settings.record import Job


@contextmanager
def joined(device: str) -> Iterator[torch.device]:
    """Joins any other ranks, and yields this one's device. Only rank 0 says what it does."""
    with distributed.joined(choose_device(device)) as own:
        if not distributed.leads():
            logging.getLogger("dnc_ext").setLevel(logging.WARNING)
        yield own


def ready_backend(device: torch.device, algorithm: str) -> str:
    """Whose kernels will run. Builds ours now, so that no stage's time includes that."""
    if algorithm == "fused":
        native.library(native.backend(device))  # raises, with the remedy
    return native.backend(device) if native.available(device) else "torch"


def load_source(network: Network) -> nn.Module:
    """The model without the adapter. An adapter names it, unless --model does."""
    if network.adapter:
        return source_of(network.adapter, network.model, network.weights)
    return models.load_backbone(network.name, network.weights)


def ready_model(network: Network, source: nn.Module | None = None) -> nn.Module:
    """With its adapter, on its device, and with its size as the model's own."""
    device = choose_device(network.device)
    model = load_source(network) if source is None else source
    if network.adapter:
        load_adapter(model, network.adapter)
    models.record_input_spec(model, spec := models.input_spec_of(model, network.size))
    check_size(model, network.size or spec.size)
    return model.to(device)


def untrained(name: str, seed: int) -> nn.Module:
    """With its weights in the views' layout, or each convolution would reorder them every step."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = models.build(name, pretrained=False).eval()
    return model.to(memory_format=torch.channels_last)


def check_size(model: nn.Module, asked: int) -> None:
    if (size := models.input_spec_of(model, asked).size) != asked:
        logging.getLogger(__name__).info(
            f"Rounding the size {asked} to {size}, which suits the model's patches"
        )
    shape = 1, models.input_spec_of(model).channels, size, size
    with torch.no_grad(), models.trying_size(size), models.backbone_of(model).at_size(size):
        models.features(model, torch.zeros(shape, device=models.device_of(model)))


def trained_values(model: nn.Module, spec: models.InputSpec) -> int:
    """Of a prepared model that is to take `spec`, whether or not its stem has those bands yet."""
    count = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if spec.visible and isinstance(stem := stem_of(model), nn.Conv2d) and stem.weight.requires_grad:
        count -= stem.weight[:, :3].numel()  # its visible bands stay
    return count + added_values(model, spec)


def result_of(job: Job, model: nn.Module, **resolved: Any) -> dict[str, Any]:
    size = models.input_spec_of(model).size
    return job.result(model=models.architecture_of(model), size=size, **resolved)


@contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Adds to the stage's time. Each stage ends by reading a result, so a GPU has finished."""
    start = time.perf_counter()
    yield
    seconds[stage] = seconds.get(stage, 0) + time.perf_counter() - start
