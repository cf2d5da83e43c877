"""Models, checkpoints and images as other people's code has them."""

import copy
import logging
import pickle
from pathlib import Path

import pytest
import timm
import torch
from torch import nn
from torch.utils import data

from dnc_ext import Adapters, AtomConv2d, embed, load_adapter, load_images, prepare, save_adapter
from dnc_ext.data import as_image_set
from dnc_ext.errors import InputError
from dnc_ext.models import InputSpec, input_spec_of, load_backbone, name_of, record_input_spec
from tests.adapt.models import output, small_model, train, trainable
from tests.pictures import class_folders


@pytest.fixture
def path(tmp_path):
    return tmp_path / "adapter.safetensors"


def test_paths_loaders_and_dicts_are_the_same_images(tmp_path):
    images = load_images(class_folders(tmp_path, classes=2, images=5))
    paths, labels = [tmp_path / name for name in images.names], images.labels.tolist()
    pairs = data.TensorDataset(images.pixels(8).permute(0, 3, 1, 2), images.labels)
    expected = embed(small_model(), images, size=8)
    assert embed(small_model(), paths, size=8).equal(expected)
    assert as_image_set(paths[::-1]).names == list(map(str, paths[::-1]))
    for given in (
        list(zip(paths, labels, strict=True)),
        [{"image": image, "label": label, "id": 0} for image, label in pairs],
        data.DataLoader(pairs, batch_size=3, shuffle=True, drop_last=True),
        data.DataLoader(pairs, batch_size=3, drop_last=True),
    ):
        assert embed(small_model(), given, size=8).equal(expected)
        assert as_image_set(given).labels.tolist() == labels


@pytest.mark.parametrize(
    "options", [{"sampler": data.SubsetRandomSampler([7, 2, 4])}, {"batch_sampler": [[7], [2, 4]]}]
)
def test_what_a_sampler_holds_out_stays_out(options):
    dataset = data.TensorDataset(torch.rand(9, 3, 4, 4), torch.arange(9))
    assert as_image_set(data.DataLoader(dataset, **options)).classes == ["2", "4", "7"]


@pytest.mark.parametrize("method", ["atoms", "dc-9+loco", "norm"])
def test_a_new_model_may_hold_atom_layers(path, method):
    source = nn.Sequential(AtomConv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3)).eval()
    report = prepare(model := copy.deepcopy(source), method)
    assert any(name.endswith("atoms") for name in trainable(model[0])) == (method != "norm")
    assert [layer.name for layer in report.divided] == ["2"] * (method != "norm")
    train(model)
    save_adapter(model, path)
    assert output(load_adapter(source, path)).equal(output(model))


def test_atom_layers_alone_are_enough_to_prepare():
    prepare(model := nn.Sequential(AtomConv2d(3, 4, 3)))
    assert trainable(model) == ["0.atoms"]


@pytest.mark.parametrize("trains", [False, True])
def test_an_adapter_brings_its_own_new_head(path, trains):
    prepare(model := small_model().append(nn.Linear(6, 2)))
    model[-1].requires_grad_(trains)
    train(model)
    save_adapter(model, path)
    assert output(load_adapter(small_model().append(nn.Linear(6, 2)), path)).equal(output(model))
    other = small_model().append(nn.Linear(6, 2))
    other[0].weight.data += 1
    with pytest.raises(InputError, match="other weights"):
        load_adapter(other, path)


@pytest.mark.parametrize(
    "wrap", [lambda model: torch.compile(model, backend="eager"), nn.DataParallel]
)
def test_a_wrapper_stands_for_its_model(path, tmp_path, wrap):
    spec = InputSpec(8, (0.5,) * 3, (0.25,) * 3)
    prepare(wrapper := wrap(model := small_model()))
    train(model.cpu())
    record_input_spec(wrapper, spec)
    save_adapter(wrapper, path)
    save_adapter(model, tmp_path / "plain")
    assert path.read_bytes() == (tmp_path / "plain").read_bytes()
    images = torch.rand(2, 3, 8, 8)
    for loaded in (
        load_adapter(wrap(small_model()), path),
        Adapters(wrap(small_model()), {"a": path}).use("a"),
    ):
        assert (type(loaded), input_spec_of(loaded)) == (type(wrapper), spec)
        assert embed(loaded.cpu(), images).equal(embed(model, images))


def test_a_lightning_checkpoint_is_found_under_its_prefix(tmp_path, caplog):
    backbone, other = (timm.create_model("test_resnet", num_classes=0) for _ in range(2))
    module = nn.ModuleDict({"backbone": backbone, "projection_head": nn.Linear(4, 4)})
    torch.save({"epoch": 3, "state_dict": module.state_dict()}, path := tmp_path / "last.ckpt")
    with caplog.at_level(logging.INFO, "dnc_ext"):
        loaded = load_backbone("test_resnet", path)
    assert "under 'backbone.'" in caplog.text
    torch.testing.assert_close(loaded.state_dict(), backbone.state_dict(), atol=0, rtol=0)
    module["momentum"] = other
    torch.save({"state_dict": module.state_dict()}, path)
    with pytest.raises(InputError, match=r"2 times, under 'backbone\.' and 'momentum\.'"):
        load_backbone("test_resnet", path)


def test_a_model_that_version_0_1_pickled_goes_on(path):
    """The file is small_model(), prepared, trained for a step and named, by that version."""
    model = pickle.loads(Path(__file__).with_name("prepared1.pickle").read_bytes())
    expected = torch.tensor([-0.0068, -0.0323, 0.1302, 0.2458, 0.1058, 0.0751])
    torch.testing.assert_close(output(model)[0], expected, atol=1e-4, rtol=0)
    assert (name_of(model), input_spec_of(model).size) == ("small", 8)
    record_input_spec(model, input_spec_of(model, 12))
    save_adapter(model, path)
    loaded = load_adapter(small_model(), path)
    torch.testing.assert_close(output(loaded), output(model))
    assert (name_of(model), input_spec_of(loaded).size) == ("small", 12)
