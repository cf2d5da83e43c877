"""Backbones: loading one by name or from a file, what it expects as input, and calling it."""

from dnc_ext.models.calling import device_of, evaluating, features, trying_size
from dnc_ext.models.libraries import build, resnet10
from dnc_ext.models.loading import architecture_of, load_backbone, name_of
from dnc_ext.models.preprocessing import Preprocessing, preprocessing_of, record_preprocessing
from dnc_ext.models.weights import save_weights

__all__ = [
    "Preprocessing",
    "architecture_of",
    "build",
    "device_of",
    "evaluating",
    "features",
    "load_backbone",
    "name_of",
    "preprocessing_of",
    "record_preprocessing",
    "resnet10",
    "save_weights",
    "trying_size",
]
