"""The one training loop: its step, checkpoints and ranks. It knows no recipe."""

from dnc_ext.training.loop import Training, train

__all__ = ["Training", "train"]
