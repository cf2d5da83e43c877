"""Made-up features: a direction for each class, under noise."""

import torch


def clusters(counts, noise=0.3, width=24):
    """The features and the labels. The classes' directions are the same in every call."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    centres = torch.randn(32, width, generator=torch.Generator().manual_seed(1))
    return 1 + centres[labels] + noise * torch.randn(len(labels), width), labels
