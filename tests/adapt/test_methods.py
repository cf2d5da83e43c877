"""One battery for every method: prepare, train, copy, save, load and merge."""

import copy
import pickle

import pytest
import torch
from timm.layers import BatchNormAct2d, LayerNorm2d
from timm.layers.grn import GlobalResponseNorm
from torch import nn

from dnc_ext import AtomConv2d, load_adapter, merge, prepare, save_adapter
from dnc_ext.errors import InputError
from dnc_ext.models import input_spec_of, record_input_spec
from tests.adapt.models import METHODS, output, small_model, snapshot, train, trainable


@pytest.fixture(params=METHODS)
def adapted(request):
    model = small_model().requires_grad_(False)
    prepare(model, request.param)
    torch.testing.assert_close(output(model), output(small_model()), atol=1e-4, rtol=0)
    train(model)
    assert not torch.allclose(output(model), output(small_model()), atol=1e-3)
    return model


@pytest.mark.parametrize(
    ("method", "count"),
    [
        ("atoms", 10_896),
        ("dc-9", 192_336),
        ("dc-12", 192_768),
        ("norm", 9600),
        ("full", 11_176_512),
    ],
)
def test_resnet18_trains_as_many_values_as_in_the_paper(resnet18, method, count):
    assert prepare(resnet18, method).trainable == count


def test_atoms_trains_atoms_and_every_kind_of_normalisation():
    norms = [BatchNormAct2d(4), LayerNorm2d(4), GlobalResponseNorm(4), nn.GroupNorm(2, 4)]
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3), nn.Linear(4, 4), *norms)
    prepare(model)
    expected = [f"{index}.{name}" for index in range(3, 7) for name in ("weight", "bias")]
    assert trainable(model) == ["1.atoms", *expected]


def test_loading_restores_the_model(adapted, tmp_path):
    save_adapter(adapted, tmp_path / "first")
    loaded = load_adapter(small_model(), tmp_path / "first")
    torch.testing.assert_close(loaded.state_dict(), adapted.state_dict(), atol=0, rtol=0)
    assert trainable(loaded) == trainable(adapted)
    save_adapter(loaded, tmp_path / "second")
    assert (tmp_path / "second").read_bytes() == (tmp_path / "first").read_bytes()


def test_other_weights_are_refused_by_name(adapted, tmp_path):
    save_adapter(adapted, tmp_path / "adapter")
    other = small_model()
    other[3].weight.data[5, 3, 2, 2] += 1e-6
    before = snapshot(other)
    with pytest.raises(InputError, match=r"other weights: this model's '3.weight' differs"):
        load_adapter(other, tmp_path / "adapter")
    assert snapshot(other) == before


def test_copies_and_pickles_work_and_save_the_same_adapter(adapted, tmp_path):
    save_adapter(adapted, tmp_path / "original")
    for twin in (copy.deepcopy(adapted), pickle.loads(pickle.dumps(adapted))):
        assert torch.equal(output(twin), output(adapted))
        save_adapter(twin, tmp_path / "twin")
        assert (tmp_path / "twin").read_bytes() == (tmp_path / "original").read_bytes()


def test_merging_gives_the_source_architecture(adapted, tmp_path):
    expected = output(adapted)
    record_input_spec(adapted, input_spec_of(adapted, 8))
    merge(merge(adapted))
    assert b"dnc_ext" not in pickle.dumps(adapted)
    plain = small_model()
    plain.load_state_dict(adapted.state_dict())
    torch.testing.assert_close(output(plain), expected)
    with pytest.raises(InputError, match="before merge"):
        save_adapter(adapted, tmp_path / "adapter")
    assert prepare(adapted).divided


def test_preparing_twice_is_refused(adapted):
    before = snapshot(adapted)
    for method in ("atoms", "norm"):
        with pytest.raises(InputError, match="already divided, prepared or adapted"):
            prepare(adapted, method)
    assert snapshot(adapted) == before


def test_merging_a_lone_layer_is_refused():
    with pytest.raises(InputError, match="to_conv"):
        merge(AtomConv2d(2, 2, 3))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("dc", "unknown method 'dc'; choose from atoms, atoms-N, dc-N, .*, full"),
        ("dc-N", "unknown method"),
        ("norm-9", "unknown method"),
        ("atoms-0", "from 1 to 128, not 0"),
        ("norm", "nothing to train"),
    ],
)
def test_bad_methods_are_refused(method, message):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3))
    before = snapshot(model)
    with pytest.raises(InputError, match=message):
        prepare(model, method)
    assert snapshot(model) == before
