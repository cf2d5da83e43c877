"""Building the model that an adapter names."""

from contextlib import suppress
from pathlib import Path

from torch import nn

from dnc_ext.adapt.adapter import is_source_of, load_adapter
from dnc_ext.adapt.adapter_file import adapter_info
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.models import load_backbone
from dnc_ext.models.places import local_names


def load_model(
    path: StrPath, *, model: StrPath | None = None, weights: StrPath | None = None
) -> nn.Module:
    """The adapted model: the source that the adapter at `path` names, with that adapter.

    Args:
        model, weights: As for `load_backbone`, if the source is not where the adapter says.

    Returns:
        The model, on the CPU and in eval mode, with its input size and any read-out.

    Raises:
        InputError: The file is damaged, or its source cannot be found or has other weights.

    Example:
        >>> features = embed(load_model("tiles.safetensors"), load_images("tiles"))
    """
    return with_adapter(Path(path).expanduser(), model, weights)


def with_adapter(
    path: Path, model: nn.Module | StrPath | None, weights: StrPath | None
) -> nn.Module:
    """`load_model`. A module as the `model` is the source itself, and is changed in place."""
    source = model if isinstance(model, nn.Module) else source_of(path, model, weights)
    return load_adapter(source, path)


def source_of(path: Path, model: StrPath | None, weights: StrPath | None) -> nn.Module:
    """The model without the adapter at `path`."""
    recorded = adapter_info(path).model  # first, so that a bad file costs no download
    if model:
        return load_backbone(model, weights)
    if not recorded:
        raise InputError(f"{path} does not name its source model; give it with --model")
    if weights:
        return load_backbone(recorded, weights)
    for local in local_names(recorded, path):
        with suppress(InputError):  # another file of the same name
            if is_source_of(found := load_backbone(local), path):
                return found
    try:
        return load_backbone(recorded)
    except InputError as error:
        raise InputError(
            f"give the source weights of {path} with --model or --weights: {error}"
        ) from error
