"""Saves a training between two steps, and resumes it. docs/formats.md specifies the file."""

import hashlib
import json
import logging
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dnc_ext import archive, distributed
from dnc_ext.data import PixelStore
from dnc_ext.errors import InputError
from dnc_ext.files import StrPath
from dnc_ext.training.step import Step

KIND, FORMAT = "checkpoint", 1
SAVE_SECONDS = 30.0
PATIENCE = 50  # saves are at least this many times further apart than one of them takes
DIGEST_VALUES = 2**24  # of a tensor, brought to the host at a time
DIGEST_PREFIX = "sha256:"


class Checkpoint:
    """Made before the first step, since the starting weights are part of what names a run."""

    def __init__(self, path: StrPath, name: str, step: Step) -> None:
        self.path, self.step, self.recipe = Path(path).expanduser(), step, step.recipe
        self.run = identify(name, step)
        self._next_save = time.monotonic() + SAVE_SECONDS

    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, losses: list[float], done: bool) -> None:
        if not distributed.leads():
            return
        started, step, recipe = time.monotonic(), self.step, self.recipe
        tensors = {"losses": torch.tensor(losses, dtype=torch.float32), **step.changing}
        tensors |= {f"recipe/{key}": tensor for key, tensor in recipe.state().items()}
        for name, tensor in step.changing.items():
            for key, value in step.optimizer.state.get(tensor, {}).items():
                tensors[f"optimizer/{name}/{key}"] = value
        manifest = {"format": FORMAT, "run": self.run, "done": done, "notes": recipe.notes}
        manifest |= {"findings": recipe.findings, "loss_scaling": step.scaler.state_dict()}
        archive.write(self.path, archive.Part(KIND, manifest, tensors))
        now = time.monotonic()
        self._next_save = now + max(SAVE_SECONDS, PATIENCE * (now - started))

    def resume(self) -> tuple[list[float], bool]:
        """Puts everything as rank 0's file has it, and returns the losses and whether no step is
        left. Without a file, writes one, to fail early."""
        if not distributed.shared(self.path.exists()):
            self.save([], False)
            return [], False
        if not distributed.leads():
            return self._load(distributed.shared(archive.Part(KIND, {}, {})))
        with archive.reading(self.path, KIND, FORMAT) as part:
            return self._load(distributed.shared(part))

    def _load(self, part: archive.Part) -> tuple[list[float], bool]:
        step, manifest, losses = self.step, part.manifest, part.tensors["losses"].tolist()
        run = {"protocol": "paper"} | self.run  # which earlier releases named for every recipe
        for key, theirs in manifest["run"].items():
            if (ours := run.get(key)) != theirs:
                hashed = DIGEST_PREFIX in f"{ours}{theirs}"
                fault = f"other {key}" if hashed else f"{key} {theirs!r}, not {ours!r}"
                raise InputError(
                    f"{self.path} is the checkpoint of a run with {fault}; "
                    "delete it to start again, or choose another path"
                )
        logging.getLogger(__name__).info(f"Resuming from {self.path}, after step {len(losses):,}")
        for name, tensor in step.changing.items():
            tensor.detach().copy_(part.tensors[name])
            for key, value in part.section(f"optimizer/{name}/").items():
                # A CUDA graph holds the tensors that exist; fused steps need the weight's strides.
                new = torch.empty_like(tensor if value.ndim else value, device=tensor.device)
                step.optimizer.state[tensor].setdefault(key, new).copy_(value)
        if scaling := manifest.get("loss_scaling"):
            step.scaler.load_state_dict(scaling)
        self.recipe.findings.update(manifest["findings"])
        self.recipe.notes[:] = manifest["notes"]
        self.recipe.restore(
            {  # mps has no float64
                key: tensor if tensor.dtype == torch.float64 else tensor.to(step.student.device)
                for key, tensor in part.section("recipe/").items()
            }
        )
        return losses, manifest["done"]


def earlier_findings(path: StrPath | None) -> dict[str, float]:
    """What the recipe found before its first step, and the "steps" that it chose. Resuming from a
    bad file says what is wrong."""
    found = path and archive.peek(Path(path).expanduser(), KIND)
    if not found:
        return {}
    run = found.manifest.get("run", {})
    return found.manifest.get("findings", {}) | {key: run[key] for key in {"steps"} & run.keys()}


def identify(name: str, step: Step) -> dict[str, Any]:
    """All that decides a training's result, as JSON values, taken before its first step.

    It is compared with a saved run or another rank's. A refusal names the first that differs.
    """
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
