"""Whole blocks of transformers and ConvNeXts on the fast path, against the models in float64."""

import copy

import pytest
import timm
import torch
from torch import nn

from dnc_ext import embed, prepare
from dnc_ext.layers import fast_path, narrowing
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import backbone_of, features
from tests.layers.test_atom_linear import TINY, train_a_little, transformer

STAGES = {"dims": (32, 32, 32, 64), "depths": (1, 1, 1, 1), "patch_size": 3}
TIMM = {
    "dinov2": ("vit_small_patch14_reg4_dinov2", TINY | {"init_values": 0.5}),
    "clip": ("vit_base_patch32_clip_quickgelu_224", TINY),
    "siglip": ("vit_base_patch16_siglip_224", TINY | {"act_layer": "gelu_tanh"}),
    "convnext": ("convnext_tiny", STAGES | {"ls_init_value": 0.5}),
}
TIMM["convnext of 1×1"] = "convnext_tiny", TIMM["convnext"][1] | {"conv_mlp": True}
CHAINED = dict.fromkeys(TIMM, 8) | {"transformers": 12}


def model_of(name, **options):
    if name == "transformers":
        return train_a_little(transformer(name))
    architecture, sizes = TIMM[name]
    return train_a_little(timm.create_model(architecture, num_classes=0, **sizes, **options)).eval()


def relative(found, true):
    return (found - true).norm() / true.norm()


@pytest.mark.parametrize("method", ["atoms", "norm", "lora-2", "full"])
@pytest.mark.parametrize("name", CHAINED)
def test_outputs_and_gradients(name, method):
    prepare(model := model_of(name), method)
    exact, x = copy.deepcopy(train_a_little(model)).double(), torch.randn(3, 3, 28, 28)
    fast, results = FastPath(model), []
    for network, inputs in (fast, x), (exact, x.double()):
        y = features(network, inputs)
        trained = [p for p in network.parameters() if p.requires_grad]
        grads = torch.autograd.grad(y.sin().sum(), trained, materialize_grads=True)
        results.append((y, *grads))
    assert fast.kernels["packed_chain"] == CHAINED[name]
    for found, true in zip(*results, strict=True):
        assert (found - true).norm() <= 1e-4 * true.norm() + 1e-5
    for _ in range(2):  # the second time, with other weights
        with torch.no_grad():
            assert relative(features(fast, x), features(model, x)) < 1e-5
        train_a_little(model)


@pytest.mark.parametrize("name", ["dinov2", "transformers", "convnext"])
@torch.no_grad()
def test_a_read_out_sees_the_layers_in_the_same_pass(name):
    backbone, x = backbone_of(model := model_of(name)), torch.randn(5, 3, 28, 28)
    fast, positions = FastPath(model, "auto", fixed=True), range(len(backbone.layers()))
    found, true = (backbone.describe(network, x, positions) for network in (fast, model))
    assert fast.kernels["packed_chain"] == CHAINED[name]
    assert len(found.statistics) == backbone.statistics_per_layer * len(positions)
    for ours, theirs in zip((found[0], *found[1]), (true[0], *true[1]), strict=True):
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm()


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.mlp.fc1.register_forward_hook(lambda _, __, y: 2 * y),
        lambda block: block.norm2.register_forward_pre_hook(lambda _, x: x[0].sin()),
        lambda block: setattr(block.mlp, "act", nn.SiLU()),
        lambda block: setattr(block.attn, "q_norm", nn.LayerNorm(16)),
    ],
)
@torch.no_grad()
def test_an_unusual_block_is_left_to_torch_and_the_others_are_not(change):
    fast, x = FastPath(model := model_of("dinov2")), torch.randn(2, 3, 28, 28)
    fast(x)
    change(model.blocks[0])
    model.blocks[1].norm1.register_forward_pre_hook(lambda _, x: x[0].sin())
    assert relative(fast(x), model(x)) < 1e-5
    assert fast.kernels["packed_chain"] == 4


def test_dropout_that_is_on_is_left_to_torch():
    fast = FastPath(model_of("dinov2", proj_drop_rate=0.5).train())
    x = torch.randn(2, 3, 28, 28)
    assert not fast(x).equal(fast(x))
    assert "packed_chain" not in fast.kernels
    fast.eval()(x)
    assert fast.kernels["packed_chain"] == 8


def test_a_forward_without_a_graph_still_stores_its_attributes():
    class Keeping(nn.Sequential):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    fast = FastPath(model := Keeping(model_of("dinov2")))
    assert fast(torch.randn(2, 3, 28, 28)) is model.last
    assert fast.kernels["packed_chain"] == 8
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("side", [28, 31])
def test_the_patches_are_cut_by_a_packed_layer(side):
    model = model_of("transformers")
    fast, x = FastPath(model), torch.randn(2, 3, side, side, requires_grad=True)
    found, true = (features(network, x) for network in (fast, model))
    assert fast.kernels["packed_direct"] == 1
    assert relative(found, true) < 1e-5
    assert relative(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (found, true))) < 1e-4


@pytest.mark.parametrize("name", ["dinov2", "convnext", "resnet"])
@torch.no_grad()
def test_8_bits_go_to_as_many_layers_as_the_tolerance_allows(name, monkeypatch):
    """Where the processor lacks the instruction, the kernels run a model of it."""
    model = timm.create_model("test_resnet").eval() if name == "resnet" else model_of(name)
    x, errors = torch.randn(4, 3, 28, 28), []
    if FastPath(model, "auto").precision != "int16":
        pytest.skip("needs AVX2")
    monkeypatch.setattr(fast_path, "multiplies_bytes", lambda: False)
    wide = FastPath(model, "auto")(x)
    assert FastPath(model, "int8")(x).equal(wide)
    monkeypatch.setattr(fast_path, "multiplies_bytes", lambda: True)
    for _ in range(2):  # all the layers, and then some
        fast = FastPath(model, "int8", fixed=True)
        errors.append(relative(fast(x), wide))
        assert fast.precision == "int8"
        assert 0 < errors[-1] <= narrowing.BYTE_TOLERANCE
        monkeypatch.setattr(narrowing, "BYTE_TOLERANCE", 0.7 * float(errors[0]))


def test_the_layers_that_keep_16_bits_are_the_sensitive_ones():
    errors = [0.001] * 24
    errors[5], errors[20] = 0.2, float("inf")
    taken = narrowing.bearing_bytes(
        range(24), lambda some: sum(errors[i] ** 2 for i in some) ** 0.5
    )
    assert set(range(24)) - taken == {4, 5, 20, 21}


def test_embed_takes_8_bits():
    model, images = model_of("dinov2"), list(torch.randint(256, (5, 3, 28, 28), dtype=torch.uint8))
    found, true = (embed(model, images, size=28, precision=p) for p in ("int8", "float32"))
    assert relative(found, true) < 0.05
