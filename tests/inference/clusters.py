"""Made-up features: a direction for each class, under noise."""

import torch

from dnc_ext.data import Labels


def clusters(counts, noise=0.3, width=24):
    """The features and the labels. The classes' directions are the same in every call."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    centres = torch.randn(32, width, generator=torch.Generator().manual_seed(1))
    return 1 + centres[labels] + noise * torch.randn(len(labels), width), labels


def named(labels):
    """Positions as the classes a, b, c and so on."""
    return Labels.named(chr(ord("a") + int(k)) for k in labels)
