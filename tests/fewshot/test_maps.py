"""Conv-4, ResNet-12, and the feature maps of other backbones."""

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

from dnc_ext.errors import InputError
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import input_spec_of
from dnc_ext.models.few_shot import Conv4, DropBlock, ResNet12
from dnc_ext.models.maps import FeatureMaps, require_maps


@pytest.mark.parametrize(
    ("kind", "parameters", "channels"), [(Conv4, 113_088, 64), (ResNet12, 12_424_320, 640)]
)
def test_published_sizes(kind, parameters, channels):
    model = kind().eval()
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    size = input_spec_of(model).size
    assert FeatureMaps(model)(torch.zeros(1, 3, size, size)).shape == (1, channels, 5, 5)
    kernel = max(model.parameters(), key=torch.numel)
    assert kernel.var().item() == pytest.approx(2 / (9 * channels), rel=0.05)


def test_drop_block_ramps_up_and_drops_whole_squares():
    drop, x = DropBlock(), torch.ones(40, 100, 10, 10)
    assert (drop(x) == 0).float().mean() < 1e-3
    for steps, rate in ((20_000, 0.05), (10**6, 0.1)):
        drop.steps.fill_(steps)
        y = drop(x)
        assert 0.8 * rate < (y == 0).float().mean() < 1.1 * rate  # some squares overlap
        assert y.mean().item() == pytest.approx(1, abs=1e-4)
        assert (y == 0).sum((2, 3)).unique()[:2].tolist() == [0, 25]
    assert drop(x[..., :2, :2]).shape == (40, 100, 2, 2)
    assert drop.eval()(x) is x


def headless(model, name):
    setattr(model, name, nn.Identity())
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.create_model("test_resnet", num_classes=0),
        lambda: headless(torchvision.models.mobilenet_v3_small(), "classifier"),  # many pools
        lambda: headless(torchvision.models.DenseNet(4, (1, 1, 1, 1), 8), "classifier"),
        lambda: nn.Sequential(nn.Conv2d(3, 4, 32, 32), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1)),
    ],
)
@torch.no_grad()
def test_maps_are_what_the_model_pools(make):
    model, x = make().eval(), torch.randn(2, 3, 64, 64)
    for network in (FeatureMaps(model), FastPath(FeatureMaps(model))):
        maps, features = network(x), model(x).flatten(1)
        assert maps.shape[2:] == (2, 2)
        assert_close(maps.mean((2, 3)) / features.abs().max(), features / features.abs().max())


def test_a_model_without_maps_is_refused():
    with pytest.raises(InputError, match=r"needs feature maps .* gives \(1, 12\)"):
        require_maps(FeatureMaps(nn.Flatten())(torch.zeros(1, 3, 2, 2)))
