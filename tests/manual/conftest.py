"""What the examples meet in place of real images, published weights and long runs."""

import importlib
import pkgutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models.resnet import BasicBlock

import dnc_ext
from dnc_ext import fewshot
from dnc_ext.models import few_shot
from dnc_ext.recipes.episodic import Curriculum
from dnc_ext.report import embedding_map
from dnc_ext.training.recipe import Settings
from tests.pictures import noise, save

STEPS, EPISODES = 2, 4
TINY = {"block": BasicBlock, "channels": (8, 8, 16, 16), "stem_width": 4}
CREATE_MODEL = timm.create_model
# All are imported now: one that was first imported under a patch would keep it.
MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(dnc_ext.__path__, "dnc_ext.")
    if module.name != "dnc_ext.__main__"
]
# Each folder's classes, and the images in each: no more than the examples' own numbers ask for.
FOLDERS = {
    "eurosat": (["Forest", "Highway", "Pasture", "River", "SeaLake"], 305),
    "leaves": ([f"kind{number}" for number in range(22)], 30),
    "photos": (["2024/may", "2024/june"], 20),
    "caltech101": (["chair", "watch"], 45),
    "miniImageNet/train": (["bird", "dog"], 30),
}


def stand_in(name, pretrained=False, **options):
    """timm.create_model, but each of its architectures is one tiny ResNet with fixed weights."""
    if name.startswith("local-dir:"):
        return CREATE_MODEL(name, pretrained=pretrained, **TINY, **options)
    assert name in timm.list_pretrained() or name in timm.list_models()
    options |= {"zero_init_last": False, "pretrained_cfg_overlay": {"input_size": (3, 32, 32)}}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return CREATE_MODEL("test_resnet", **TINY, **options)


@pytest.fixture(scope="package")
def pictures(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures")
    for folder, (classes, count) in FOLDERS.items():
        for label, name in enumerate(classes):
            for index in range(count):
                pixels = noise(8, 8, 3, seed=label) // 2 + noise(8, 8, 3, seed=[label, index]) // 2
                save(root / folder / name / f"{index}.jpg", pixels)
    for index in range(60):
        pixels = noise(8, 8, 3, seed=index % 3) // 2 + noise(8, 8, 3, seed=[9, index]) // 16
        save(root / "pile" / f"{index}.png", pixels)
    return root


def kind_of(path):
    pixels = np.ravel(Image.open(path))
    fits = [np.corrcoef(pixels, noise(8, 8, 3, seed=label).ravel())[0, 1] for label in range(3)]
    return f"kind{np.argmax(fits)}"


@pytest.fixture
def workplace(tmp_path, monkeypatch, pictures):
    """A current folder with the images, where models are tiny and every run is short."""
    for folder in pictures.iterdir():
        (tmp_path / folder.name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timm, "create_model", stand_in)
    monkeypatch.setattr("dnc_ext.commands.shared.encoding.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(few_shot, "SIZE", 16)
    for module in "commands.shared.planning", "recipes.neighbors.options":
        monkeypatch.setattr(f"dnc_ext.{module}.USUAL_IMAGES", 64)
    monkeypatch.setattr(embedding_map, "MAX_POINTS", 50)
    settle, plan, sample = Settings.__post_init__, Curriculum.__init__, fewshot.sample_episodes

    def few_steps(settings):
        settle(settings)
        object.__setattr__(settings, "steps", min(settings.steps, STEPS))

    def one_epoch(curriculum, *arguments, **options):
        plan(curriculum, *arguments, **options)
        object.__setattr__(curriculum, "epochs", 1)

    def few_episodes(*arguments, **options):
        return sample(*arguments, **options | {"episodes": EPISODES})

    monkeypatch.setattr(Settings, "__post_init__", few_steps)
    monkeypatch.setattr(Curriculum, "__init__", one_epoch)
    for module in MODULES:
        if vars(module).get("sample_episodes") is sample:
            monkeypatch.setattr(module, "sample_episodes", few_episodes)
