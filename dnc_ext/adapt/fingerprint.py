"""Digests of the weights that a model started from, by which an adapter knows its source."""

import hashlib

import torch
from torch import Tensor, nn

from dnc_ext.errors import InputError
from dnc_ext.layers import UpdatedLayer
from dnc_ext.models import backbone_of
from dnc_ext.models.info import origin_of


def source_fingerprint(model: nn.Module) -> dict[str, str]:
    """Each parameter's digest, but for those that change with the input's size. Refuses a model
    that is no longer a source model."""
    if any(origin_of(module) or isinstance(module, UpdatedLayer) for module in model.modules()):
        raise InputError(
            "the model is already divided, prepared or adapted; start again from the source "
            "model, or call merge(model) to make this one the source"
        )
    for name, parameter in model.named_parameters():
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            raise InputError(f"'{name}' has no values yet; load the model's weights first")
    sized = backbone_of(model).position_names()
    return {name: digest(each) for name, each in model.named_parameters() if name not in sized}


def digest(tensor: Tensor) -> str:
    """Of the shape and the values as float32, so the same on any device and in any layout."""
    values = tensor.detach().to("cpu", torch.float32).contiguous()
    hashed = hashlib.sha256(",".join(map(str, values.shape)).encode() + b";")
    hashed.update(values.numpy().reshape(-1).data)
    return hashed.hexdigest()[:16]
