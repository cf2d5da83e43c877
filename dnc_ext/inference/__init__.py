"""Putting a model to use: features, what to label, a check, predictions and export."""

from dnc_ext.inference.checking import check
from dnc_ext.inference.classifier import Classifier
from dnc_ext.inference.embedding import embed, embed_maps
from dnc_ext.inference.prediction import Predictions, predict
from dnc_ext.inference.suggestion import suggest

__all__ = ["Classifier", "Predictions", "check", "embed", "embed_maps", "predict", "suggest"]
