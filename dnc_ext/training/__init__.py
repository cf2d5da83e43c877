"""The one training loop: its step, checkpoints and ranks. It knows no recipe."""

from dnc_ext.training.loop import Training, train
from dnc_ext.training.memory import reusing_memory

__all__ = ["Training", "reusing_memory", "train"]
