"""Putting a model to use: features, classes for new images, and export."""

from dnc_ext.inference.embedding import embed, embed_maps
from dnc_ext.inference.prediction import Predictions, predict

__all__ = ["Predictions", "embed", "embed_maps", "predict"]
