"""The checks that `conform` and `finetune` share."""

import torch
from torch import nn

from dnc_ext.errors import InputError
from dnc_ext.settings import POSITIVE, SHARE, between


def check_training(
    model: nn.Module,
    steps: int | None,
    seed: int,
    batch_size: int | None,
    learning_rate: float | None,
    min_crop: float | None,
    least_steps: int = 1,
) -> None:
    between(least_steps).check("steps", steps)
    between(0).require("seed", seed)
    between(2).check("batch_size", batch_size)
    POSITIVE.check("learning_rate", learning_rate)
    SHARE.check("min_crop", min_crop)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trained:
        raise InputError("no parameter of the model requires grad; call prepare(model) first")
    for name, parameter in trained.items():
        if parameter.dtype != torch.float32:
            raise InputError(
                f"only float32 weights can train, but {name} is {parameter.dtype}; "
                "call model.float()"
            )
