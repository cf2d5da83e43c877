"""Low-rank updates: against peft, and on the layers that are easy to get wrong."""

import copy
import json
import math

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from timm.layers import Conv2dSame, StdConv2d
from torch import nn

from dnc_ext import load_adapter, merge, prepare, save_adapter
from dnc_ext.adapt.division import spatial_convolutions
from dnc_ext.errors import InputError
from dnc_ext.layers import UpdatedLayer
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.layers.low_rank import UPDATES, LoRA
from tests.adapt.models import output, pattern, small_model, snapshot, train, trainable

LAYERS = {
    "linear": lambda: nn.Linear(24, 40),
    "1×1": lambda: nn.Conv2d(24, 40, 1, stride=2),
    "3×3": lambda: nn.Conv2d(24, 40, 3, padding=1),
    "1×3": lambda: nn.Conv2d(24, 35, (1, 3), dilation=2, bias=False),
}
PEFT_NAMES = {
    "lora": {"up": "lora_B.default.weight", "down": "lora_A.default.weight"},
    "loha": {
        "up1": "hada_w1_a.default",
        "down1": "hada_w1_b.default",
        "up2": "hada_w2_a.default",
        "down2": "hada_w2_b.default",
    },
    "lokr": {
        "outer": "lokr_w1.default",
        "inner": "lokr_w2.default",
        "up": "lokr_w2_a.default",
        "down": "lokr_w2_b.default",
    },
}


def updated(base, kind="lora", rank=2):
    return UpdatedLayer(base, UPDATES[kind], rank, torch.Generator().manual_seed(0))


def move(model):
    """Gives every update a value other than zero."""
    for name, parameter in model.named_parameters():
        if "update." in name:
            parameter.data += pattern(*parameter.shape, start=len(name))
    return model


@pytest.mark.parametrize("rank", [2, 4])  # LoKr's inner factor is a product, and is not
@pytest.mark.parametrize(
    ("kind", "layer"),
    # peft's LoRA gives a 3×3 kernel the rank r, and the paper's 3r.
    [(kind, layer) for kind in UPDATES for layer in LAYERS if (kind, layer) != ("lora", "3×3")],
)
def test_start_outputs_and_gradients_are_pefts(kind, layer, rank):
    peft = pytest.importorskip("peft")
    options = {"r": rank, "target_modules": ["0"], "lora_alpha" if kind == "lora" else "alpha": 1}
    config = {"lora": peft.LoraConfig, "loha": peft.LoHaConfig, "lokr": peft.LoKrConfig}[kind]
    base = LAYERS[layer]()
    (theirs,) = peft.inject_adapter_in_model(config(**options), nn.Sequential(copy.deepcopy(base)))
    ours = updated(base, kind, rank)
    pairs = [
        (factor, theirs.get_parameter(PEFT_NAMES[kind][name]))
        for name, factor in ours.update.named_parameters()
    ]
    assert len(pairs) == len(trainable(theirs))
    for factor, twin in pairs:
        bound = 1 / math.sqrt(twin[0].numel()) if twin.any() else 0
        assert 0.6 * bound <= factor.abs().max() <= bound
        factor.data.normal_()
        twin.data.copy_(factor.view_as(twin))
    x = torch.randn((5, 24) if layer == "linear" else (2, 24, 7, 7), dtype=torch.float64)
    found, expected = ours.double()(x), theirs.double()(x)
    torch.testing.assert_close(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    for factor, twin in pairs:
        torch.testing.assert_close(factor.grad, twin.grad.view_as(factor))


def test_lora_views_its_product_row_major():
    update = LoRA(torch.Size((4, 5, 3, 3)), 2, torch.Generator())
    assert (update.up.shape, update.down.shape) == ((12, 6), (6, 15))
    update.up.data[7, 1] = 1
    assert torch.equal(update().flatten()[7 * 15 : 8 * 15], update.down[1] / 2)
    assert update().count_nonzero() == 15


@pytest.mark.parametrize("kind", UPDATES)
@pytest.mark.parametrize(
    "base",
    [
        Conv2dSame(4, 6, 3, stride=2),
        StdConv2d(4, 6, 3),
        nn.Conv2d(4, 6, 3, padding="same", padding_mode="reflect", groups=2),
        nn.Conv2d(4, 8, (3, 5), groups=4),
    ],
    ids=["same", "standardised", "grouped", "depthwise"],
)
def test_the_base_runs_its_own_forward_on_the_updated_weight(base, kind):
    layer, x = move(updated(copy.deepcopy(base), kind)), pattern(2, 4, 6, 6)
    expected = copy.deepcopy(base)
    expected.weight.data += layer.update()
    assert not torch.allclose(layer(x), base(x), atol=1e-4)
    assert torch.equal(layer(x), expected(x))
    assert torch.equal(layer.weight, expected.weight)
    assert layer.stride == base.stride
    assert torch.equal(layer.fold()(x), expected(x))


def test_a_small_update_survives_autocast():
    layer = move(updated(nn.Conv2d(4, 6, 3)))
    with torch.autocast("cpu", torch.bfloat16):
        weight = layer.weight
        assert layer(pattern(1, 4, 5, 5)).dtype == torch.bfloat16
    assert torch.equal(weight, layer.weight)


@pytest.mark.parametrize("method", ["lora-2", "loha-2", "lokr-1", "lodc-9+loco"])
def test_the_seed_alone_decides_the_factors(method):
    models = [small_model() for _ in range(3)]
    state = torch.get_rng_state()
    for model, seed in zip(models, (0, 0, 1), strict=True):
        prepare(model, method, seed=seed)
    assert torch.equal(torch.get_rng_state(), state)
    first, again, other = (snapshot(model)[1] for model in models)
    assert first == again != other


def test_block_linears_get_an_update_and_heads_train_in_full():
    block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Linear(4, 4))
    model = nn.Sequential(nn.Conv2d(3, 4, 2, 2), block, nn.Flatten(), nn.Linear(64, 2))
    assert prepare(copy.deepcopy(model), "dc-9").updated == ("1.1",)
    report = prepare(model, "lora-2")
    assert report.updated == ("1.0", "1.1")
    assert str(report).startswith("2 layers have a low-rank update; ")
    frozen = {name for name, _ in model.named_parameters()} - set(trainable(model))
    assert frozen == {"1.0.base.weight", "1.1.base.weight"}


