"""Names a training by all that decides its result, to compare it with a saved or another one."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from dnc_ext.data import PixelStore
from dnc_ext.training.step import Step

DIGEST_VALUES = 2**24  # of a tensor, brought to the host at a time
DIGEST_PREFIX = "sha256:"


def identify(name: str, step: Step) -> dict[str, Any]:
    """JSON values, taken before the first step. A refusal names the first that differs."""
    student = step.student
    run = {
        "recipe": name,
        **student.spec.as_json(),
        "images": student.images.store,
        **step.settings.deciding(),
        "precision": student.precision,
        **step.recipe.inputs,
        "weights": _digest([*student.model.parameters(), *student.model.buffers()]),
        "trained tensors": _digest([torch.tensor(list(" ".join(step.changing).encode()))]),
    }
    return json.loads(json.dumps(run, default=_as_json))


def _as_json(value: Any) -> Any:  # a tensor, or a NumPy number
    return _digest([value]) if isinstance(value, Tensor | PixelStore) else value.item()


def _digest(tensors: Iterable[Tensor | PixelStore]) -> str:
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(f"{list(tensor.shape)}".encode())
        values = torch.atleast_1d(tensor.detach()) if isinstance(tensor, Tensor) else tensor
        for rows in values.split(1 + DIGEST_VALUES // max(1, values.shape[1:].numel())):
            hashed.update(rows.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return f"{DIGEST_PREFIX}{hashed.hexdigest()[:16]}"
