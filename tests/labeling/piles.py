"""A small pile whose features are made up, so that every guess is known beforehand."""

import csv
from pathlib import Path

import torch

from dnc_ext import load_images
from dnc_ext.commands.label import ledger_of
from dnc_ext.inference.embedded import Embedded
from dnc_ext.labeling.session import Session
from dnc_ext.settings.everyday import Label

KINDS, COUNT = ("cat", "dog", "owl"), 60
COPY, NEAR_COPY, BLANK = 57, 58, 59  # the first two are of rows 0 and 1


def name_of(row):
    return f"{row:02}.png"


def kind_of(row):
    return KINDS[row % 3]


def features():
    noise = torch.randn(COUNT, 12, generator=torch.Generator().manual_seed(0))
    found = torch.eye(12)[torch.arange(COUNT) % 3] + 0.08 * noise
    found[COPY] = found[0]
    return found


def ledger_for(pile, table, **flags):
    job = Label.of(images=pile, out=table, **flags)
    return ledger_of(job, load_images(pile, multi_label=job.multi_label))


def session_for(pile, table, **flags):
    embedded = Embedded(load_images(pile), features(), (torch.arange(COUNT) != BLANK).float())
    return Session(embedded, ledger_for(pile, table, **flags))


def write_labels(table, rows, wrong=()):
    lines = [f"{name_of(row)},{kind_of(row + (row in wrong))}\n" for row in rows]
    table.write_text("".join(["file,class\n", *lines]))


def saved(table):
    """Each row's class cell, as another program reads the table."""
    with Path(table).open(encoding="utf-8", newline="") as file:
        return {int(Path(row["file"]).stem): row["class"] for row in csv.DictReader(file)}
