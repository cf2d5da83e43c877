"""Adapt a pretrained ConvNet to a new image domain from unlabeled images."""

import lazy_loader

from dnc_ext.moved import backbones as backbones

__version__ = "0.1.0"

# The names of __init__.pyi are imported on first use, so that `dnc --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
