"""Backbones: loading one by name or from a file, what it expects as input, and calling it."""

from dnc_ext.models.backbone import Backbone, Description, backbone_of
from dnc_ext.models.calling import device_of, evaluating, features, trying_size, unwrapped
from dnc_ext.models.info import (
    architecture_of,
    info_of,
    input_spec_of,
    name_of,
    read_out_of,
    record_input_spec,
    record_read_out,
)
from dnc_ext.models.input_spec import InputSpec
from dnc_ext.models.libraries import build, resnet10
from dnc_ext.models.loading import load_backbone
from dnc_ext.models.read_out import ReadOut
from dnc_ext.models.weights import save_weights

__all__ = [
    "Backbone",
    "Description",
    "InputSpec",
    "ReadOut",
    "architecture_of",
    "backbone_of",
    "build",
    "device_of",
    "evaluating",
    "features",
    "info_of",
    "input_spec_of",
    "load_backbone",
    "name_of",
    "read_out_of",
    "record_input_spec",
    "record_read_out",
    "resnet10",
    "save_weights",
    "trying_size",
    "unwrapped",
]
