"""Each family of backbones, against its own library."""

import pytest
import timm
import torch

from dnc_ext import Adapters, embed, load_adapter, prepare, save_adapter
from dnc_ext.models import backbone_of, input_spec_of, record_input_spec
from dnc_ext.models.maps import FeatureMaps

TINY = {"depth": 4, "embed_dim": 32, "num_heads": 2, "num_classes": 0}
TIMM = [
    "vit_small_patch14_dinov2",
    "vit_small_patch14_reg4_dinov2",
    "vit_base_patch16_clip_224",
    "vit_base_patch16_siglip_224",
    "eva02_tiny_patch14_224",
]


def tiny(name, **options):
    torch.manual_seed(0)
    if name == "transformers":
        from transformers import Dinov2Config, Dinov2Model

        sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
        return Dinov2Model(Dinov2Config(**sizes, image_size=56, patch_size=14)).eval()
    return timm.create_model(name, **TINY, **options).eval()


def pictures(count=3, side=56):
    return list(torch.randint(256, (count, side, side, 3), dtype=torch.uint8).numpy())


@pytest.mark.parametrize("name", [*TIMM, "transformers"])
@torch.no_grad()
def test_a_transformer_is_described_at_a_size_that_suits_its_patches(name):
    backbone = backbone_of(model := tiny(name))
    size = input_spec_of(model, 50).size
    assert size == {14: 56, 16: 48}[backbone.patch]
    with backbone.at_size(size):
        x, positions = torch.randn(2, 3, size, size), backbone.inner_positions()
        output, statistics = backbone.describe(model, x, positions)
        assert FeatureMaps(model)(x).shape == (2, 32, *[size // backbone.patch] * 2)
    assert output.shape == (2, 32)
    assert len(statistics) == len(positions) * (2 + bool(backbone.prefix_tokens)) > 0
    assert all(part.shape == (2, 32) for part in statistics)


def test_another_size_gives_what_timm_gives_and_leaves_the_model_as_it_was():
    model, images = tiny(TIMM[0]), pictures()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    theirs = tiny(TIMM[0], dynamic_img_size=True)
    theirs.load_state_dict(before)
    x = input_spec_of(model, 56).normalize(torch.stack(list(map(torch.from_numpy, images))))
    torch.testing.assert_close(embed(model, images, size=56, progress=False), theirs(x))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["norm", "full"])
def test_adapters_of_several_sizes_share_one_transformer(tmp_path, method):
    images, expected = pictures(), {None: None}
    for size in 28, 56:
        prepare(model := tiny(TIMM[0]), method)
        record_input_spec(model, input_spec_of(model, size))
        with torch.no_grad():
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight += 0.05 * torch.randn_like(weight)
        save_adapter(model, tmp_path / str(size))
        expected[str(size)] = embed(model, images, progress=False)
        loaded = load_adapter(tiny(TIMM[0]), tmp_path / str(size))
        torch.testing.assert_close(embed(loaded, images, progress=False), expected[str(size)])
    expected[None] = embed(source := tiny(TIMM[0]), images, progress=False)
    adapters = Adapters(source, {name: tmp_path / name for name in ("28", "56")})
    for name in "56", "28", None, "56":
        torch.testing.assert_close(
            embed(adapters.use(name), images, progress=False), expected[name]
        )
