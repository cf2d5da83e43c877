"""Backbones: loading one by name or from a file, what it expects as input, and calling it."""

from dnc_ext.models.calling import device_of, evaluating, features, trying_size
from dnc_ext.models.info import (
    architecture_of,
    info_of,
    input_spec_of,
    name_of,
    record_input_spec,
    unwrapped,
)
from dnc_ext.models.input_spec import InputSpec
from dnc_ext.models.libraries import build, resnet10
from dnc_ext.models.loading import load_backbone
from dnc_ext.models.weights import save_weights

__all__ = [
    "InputSpec",
    "architecture_of",
    "build",
    "device_of",
    "evaluating",
    "features",
    "info_of",
    "input_spec_of",
    "load_backbone",
    "name_of",
    "record_input_spec",
    "resnet10",
    "save_weights",
    "trying_size",
    "unwrapped",
]
