"""The images and models that a grid's cells share."""

import copy
import os
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from torch import nn

from dnc_ext import models
from dnc_ext.adapt.fingerprint import digest
from dnc_ext.commands.shared.scores import draw_episodes, split_images
from dnc_ext.commands.shared.stages import check_size
from dnc_ext.data import ImageSet, load_images
from dnc_ext.data.benchmarks.cross_domain import BENCHMARKS
from dnc_ext.devices import choose_device
from dnc_ext.experiments.grid.store import cell_key
from dnc_ext.fewshot import Episodes
from dnc_ext.settings.groups import Network
from dnc_ext.settings.research import Benchmark


class ModelFacts(NamedTuple):
    architecture: str  # without the tag of its weights
    size: int
    digest: str


class Task(NamedTuple):
    unlabeled: ImageSet
    labeled: ImageSet
    episodes: dict[str, Episodes]
    size: int


class Workbench:
    """Lists each data set once. Of what is large, it keeps only the latest of each sort."""

    def __init__(self, job: Benchmark, out: Path) -> None:
        self.data, self.out, self.algorithm = job.data, out, job.algorithm
        self.device, self.leads = choose_device(job.device), os.environ.get("RANK", "0") == "0"
        self.images = cache(self._images)
        self.images_digest = cache(lambda dataset: self.images(dataset).digest())
        self.facts = cache(self._facts)
        self.task = lru_cache(maxsize=1)(self._task)
        self.source = lru_cache(maxsize=1)(self._source)
        self._loaded = lru_cache(maxsize=1)(models.load_backbone)

    def model(self, network: Network) -> nn.Module:
        """A fresh copy on the device."""
        return copy.deepcopy(self._loaded(network.name, network.weights)).to(self.device)

    def _facts(self, network: Network) -> ModelFacts:
        model = self._loaded(network.name, network.weights)
        spec = models.input_spec_of(model, network.size)
        check_size(model, spec.size)
        state = {key: digest(tensor) for key, tensor in model.state_dict().items()}
        name = models.architecture_of(model) or network.name
        architecture = name.rpartition(":")[2].partition(".")[0]
        return ModelFacts(architecture, spec.size, cell_key(state | spec.as_json()))

    def _images(self, dataset: str) -> ImageSet:
        layout = dataset if dataset.lower() in BENCHMARKS else None
        return load_images(self.data / dataset, layout=layout)

    # A set keeps its pixels at every size it was asked for, so each size gets sets of its own.
    def _task(
        self, dataset: str, share: float, per_class: int | None, episodes: int, size: int
    ) -> Task:
        unlabeled, labeled = split_images(self.images(dataset), share)
        labeled = labeled.at_most(per_class)
        unlabeled.require_room(size, "set a smaller size or unlabeled")
        labeled.require_room(size, "set labeled_per_class, or a smaller size")
        return Task(unlabeled, labeled, draw_episodes(labeled, episodes=episodes), size)

    def _source(self, dataset: str, per_class: int | None, size: int) -> ImageSet:
        images = self.images(dataset)
        images = images.at_most(per_class or len(images))
        images.require_room(size, "set source_per_class, or a smaller size")
        return images
