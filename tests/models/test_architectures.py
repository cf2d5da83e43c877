"""ConvNets of timm, torchvision and transformers: each loads, divides exactly and trains."""

import copy
import json

import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file
from timm.layers import Conv2dSame
from torch import nn

from dnc_ext import conform, load_adapter, merge, prepare, save_adapter
from dnc_ext.errors import DncWarning, InputError
from dnc_ext.layers.atom_conv import AtomConv2dSame
from dnc_ext.models import (
    InputSpec,
    build,
    features,
    input_spec_of,
    load_backbone,
    name_of,
    record_input_spec,
    resnet10,
    save_weights,
)
from dnc_ext.models.input_spec import IMAGENET

SIZE = 32
HALVES = (0.5, 0.5, 0.5)
PUBLISHED = {"resnet18.a1_in1k": 512, "resnet50.a1_in1k": 2048, "microsoft/resnet-50": 2048}
RANDOM = {
    "resnet10": 512,
    "convnext_tiny": 768,
    "tf_efficientnet_b0": 1280,
    "resnext26ts": 2048,
    "torchvision:mobilenet_v3_small": 1024,
    "torchvision:densenet121": 1024,
}


@torch.no_grad()
def stand_in(name):
    """Random weights, with no branch scaled to zero, and the statistics of random images."""
    model = build(name, pretrained=False)
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1 and not key.endswith("bias"):
            parameter.uniform_(0.2, 0.6)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.bias.normal_(0, 0.2)
    model.train()(torch.randn(8, 3, SIZE, SIZE))
    return model.eval()


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(("name", "width"), (PUBLISHED | RANDOM).items())
def test_a_backbone_keeps_its_features_and_trains(name, width):
    if "/" in name:
        pytest.importorskip("transformers")
    model = load_backbone(name) if name in PUBLISHED else stand_in(name)
    assert name_of(model).startswith(name)
    same = [key for key, module in model.named_modules() if isinstance(module, Conv2dSame)]
    x = torch.randn(2, 3, SIZE, SIZE)
    with torch.no_grad():
        source = features(model, x)
        report = prepare(model)
        assert source.shape == (2, width)
        assert distance(*source) > 0.02  # the features depend on the image
        assert distance(features(model, x), source) < 1e-3
    assert all(isinstance(model.get_submodule(key), AtomConv2dSame) for key in same[1:])

    layers = [model.get_submodule(layer.name) for layer in report.divided]
    before = [layer.atoms.detach().clone() for layer in layers]
    training = conform(model, list(torch.rand(4, 3, SIZE, SIZE)), steps=2, size=SIZE)
    assert torch.tensor(training.losses).isfinite().all()
    assert not any(map(torch.equal, before, (layer.atoms for layer in layers)))


def test_resnet10_is_torchvisions_with_one_block_a_stage():
    ours = resnet10().eval()
    theirs = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]).eval()
    theirs.fc = nn.Identity()
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(mine.std(), other.std(), atol=0, rtol=0.05)
        torch.testing.assert_close(mine.mean(), other.mean(), atol=0.01, rtol=0)
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(1, 3, SIZE, SIZE)
    torch.testing.assert_close(ours(x), theirs(x))


def test_a_weights_file_keeps_the_architecture_and_the_preprocessing(tmp_path):
    model, path = build("test_resnet", pretrained=False), tmp_path / "source.safetensors"
    record_input_spec(model, InputSpec(24, (0.1, 0.2, 0.3), HALVES))
    save_weights(model.to(memory_format=torch.channels_last), "test_resnet", path)
    for loaded in (load_backbone(path), load_backbone("test_resnet", path)):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
        assert input_spec_of(loaded) == input_spec_of(model)
    for manifest, message in (('{"format": 9}', "format 9.*upgrade"), ("[]", "damaged")):
        other = tmp_path / "other.safetensors"
        save_file(load_file(path), other, {"dnc_ext.weights": manifest})
        with pytest.raises(InputError, match=message):
            load_backbone("test_resnet", other)


def test_torchvision_by_name_drops_the_classifier_and_knows_its_input(tmp_path):
    theirs = torchvision.models.shufflenet_v2_x0_5().eval()
    torch.save(theirs.state_dict(), tmp_path / "w.pth")
    ours = load_backbone("torchvision:shufflenet_v2_x0_5.IMAGENET1K_V1", tmp_path / "w.pth")
    x = torch.randn(1, 3, SIZE, SIZE)
    assert torch.equal(theirs.fc(ours(x)), theirs(x))
    assert prepare(theirs).divided
    with torch.device("meta"):
        assert input_spec_of(build("torchvision:efficientnet_b2", pretrained=False)).size == 288


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet10", "no published weights.*dnc pretrain"),
        ("torchvision:resnet19", "did you mean torchvision:resnet18"),
        ("torchvision:resnet18.V1", "did you mean .*resnet18.IMAGENET1K_V1"),
    ],
)
def test_names_without_weights_are_refused(name, message):
    with pytest.raises(InputError, match=message):
        load_backbone(name)


def test_the_papers_method_has_nothing_to_divide_in_a_transformer():
    with pytest.raises(InputError, match=r"nothing to divide: every convolution is skipped"):
        prepare(build("test_vit", pretrained=False), "dc-9")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def classifier(transformers, tmp_path):
    """A small transformers model, which is also saved in `tmp_path`."""
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained(tmp_path)
    return model


def test_a_damaged_image_processor_is_not_taken_for_imagenets(classifier, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.')
    with pytest.raises(InputError, match="cannot read the image processor"):
        input_spec_of(load_backbone(tmp_path))


def test_transformers_by_folder_and_as_an_object(transformers, classifier, tmp_path):
    options = {"size": {"shortest_edge": 48}, "image_mean": [0.1, 0.2, 0.3], "image_std": HALVES}
    transformers.ConvNextImageProcessor(**options).save_pretrained(tmp_path)
    x = torch.randn(2, 3, SIZE, SIZE)
    expected = classifier.resnet(x).pooler_output.flatten(1)
    assert torch.equal(features(classifier, x), classifier(x).logits)
    for model in (load_backbone(tmp_path), transformers.AutoModel.from_pretrained(tmp_path)):
        assert torch.equal(features(model, x), expected)
        assert input_spec_of(model) == InputSpec(48, (0.1, 0.2, 0.3), HALVES)
        assert name_of(model) == str(tmp_path)
    source = copy.deepcopy(model)
    prepare(model, "lodc-9+loco")
    conform(model, list(torch.rand(4, 3, SIZE, SIZE)), steps=2, size=SIZE)
    save_adapter(model, tmp_path / "adapter")
    merged = merge(load_adapter(source, tmp_path / "adapter"))
    torch.testing.assert_close(features(merged, x), features(model, x))
    assert not torch.allclose(features(merged, x), expected)


def test_transformers_input_that_is_unknown_or_bgr(transformers, classifier, tmp_path):
    with pytest.warns(DncWarning, match="assuming ImageNet's"):
        assert input_spec_of(load_backbone(tmp_path)) == IMAGENET
    classifier.save_pretrained(tmp_path / "bgr")
    transformers.MobileViTImageProcessor().save_pretrained(tmp_path / "bgr")
    with pytest.raises(InputError, match="BGR"):
        input_spec_of(load_backbone(tmp_path / "bgr"))


def test_transformers_files_that_are_not_the_whole_model_are_refused(classifier, tmp_path):
    with pytest.raises(InputError, match="give its folder"):
        load_backbone(tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"depths": [1, 2]}))
    with pytest.raises(InputError, match=r"lacks \d+ of its tensors"):
        load_backbone(tmp_path)
