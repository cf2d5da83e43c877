"""Every stored tensor file: safetensors, with a versioned manifest and a checksum, written
atomically. docs/formats.md specifies it. torch is imported only once tensors are touched.
"""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from dnc_ext.errors import InputError, first_line
from dnc_ext.files import StrPath, write_atomically

if TYPE_CHECKING:
    from torch import Tensor


class Part(NamedTuple):
    """One thing in a file. Several may share one, as a head does with its adapter."""

    kind: str  # its manifest is the metadata "dnc_ext.KIND"
    manifest: dict[str, Any]  # JSON values, with the version as "format"
    tensors: Mapping[str, "Tensor"]

    def section(self, prefix: str) -> dict[str, "Tensor"]:
        return {k.removeprefix(prefix): t for k, t in self.tensors.items() if k.startswith(prefix)}


class Outline(NamedTuple):
    manifest: dict[str, Any]
    shapes: dict[str, list[int]]


def write(path: StrPath, *parts: Part, **metadata: str) -> None:
    write_atomically(path, encode(*parts, **metadata))


def encode(*parts: Part, **metadata: str) -> bytes:
    import torch
    from safetensors.torch import save

    tensors = {}
    for kind, manifest, own in parts:
        for name, tensor in own.items():  # copied, since safetensors refuses shared memory
            tensors[name] = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        sections = sorted({_section(name) for name in own})
        manifest = json.loads(json.dumps(manifest | {"sections": sections}))
        manifest["checksum"] = _checksum(manifest, tensors)
        metadata[f"dnc_ext.{kind}"] = json.dumps(manifest, separators=(",", ":"))
    return save(tensors, metadata)


@contextmanager
def reading(path: StrPath, kind: str, newest: int) -> Iterator[Part]:
    """Yields the file's part of this kind, on the CPU, once its version and checksum have passed.

    Every fault becomes a one-line `InputError`, and so does a failure to parse in the block.
    """
    if not Path(path).is_file():
        raise InputError(f"there is no {kind} file at {path}")
    try:
        with safe_open(path, "pt") as file:
            if (text := (file.metadata() or {}).get(f"dnc_ext.{kind}")) is None:
                raise InputError(f"{path} is a safetensors file, but not a dnc_ext {kind}")
            if (manifest := json.loads(text))["format"] > newest:
                raise InputError(
                    f"{path} has the newer {kind} format {manifest['format']}, but this version "
                    f"reads only up to {newest}; upgrade dnc_ext"
                )
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if "checksum" in manifest and manifest.pop("checksum") != _checksum(manifest, tensors):
            raise InputError(f"{path} is damaged: its content does not match its checksum")
        yield Part(kind, manifest, tensors)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    except SafetensorError as error:
        raise InputError(f"{path} is cut off, or is not a safetensors file ({error})") from error
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"{path} is damaged, or has a damaged manifest ({cause})") from error


def amend(path: StrPath, kind: str, **entries: Any) -> None:
    """Sets entries of the manifest, in a file that has this part alone."""
    with reading(path, kind, sys.maxsize) as part:
        write(path, part._replace(manifest=part.manifest | entries))


def peek(path: StrPath, kind: str) -> Outline | None:
    """Unchecked, and without torch. None if the file has no such part."""
    with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError):  # noqa: SIM117
        with safe_open(path, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            return Outline(dict(json.loads(file.metadata()[f"dnc_ext.{kind}"])), shapes)
    return None


def _section(name: str) -> str:
    return name[: name.find("/") + 1]


def _checksum(manifest: dict[str, Any], tensors: Mapping[str, "Tensor"]) -> str:
    """Of the manifest and its own sections, so that another part can be added beside them."""
    import torch

    hashed = hashlib.sha256(json.dumps(manifest, separators=(",", ":")).encode())
    for name, tensor in sorted(tensors.items()):
        if _section(name) in manifest["sections"]:
            hashed.update(f"{name};{tensor.dtype};{list(tensor.shape)};".encode())
            hashed.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()
