"""A trained head, kept in its backbone's adapter or weights file. docs/formats.md specifies it."""

import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from dnc_ext.adapt import save_adapter
from dnc_ext.adapt.adapter_file import MANIFEST_KEY as ADAPTER_KEY
from dnc_ext.adapt.origin import origin_of
from dnc_ext.errors import InputError, first_line
from dnc_ext.fewshot.heads import HEADS, Head
from dnc_ext.files import write_atomically
from dnc_ext.models import architecture_of, save_weights

FORMAT = 1
MANIFEST_KEY = "dnc_ext.head"
PREFIX = "head/"


class SavedHead(NamedTuple):
    head: Head  # on the CPU, in eval mode
    seen: list[str]  # the classes that it was trained or validated on
    in_adapter: bool  # or else the file holds the backbone's whole weights


def save_with_head(
    model: nn.Module, head: Head, path: str | os.PathLike[str], *, seen: Sequence[str] = ()
) -> None:
    """Writes one file: the adapter of a prepared model or else all weights, and the head."""
    kinds = {kind: name for name, kind in HEADS.items()}
    if type(head) not in kinds:
        raise InputError(f"only the library's heads can be saved, not {type(head).__name__}")
    with tempfile.TemporaryDirectory() as folder:
        backbone = Path(folder, "backbone.safetensors")
        if origin_of(model):
            save_adapter(model, backbone)
        elif name := architecture_of(model):
            save_weights(model, name, backbone)
        else:
            raise InputError("a model without a name is saved as an adapter; call prepare first")
        with safe_open(backbone, "pt") as file:
            metadata = file.metadata()
        tensors = safetensors.torch.load(backbone.read_bytes())
    tensors |= {PREFIX + key: value.cpu().contiguous() for key, value in head.state_dict().items()}
    manifest = {"format": FORMAT, "kind": kinds[type(head)], "options": head.options, "seen": seen}
    metadata[MANIFEST_KEY] = json.dumps(manifest)
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_head(path: str | os.PathLike[str]) -> SavedHead:
    """The head in a file of `save_with_head`. `load_adapter` or `load_backbone` reads the rest."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            keys = [key for key in file.keys() if key.startswith(PREFIX)]  # noqa: SIM118
            state = {key.removeprefix(PREFIX): file.get_tensor(key).clone() for key in keys}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {first_line(error)}") from error
    if MANIFEST_KEY not in metadata:
        raise InputError(f"{path} holds no head; dnc meta-train writes files that do")
    try:
        manifest = json.loads(metadata[MANIFEST_KEY])
        if manifest["format"] <= FORMAT:
            with torch.device("meta"):  # so the manifest's sizes allocate nothing
                head = HEADS[manifest["kind"]](**manifest["options"])
            head.load_state_dict(state, assign=True)
            return SavedHead(head.eval(), list(manifest["seen"]), ADAPTER_KEY in metadata)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the head in {path} is damaged: {first_line(error)}") from error
    raise InputError(f"{path} has the newer head format {manifest['format']}; upgrade dnc_ext")
