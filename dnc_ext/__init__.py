"""Adapt a pretrained model to a new image domain from unlabeled images."""

import lazy_loader

from dnc_ext import old_pickles

__version__ = "0.2.0"

old_pickles.register_modules()

# The names of __init__.pyi are imported on first use, so that `dnc --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
