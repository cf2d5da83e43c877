"""The model that a command is given: by name, by file, or by its adapter."""

from pathlib import Path

from torch import nn

from dnc_ext import models
from dnc_ext.adapt import adapter_info, load_adapter
from dnc_ext.errors import InputError
from dnc_ext.pipelines.job import Job


def load_model(name: str | None, weights: Path | None, adapter: Path | None) -> nn.Module:
    source = load_source(name, weights, adapter)
    return source if adapter is None else load_adapter(source, adapter)


def load_source(name: str | None, weights: Path | None, adapter: Path | None) -> nn.Module:
    """The model without the adapter. An adapter names it, which `name` and `weights` override."""
    if adapter is None:
        return models.load_backbone(name or Job.model, weights)
    recorded = adapter_info(adapter).model  # first, so that a bad file costs no download
    if not (source := name or recorded):
        raise InputError(f"{adapter} does not name its source model; give it with --model")
    try:
        return models.load_backbone(source, weights)
    except InputError as error:
        if name or weights:
            raise
        raise InputError(
            f"give the source weights of {adapter} with --model or --weights: {error}"
        ) from error
