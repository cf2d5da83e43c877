"""A backbone by name, with its published weights or with a local file's."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.models.info import note
from dnc_ext.models.libraries import build
from dnc_ext.models.places import located, located_folder, split_name
from dnc_ext.models.weights import described_model, load_weights, timm_weights_in

WEIGHT_SUFFIXES = {".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar"}


def load_backbone(name: StrPath, weights: StrPath | None = None) -> nn.Module:
    """The model `name`, without its classifier and in eval mode.

    Args:
        name: A timm name, "resnet10", "torchvision:NAME", or a transformers model's hub name or
            folder. Or a weights file, if its metadata or a config.json beside it names the
            architecture. "NAME=./PATH", as an adapter records it, gives both.
        weights: A safetensors or torch file, such as a Lightning checkpoint. Nothing is then
            downloaded.

    Raises:
        InputError: The name is unknown, the download fails, or the file does not fit.

    Example:
        >>> model = load_backbone("resnet50", weights="simclr.ckpt")
    """
    if weights is None:
        name = timm_weights_in(Path(name)) or name
    name = os.fspath(name)
    options: dict[str, Any] = {}
    architecture, recorded = split_name(name)
    if recorded and not Path(name).exists():
        name, weights = architecture, weights or located(recorded)
        with suppress(InputError):  # a file need not describe itself
            described, its_options = described_model(Path(weights))
            options = its_options if described == name else {}
    elif weights is None and (Path(name).is_file() or Path(name).suffix in WEIGHT_SUFFIXES):
        weights = name
        name, options = described_model(Path(weights))
    name = located_folder(name)
    model = build(name, pretrained=weights is None, **options)
    if weights is not None:
        load_weights(model, Path(weights), name)
        note(model, weights=os.fspath(Path(weights).absolute()))
    # timm's configuration would claim its default weights, and drops the hf-hub:owner/ of a name.
    if weights is not None or ":" in name or "/" in name:
        note(model, name=name)
    return model.eval()
