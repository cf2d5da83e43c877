"""Compares teachers without a training, by their neighbours' purity."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save
from torch import nn

from bench.study.cases import Case, Folders
from bench.study.tables import table
from dnc_ext.data import ImageSet
from dnc_ext.files import write_atomically
from dnc_ext.recipes.neighbors.describe import Description, describe
from dnc_ext.recipes.neighbors.graph import distinct
from dnc_ext.recipes.neighbors.judge import judge
from dnc_ext.recipes.neighbors.teacher import Teacher, first_teacher
from dnc_ext.training.student import Student

CANDIDATES = (0, 0.25, 0.5, 0.75, 1)  # values of `far`


def compared(cases: list[Case], folders: Folders, device: str) -> str:
    rows = []
    for case in cases:
        pool = case.images(folders)[0]
        upright, mirrored = (
            _cached(case, folders, view, device) for view in ("upright", "mirrored")
        )
        found = judge(upright, mirrored, distinct(upright.outer(), mirrored.outer()))
        description, labels = upright.averaged_with(mirrored), pool.require_labels()
        teachers = [first_teacher(description, far) for far in (found.far, *CANDIDATES)]
        assert teachers[0].weights is not None
        commonest = torch.bincount(labels, teachers[0].weights).max().item()
        figures = [found.echo, found.clustering, found.far, commonest]
        figures += [purity(teacher, labels) for teacher in teachers]
        rows.append([case.name, *(f"{figure:.2f}" for figure in figures)])
    titles = ["Case", "Echo", "Clustering", "far", "Most drawn class", "Purity"]
    return table([*titles, *(f"At {far}" for far in CANDIDATES)], rows)


def purity(teacher: Teacher, labels: torch.Tensor) -> float:
    """The share of an image's partners that are of its class. All classes count alike."""
    pure = (labels[teacher.partners[:, 1:]] == labels[:, None]).float().mean(1)
    return (torch.bincount(labels, pure) / torch.bincount(labels)).nanmean().item()


def described(model: nn.Module, images: ImageSet, size: int, view: str = "upright") -> Description:
    spec = images.input_spec(model, size)
    return describe(Student(model, images.store(spec, progress=False), spec), view)


def _cached(case: Case, folders: Folders, view: str, device: str) -> Description:
    if not (path := Path(folders.runs, f"{case.name}.{view}.safetensors")).exists():
        model, pool = folders.model(case.model).to(device), case.images(folders)[0]
        found = described(model, pool, case.size, view)
        parts = *found.means, *found.deviations, found.output
        write_atomically(path, save({f"{n:04}": part.cpu() for n, part in enumerate(parts)}))
    *statistics, output = (part for _, part in sorted(load_file(path).items()))
    layers = len(statistics) // 2
    return Description(statistics[:layers], statistics[layers:], output)
