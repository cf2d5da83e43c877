import copy

import pytest

from dnc_ext.models import load_backbone


@pytest.fixture(scope="session")
def pretrained():
    """Not to be changed: take `resnet18` for that."""
    return load_backbone("resnet18.a1_in1k")


@pytest.fixture
def resnet18(pretrained):
    return copy.deepcopy(pretrained)