def test_shared_layers_stay_shared_and_tied_weights_tied(tmp_path):
    def source():
        shared, first, second = (nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        second.weight = first.weight
        return nn.Sequential(shared, first, second, shared)

    original = source()
    model = copy.deepcopy(original)
    assert prepare(model, "lora-2").updated == ("0",)
    train(model)
    save_adapter(model, tmp_path / "adapter")
    expected = output(model)
    for twin in (load_adapter(original, tmp_path / "adapter"), merge(model)):
        assert twin[0] is twin[3]
        assert twin[1].weight is twin[2].weight
        assert torch.equal(output(twin), expected)


@pytest.mark.parametrize("method", ["lora-2", "lodc-9+loco", "dc-9-coeff"])
def test_fusing_and_hooking_see_through_updates(method):
    model = small_model()
    prepare(model, method)
    fused, x = FastPath(move(model)), pattern(2, 3, 8, 8)
    assert fused.coverage.norms == 1
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found, expected = (torch.autograd.grad(f(x).square().sum(), factors) for f in (fused, model))
    torch.testing.assert_close(found, expected)
    seen = []
    for layer in spatial_convolutions(model):
        layer.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape[1]))
    fused(x)
    assert seen == [4, 6]


def test_torch_can_trace_and_compile_an_updated_model():
    model, x = small_model(), pattern(2, 3, 8, 8)
    prepare(model, "lora-2")
    expected = move(model)(x)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), expected)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), expected)


@pytest.mark.parametrize(
    ("method", "algorithm", "message"),
    [
        ("lora-0", "auto", "rank must be a whole number from 1 to 1,024, not 0"),
        ("lora-3+loco", "auto", "unknown method"),
        ("dc-9+loco", "fused", "trains the coefficients"),
        ("dc-9-coeff", "fused", "trains the coefficients"),
        ("lodc-9", "auto", "nothing to divide"),
        ("lokr-3", "auto", "finds no convolution to update"),
    ],
)
def test_what_cannot_work_is_refused(method, algorithm, message):
    model = nn.Sequential(nn.Conv2d(3, 4, 2, 2), nn.Linear(4, 4))
    before = snapshot(model)
    with pytest.raises(InputError, match=message):
        prepare(model, method, algorithm=algorithm)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda layers, tensors: layers["5"].update(rank=3), "does not fit"),
        (lambda layers, tensors: layers["5"].update(rank=10**9), "rank must be"),
        (lambda layers, tensors: layers.update({"2": layers["5"]}), "it is a ReLU here"),
        (lambda layers, tensors: tensors.pop("model/5.update.down"), "is missing"),
    ],
)
def test_a_damaged_update_is_refused(damage, message, tmp_path):
    model, path = small_model(), tmp_path / "adapter"
    prepare(model, "lora-2")
    save_adapter(model.requires_grad_(False), path)
    with safe_open(path, "pt") as file:
        manifest = json.loads(file.metadata()["dnc_ext.adapter"])
    tensors = load_file(path)
    del manifest["checksum"]  # as in a file of version 0.1, where nothing else notices
    damage(manifest["layers"], tensors)
    save_file(tensors, tmp_path / "damaged", {"dnc_ext.adapter": json.dumps(manifest)})
    source = small_model()
    before = snapshot(source)
    with pytest.raises(InputError, match=message):
        load_adapter(source, tmp_path / "damaged")
    assert snapshot(source) == before
