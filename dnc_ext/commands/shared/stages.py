"""What every job starts with: its device, its kernels, its labeled images and its model."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from dnc_ext import distributed, models
from dnc_ext.adapt import adapter_info, load_adapter
from dnc_ext.adapt.adapter import is_source_of
from dnc_ext.adapt.bands import added_values
from dnc_ext.adapt.division import stem_of
from dnc_ext.devices import choose_device
from dnc_ext.errors import InputError
from dnc_ext.models.places import local_names
from dnc_ext.ops import native
from dnc_ext.settings import DEFAULT_MODEL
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
    # The adapter is read first, so that a bad file costs no download.
    recorded = adapter_info(network.adapter).model if network.adapter else DEFAULT_MODEL
    if not (name := network.model or recorded):
        raise InputError(f"{network.adapter} does not name its source model; give it with --model")
    if network.adapter and not (network.model or network.weights):
        for local in local_names(name, network.adapter):
            with suppress(InputError):  # another file of the same name
                if is_source_of(model := models.load_backbone(local), network.adapter):
                    return model
    try:
        return models.load_backbone(name, network.weights)
    except InputError as error:
        if network.model or network.weights or not network.adapter:
            raise
        raise InputError(
            f"give the source weights of {network.adapter} with --model or --weights: {error}"
        ) from error


def ready_model(network: Network, source: nn.Module | None = None) -> nn.Module:
    """With its adapter, on its device, and with its size as the model's own."""
    device, model = (
        choose_device(network.device),
        load_source(network) if source is None else source,
    )
    if network.adapter:
        load_adapter(model, network.adapter)
    models.record_input_spec(model, spec := models.input_spec_of(model, network.size))
    check_size(model, spec.size)
    return model.to(device)


def untrained(name: str, seed: int) -> nn.Module:
    """With its weights in the views' layout, or each convolution would reorder them every step."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = models.build(name, pretrained=False).eval()
    return model.to(memory_format=torch.channels_last)


def check_size(model: nn.Module, size: int) -> None:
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
