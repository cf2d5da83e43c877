import json
import shutil

import pytest
from PIL import Image

from dnc_ext.commands import adapt
from dnc_ext.settings.everyday import Adapt
from tests.commands.conftest import dnc, own_feature_cache, weights  # noqa: F401
from tests.labeling.piles import BLANK, COPY, COUNT, NEAR_COPY, name_of
from tests.pictures import noise, save


@pytest.fixture(scope="package")
def pile(tmp_path_factory):
    root = tmp_path_factory.mktemp("pile")
    for row in range(COUNT):
        pixels = noise(48, 48, 3, seed=row) // 2 + noise(1, 1, 3, seed=[row % 3, 1]) // 2
        save(root / name_of(row), pixels * (row != BLANK))
    shutil.copy(root / name_of(0), root / name_of(COPY))
    Image.open(root / name_of(1)).rotate(90).save(root / name_of(NEAR_COPY))
    return root


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def sitting(dnc, monkeypatch):  # noqa: F811
    """Runs `dnc label`. Its `user` gets the address, and then presses Ctrl-C."""

    def run(*flags, user=lambda address: None):
        def wait(address):
            user(address)
            raise KeyboardInterrupt

        monkeypatch.setattr("dnc_ext.commands.label.wait", wait)
        ending = dnc("label", *flags, "--json")
        assert ending.status == 0, ending.log
        return json.loads(ending.out) | {"log": ending.log}

    return run


@pytest.fixture
def tiny(weights, monkeypatch):  # noqa: F811
    """The flags of a model that adapts in a moment."""
    plan = adapt.with_preset
    monkeypatch.setattr(adapt, "with_preset", lambda *given: plan(*given).changed(steps=0))
    return "--model", weights, "--size", 16


@pytest.fixture(scope="package")
def adapted(pile, weights, tmp_path_factory):  # noqa: F811
    """The flags of an adapter."""
    path = tmp_path_factory.mktemp("adapter") / "tiny.safetensors"
    adapt.execute(Adapt.of(data=pile, out=path, model=str(weights), size=16, steps=0))
    return "--model", weights, "--adapter", path
