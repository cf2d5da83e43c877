import copy

import pytest
import timm
import torch
from torch import nn

from dnc_ext import Adapters, AtomLinear, load_adapter, merge, prepare, save_adapter
from dnc_ext.errors import InputError
from dnc_ext.layers import UpdatedLayer
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import features, input_spec_of, record_input_spec

TINY = {"img_size": 28, "patch_size": 7, "embed_dim": 32, "depth": 2, "num_heads": 2}


def transformer(name):
    torch.manual_seed(0)
    if name != "transformers":
        model = timm.create_model(name, num_classes=0, **TINY).eval()
        record_input_spec(model, input_spec_of(model, 28))
        return model
    from transformers import Dinov2Config, Dinov2Model

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return Dinov2Model(Dinov2Config(**sizes, image_size=28, patch_size=7)).eval()


@torch.no_grad()
def train_a_little(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("shape", "atoms", "side"),
    [((16, 24), 64, 8), ((16, 24), 20, 4), ((12, 18), 64, 6), ((5, 7), 64, 1)],
)
def test_dividing_loses_no_bit(shape, atoms, side):
    plain = nn.Linear(*shape)
    layer = AtomLinear.from_linear(plain, atoms)
    assert layer.atoms.shape == (side**2, side, side)
    assert layer.weight.equal(plain.weight)
    assert layer.to_linear().weight.equal(plain.weight)


def test_each_block_is_a_mix_of_the_atoms_and_only_they_get_a_gradient():
    layer = train_a_little(AtomLinear(16, 24, bias=False, dtype=torch.float64))
    x = torch.randn(3, 16, dtype=torch.float64)
    factors = layer.coefficients, layer.atoms, x.view(3, 2, 8)
    true = torch.einsum("abk,kij,pbj->pai", *factors).flatten(1)
    torch.testing.assert_close(y := layer(x), true)
    y.square().sum().backward()
    torch.testing.assert_close(
        layer.atoms.grad, *torch.autograd.grad(true.square().sum(), layer.atoms)
    )
    assert layer.coefficients.grad is None


@pytest.mark.parametrize("layer", [nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1, groups=2), nn.ReLU()])
def test_other_layers_are_refused(layer):
    with pytest.raises(InputError, match="neither"):
        AtomLinear.from_linear(layer)


@pytest.mark.parametrize("stride", [None, 1, 2])
def test_the_fast_path_packs_it_and_estimates_its_gradient(stride):
    torch.manual_seed(0)
    plain = nn.Conv2d(16, 24, 1, stride) if stride else nn.Linear(16, 24)
    model = nn.Sequential(train_a_little(AtomLinear.from_linear(plain)), nn.GELU())
    x = torch.randn(32, 16, 16, 16)

    def gradient(run):
        return torch.autograd.grad(run(x).square().sum(), model[0].atoms)[0]

    true, fast = gradient(model), FastPath(model)
    assert (gradient(fast) - true).norm() < 1e-5 * true.norm()
    assert fast.coverage.packed == 1
    assert 1e-3 < (gradient(FastPath(model, estimate=True)) - true).norm() / true.norm() < 0.3
    torch.testing.assert_close(merge(copy.deepcopy(model))(x), model(x))


@pytest.mark.parametrize("method", ["atoms", "atoms-16", "lora-2", "norm", "full"])
@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "eva02_tiny_patch14_224", "transformers"])
def test_a_transformer_is_prepared_saved_switched_and_merged(name, method, tmp_path):
    source, x, path = transformer(name), torch.randn(2, 3, 28, 28), tmp_path / "a.safetensors"
    model = copy.deepcopy(source)
    report = prepare(model, method)
    assert features(model, x).equal(features(source, x))
    linear = sum(isinstance(module, nn.Linear) for module in source.modules())
    kinds = {"atoms": AtomLinear, "lora": UpdatedLayer}
    if kind := kinds.get(method.partition("-")[0]):
        assert sum(isinstance(module, kind) for module in model.modules()) == linear
    adapted = features(train_a_little(model), x)
    assert not adapted.allclose(features(source, x))
    save_adapter(model, path)
    if method.startswith("atoms"):
        assert path.stat().st_size < 4 * report.trainable + 20_000
    assert features(load_adapter(copy.deepcopy(source), path), x).equal(adapted)
    assert features(Adapters(copy.deepcopy(source), {"a": path}).use("a"), x).equal(adapted)
    torch.testing.assert_close(features(FastPath(model), x), adapted, atol=1e-4, rtol=1e-4)
    source.load_state_dict(merge(model).state_dict())
    torch.testing.assert_close(features(source, x), adapted)


def test_an_adapter_loads_whatever_size_the_transformer_had_when_it_was_saved(tmp_path):
    source = timm.create_model("vit_tiny_patch16_224", num_classes=0, **TINY)
    prepare(model := copy.deepcopy(source))
    save_adapter(model, tmp_path / "a.safetensors")
    assert model.pos_embed.equal(source.pos_embed)
    assert load_adapter(source, tmp_path / "a.safetensors").patch_embed.img_size == (224, 224)
