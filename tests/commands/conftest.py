from typing import NamedTuple

import pytest
import timm
import torch
from safetensors.torch import save_file

from dnc_ext import conform, load_images, models, prepare, save_adapter
from dnc_ext.cli import main
from dnc_ext.ops import native
from tests.pictures import class_folders


@pytest.fixture(scope="package")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", zero_init_last=False)
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    save_file(model.state_dict(), path, {"model": "test_resnet"})
    return path


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="package")
def support(tmp_path_factory):
    """The first images of three of the classes of `data`."""
    return class_folders(tmp_path_factory.mktemp("support"), classes=3, images=3)


@pytest.fixture(scope="package")
def adapter(tmp_path_factory, weights, data):
    native.library("cpu")
    model = models.load_backbone(weights)
    prepare(model)
    conform(model, load_images(data).split(12)[0], "simclr", steps=3, size=16)
    save_adapter(model, path := tmp_path_factory.mktemp("adapter") / "adapter.safetensors")
    return path


@pytest.fixture(autouse=True)
def own_feature_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("dnc_ext.commands.shared.encoding.cache_folder", lambda: folder)


class Ending(NamedTuple):
    status: int
    out: str
    log: list[str]

    @property
    def refusal(self):
        """The one error of a command that failed and printed no result."""
        (line,) = [line for line in self.log if line.startswith("error: ")]
        assert (self.status != 0, self.out, self.log[-1]) == (True, "", line)
        return line


@pytest.fixture
def dnc(capsys):
    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        return Ending(stop.value.code, printed.out, printed.err.splitlines())

    return run
