"""Compares teachers without a training, by their neighbours' purity."""

from io import BytesIO
from pathlib import Path

import torch
from torch import nn

from bench.study.cases import Case, Folders
from bench.study.tables import table
from dnc_ext.data import ImageSet
from dnc_ext.files import write_atomically
from dnc_ext.recipes.neighbors.describe import Description, describe, enlarged
from dnc_ext.recipes.neighbors.graph import distinct
from dnc_ext.recipes.neighbors.judge import judge
from dnc_ext.recipes.neighbors.teacher import Teacher, first_teacher
from dnc_ext.training.student import Student

CANDIDATES = (0, 0.25, 0.5, 0.75, 1)  # values of `far`


def compared(cases: list[Case], folders: Folders, device: str) -> str:
    rows = []
    for case in cases:
        pool = case.images(folders)[0]
        upright, mirrored, *larger = _cached(case, folders, device)
        sizes, labels = [upright.averaged_with(mirrored), *larger], pool.labeling.indices
        found = judge(upright, mirrored, sizes, distinct(upright.outer(), mirrored.outer()))
        teachers = [first_teacher(sizes, far) for far in (found.far, *CANDIDATES)]
        assert teachers[0].weights is not None
        commonest = torch.bincount(labels, teachers[0].weights).max().item()
        figures = [found.echo, found.lead, found.far, commonest]
        figures += [purity(teacher, labels) for teacher in teachers]
        rows.append([case.name, *(f"{figure:.2f}" for figure in figures)])
    titles = ["Case", "Echo", "Lead", "far", "Most drawn class", "Purity"]
    return table([*titles, *(f"At {far}" for far in CANDIDATES)], rows)


def purity(teacher: Teacher, labels: torch.Tensor) -> float:
    """The share of an image's partners that are of its class. All classes count alike."""
    pure = (labels[teacher.partners[:, 1:]] == labels[:, None]).float().mean(1)
    return (torch.bincount(labels, pure) / torch.bincount(labels)).nanmean().item()


def student_of(model: nn.Module, images: ImageSet, size: int) -> Student:
    spec = images.input_spec(model, size)
    return Student(model, images.store(spec, progress=False), spec)


def _cached(case: Case, folders: Folders, device: str) -> list[Description]:
    """Upright, mirrored, and any enlarged."""
    if not (path := Path(folders.runs, f"{case.name}.descriptions.pt")).exists():
        model, pool = folders.model(case.model).to(device), case.images(folders)[0]
        student = student_of(model, pool, case.size)
        found = describe(student), describe(student, "mirrored"), *enlarged(student)
        torch.save([vars(description) for description in found], stored := BytesIO())
        write_atomically(path, stored.getvalue())
    return [Description(**parts) for parts in torch.load(path, "cpu", weights_only=True)]
