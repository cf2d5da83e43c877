"""The records of the commands about this machine."""

from dnc_ext.settings import BATCH, RESNET18
from dnc_ext.settings.groups import DEVICE, SIZE, TRAINING_PRECISION
from dnc_ext.settings.record import Job, flag


class Info(Job):
    build: bool = flag(False, "Build what is missing now, not on first use.")


class Tune(Job):
    model: str = flag(RESNET18, "A model's name, or a weights file.")
    method: str = flag("atoms", "What will train, which gives the number of atoms.")
    batch_size: int = flag(32, "Images in a step of the training to come.", BATCH)
    size: int | None = SIZE
    precision: str | None = TRAINING_PRECISION
    device: str = DEVICE
