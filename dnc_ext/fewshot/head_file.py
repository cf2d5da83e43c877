"""A trained head, kept in its backbone's adapter or weights file. docs/formats.md specifies it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from dnc_ext import archive
from dnc_ext.adapt.adapter import adapter_of
from dnc_ext.errors import InputError
from dnc_ext.fewshot.heads import HEADS, Head
from dnc_ext.files import StrPath
from dnc_ext.models import architecture_of, info_of, save_weights

FORMAT = 1


class SavedHead(NamedTuple):
    head: Head  # on the CPU, in eval mode
    seen: list[str]  # the classes that it was trained or validated on
    in_adapter: bool  # or else the file holds the backbone's whole weights


def save_with_head(
    model: nn.Module, head: Head, path: StrPath, *, seen: Sequence[str] = ()
) -> None:
    """Writes one file: the adapter of a prepared model or else all weights, and the head.

    Args:
        seen: The classes of its training and validation, which `dnc eval` then leaves out.

    Raises:
        InputError: The head is not one of ours, or the model is neither prepared nor named.

    Example:
        >>> save_with_head(model, head, "birds.safetensors", seen=train.classes + val.classes)
    """
    kinds = {kind: name for name, kind in HEADS.items()}
    if type(head) not in kinds:
        raise InputError(f"only the library's heads can be saved, not {type(head).__name__}")
    manifest = {"format": FORMAT, "kind": kinds[type(head)], "options": head.options, "seen": seen}
    part = archive.Part("head", manifest, head.state_dict(prefix="head/"))
    if info_of(model).origin:
        archive.write(path, adapter_of(model).as_part(), part)
    elif name := architecture_of(model):
        save_weights(model, name, path, part)
    else:
        raise InputError("a model without a name is saved as an adapter; call prepare first")


def load_head(path: StrPath) -> SavedHead:
    """The head in a file of `save_with_head`. `load_adapter` or `load_backbone` reads the rest."""
    in_adapter = archive.peek(path, "adapter") is not None
    if (in_adapter or archive.peek(path, "weights")) and not archive.peek(path, "head"):
        raise InputError(f"{path} holds no head; dnc meta-train writes files that do")
    with archive.reading(path, "head", FORMAT) as part:
        with torch.device("meta"):  # so the manifest's sizes allocate nothing
            head = HEADS[part.manifest["kind"]](**part.manifest["options"])
        head.load_state_dict(part.section("head/"), assign=True)
        return SavedHead(head.eval(), list(part.manifest["seen"]), in_adapter)
