import copy
import pickle
import random
from itertools import permutations
from pathlib import Path

import pytest
import torch
from torch import nn

from dnc_ext import Adapters, load_adapter, merge, prepare, save_adapter
from dnc_ext.errors import InputError
from dnc_ext.layers.fast_path import FastPath
from dnc_ext.models import InputSpec, input_spec_of, record_input_spec
from tests.adapt.models import METHODS, output, pattern, small_model, snapshot, train, trainable

pytestmark = pytest.mark.filterwarnings("ignore::dnc_ext.errors.DncWarning")


def saved(path, method="atoms", rounds=1, size=16, **options):
    model = small_model()
    prepare(model, method, **options)
    for _ in range(rounds):
        train(model)
    record_input_spec(model, InputSpec(size, (0.5,) * 3, (0.25,) * 3))
    save_adapter(model, path)
    return path


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    methods = [*METHODS, "dc-3", "lora-2"]  # dc-3 rebuilds the 1×3 kernel's coefficients only
    found = {name: saved(folder / name, name, size=8 + i) for i, name in enumerate(methods)}
    return found | {"again": saved(folder / "again", rounds=2)}


def fresh(paths, name):
    return small_model() if name is None else load_adapter(small_model(), paths[name])


def facts(model):
    values = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    return values, trainable(model), input_spec_of(model), output(model).tolist()


def test_every_switch_gives_what_load_adapter_gives(paths):
    model = small_model()
    adapters = Adapters(model, paths)
    expected = {name: facts(fresh(paths, name)) for name in (None, *paths)}
    assert (adapters.active, facts(model)) == (None, expected[None])
    for pair in permutations(expected, 2):
        for name in pair:
            assert adapters.use(name) is model
        assert facts(model) == expected[name], pair
        assert (adapters.active, adapters.preprocessing) == (name, expected[name][2])


def test_resnet18_after_100_switches(resnet18, pretrained, tmp_path):
    adapted, files = copy.deepcopy(pretrained), {}
    prepare(adapted, seed=1)
    for name in "ab":
        for value in adapted.state_dict(keep_vars=True).values():
            if value.requires_grad:
                value.data += 0.01 * torch.randn_like(value)
        save_adapter(adapted, files.setdefault(name, tmp_path / name))
    one = len(pickle.dumps(Adapters(resnet18, {"a": files["a"]})))
    adapters = Adapters(resnet18, files)
    assert files["b"].stat().st_size < 150_000
    assert len(pickle.dumps(adapters)) - one < 150_000
    for name in random.Random(0).choices(["a", "b", None], k=100):
        adapters.use(name)
    for name, expected in ("b", adapted), (None, pretrained):
        found = adapters.use(name).state_dict()
        torch.testing.assert_close(found, expected.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_the_kernels_and_a_fused_graph_follow_a_switch(paths, device):
    model, x = small_model(), pattern(2, 3, 8, 8).to(device)
    adapters = Adapters(
        model, {name: paths[name] for name in ("atoms", "again")}, algorithm="fused"
    )
    network = FastPath(model.to(device))
    for name in "atoms", "again", None, "atoms":
        adapters.use(name)
        torch.testing.assert_close(
            network(x), fresh(paths, name).to(device)(x), rtol=2e-3, atol=1e-4
        )


@pytest.mark.parametrize("first", [None, "atoms", "lodc-9+loco"])
def test_layers_out_of_use_catch_up_with_the_model(paths, first):
    adapters = Adapters(small_model(), paths)
    adapters.use(first).double().train()
    for name in *paths, None:
        model = adapters.use(name)
        assert all(module.training for module in model.modules())
        torch.testing.assert_close(model.state_dict(), fresh(paths, name).double().state_dict())


def test_inference_mode_may_begin_and_end_between_switches(paths):
    with torch.inference_mode():
        adapters = Adapters(small_model(), paths)
        adapters.use("atoms")
    assert torch.equal(output(adapters.use("again")), output(fresh(paths, "again")))


def test_the_adapter_in_use_saves_as_its_file_and_training_it_harms_no_other(paths, tmp_path):
    adapters = Adapters(small_model(), paths)
    for name, path in paths.items():
        save_adapter(adapters.use(name), tmp_path / "copy")
        assert (tmp_path / "copy").read_bytes() == path.read_bytes()
        train(adapters.use(name))
    for name in None, *paths:
        assert facts(adapters.use(name)) == facts(fresh(paths, name))
    prepare(adapters.use(None))  # it is a source model again


def test_a_shared_layer_stays_shared(tmp_path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 1), *[nn.Conv2d(4, 4, 3)] * 2)

    prepare(adapted := build())
    save_adapter(adapted, tmp_path / "a")
    adapters = Adapters(model := build(), {"a": tmp_path / "a"})
    source = model[1]
    assert adapters.use("a")[1] is model[2] is not source
    assert adapters.use(None)[1] is model[2] is source


def test_the_stored_file_of_format_1():
    stored = {"old": Path(__file__).with_name("format1.safetensors")}
    assert facts(Adapters(small_model(), stored).use("old")) == facts(fresh(stored, "old"))


def test_seeds_share_a_model_unless_their_coefficients_differ(paths, tmp_path):
    seeded = {"seed": saved(tmp_path / "seed", seed=5), "atoms": paths["atoms"]}
    assert facts(Adapters(small_model(), seeded).use("seed")) == facts(fresh(seeded, "seed"))
    model = small_model()
    before = snapshot(model)
    with pytest.raises(InputError, match=r"sparse and .*seed cannot share a model.* same l1"):
        Adapters(model, seeded | {"sparse": saved(tmp_path / "sparse", l1=0.05)})
    assert snapshot(model) == before


def test_mistakes_are_named(paths):
    with pytest.raises(InputError, match="by name"):
        Adapters(small_model(), [paths["atoms"]])
    with pytest.raises(InputError, match="already divided"):
        Adapters(fresh(paths, "atoms"), paths)
    with pytest.raises(InputError, match="made for other weights"):
        Adapters(small_model()[:3], paths)
    adapters = Adapters(small_model(), {"a": paths["atoms"]})
    with pytest.raises(InputError, match="no adapter 'b'; choose from None, 'a'"):
        adapters.use("b")


@pytest.mark.parametrize(("name", "change"), [("lora-2", merge), ("norm", merge), (None, prepare)])
def test_a_model_that_was_changed_behind_its_back_is_refused(paths, name, change):
    adapters = Adapters(small_model(), paths)
    change(copy.deepcopy(adapters.use(name)))  # the remedy
    change(adapters.use(name))
    with pytest.raises(InputError, match="can no longer switch"):
        adapters.use("atoms")
