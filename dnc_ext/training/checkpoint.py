"""Saves a training between two steps, and resumes it. docs/formats.md specifies the file."""

import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from dnc_ext import distributed
from dnc_ext.checkpoint_file import MANIFEST_KEY
from dnc_ext.errors import InputError, first_line
from dnc_ext.files import write_atomically
from dnc_ext.training.identity import DIGEST_PREFIX, identify
from dnc_ext.training.step import Step

FORMAT = 1
SAVE_SECONDS = 30.0
PATIENCE = 50  # saves are at least this many times further apart than one of them takes


@dataclass
class Position:
    losses: list[float] = field(default_factory=list)  # of the steps taken
    done: bool = False  # whether no step is left


class Checkpoint:
    """Made before the first step, since the starting weights are part of what names a run."""

    def __init__(self, path: str | os.PathLike[str], name: str, step: Step) -> None:
        self.path, self.step, self.recipe = Path(path).expanduser(), step, step.recipe
        self.run = identify(name, step)
        self._next_save = time.monotonic() + SAVE_SECONDS

    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, position: Position) -> None:
        if not distributed.leads():
            return
        started = time.monotonic()
        named = self.step.named_changing()
        tensors = {"losses": torch.tensor(position.losses, dtype=torch.float32), **named}
        tensors |= {f"recipe/{key}": tensor for key, tensor in self.recipe.state().items()}
        for name, tensor in named.items():
            for key, value in self.step.optimizer.state.get(tensor, {}).items():
                tensors[f"optimizer/{name}/{key}"] = value
        manifest = {
            "format": FORMAT,
            "run": self.run,
            "done": position.done,
            "findings": self.recipe.findings,
            "notes": self.recipe.notes,
            "loss_scaling": self.step.scaler.state_dict(),
        }
        packed = {
            name: tensor.detach().to("cpu", copy=True).contiguous()
            for name, tensor in tensors.items()
        }
        content = safetensors.torch.save(packed, {MANIFEST_KEY: json.dumps(manifest)})
        write_atomically(self.path, content)
        now = time.monotonic()
        self._next_save = now + max(SAVE_SECONDS, PATIENCE * (now - started))

    def resume(self) -> Position:
        """Puts everything as rank 0's file has it. Without a file, writes one, to fail early."""
        device, content = self.step.student.device, b""
        try:
            if found := distributed.leads() and self.path.exists():
                content = self.path.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {first_line(error)}") from error
        if distributed.anywhere([found], device) == [False]:
            self.save(Position())
            return Position()
        try:
            return self._load(distributed.shared(content))
        except InputError:
            raise
        except SafetensorError as error:
            raise InputError(f"{self.path} is cut off, or is not a checkpoint ({error})") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path} is a damaged checkpoint ({error!r})") from error

    def _load(self, content: bytes) -> Position:
        stored = safetensors.torch.load(content)  # which checks the header, but does not return it
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        if MANIFEST_KEY not in header.get("__metadata__", {}):
            raise InputError(f"{self.path} is a safetensors file, but not a checkpoint")
        manifest = json.loads(header["__metadata__"][MANIFEST_KEY])
        self._check(manifest)
        device = self.step.student.device  # mps has no float64
        tensors = {
            key: t.to("cpu" if t.dtype == torch.float64 else device, copy=True)
            for key, t in stored.items()
        }
        if scaling := manifest.get("loss_scaling"):
            self.step.scaler.load_state_dict(scaling)
        for name, tensor in self.step.named_changing().items():
            tensor.detach().copy_(tensors[name])
            for key, value in _section(tensors, f"optimizer/{name}/").items():
                state = self.step.optimizer.state[tensor]
                # A CUDA graph holds the tensors that exist; fused steps need the weight's strides.
                if key not in state:
                    state[key] = torch.empty_like(tensor if value.ndim else value)
                state[key].copy_(value)
        self.recipe.findings.update(manifest["findings"])
        self.recipe.notes[:] = manifest["notes"]
        self.recipe.restore(_section(tensors, "recipe/"))
        return Position(tensors["losses"].tolist(), manifest["done"])

    def _check(self, manifest: dict[str, Any]) -> None:
        if manifest["format"] > FORMAT:
            raise InputError(
                f"{self.path} has checkpoint format {manifest['format']}, but this version of "
                f"dnc_ext reads only up to {FORMAT}; upgrade dnc_ext"
            )
        for key, theirs in manifest["run"].items():
            if (ours := self.run.get(key)) != theirs:
                hashed = DIGEST_PREFIX in f"{ours}{theirs}"
                fault = f"other {key}" if hashed else f"{key} {theirs!r}, not {ours!r}"
                raise InputError(
                    f"{self.path} is the checkpoint of a run with {fault}; "
                    "delete it to start again, or choose another path"
                )


def _section(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
