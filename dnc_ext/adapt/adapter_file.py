"""The adapter file: tensors and one JSON manifest in safetensors. docs/formats.md specifies it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dnc_ext.errors import InputError
from dnc_ext.files import write_atomically
from dnc_ext.models import Preprocessing

FORMAT = 1
# One key for everything: safetensors writes several in random order, and equal adapters should
# be equal files.
MANIFEST_KEY = "dnc_ext.adapter"

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class AdapterInfo:
    """What an adapter was made from, and the input that it expects."""

    model: str | None
    method: str | None  # None if `divide` was called alone
    preprocessing: Preprocessing


@dataclass(frozen=True)
class LayerEntry:
    """A module that replaces one of the source model's."""

    kind: str
    l1: float | None = None  # if the coefficients are to be rebuilt from the source kernel
    rank: int | None = None  # of its update


@dataclass(frozen=True)
class Adapter:
    info: AdapterInfo
    fingerprint: dict[str, str]
    layers: dict[str, LayerEntry]
    trainable: list[str]
    tensors: dict[str, Tensor]  # by their names in the adapted model
    source_atoms: dict[str, Tensor]  # (m, kh·kw), by layer


def write_adapter(adapter: Adapter, path: StrPath) -> None:
    manifest = {
        "format": FORMAT,
        **asdict(adapter.info),
        "fingerprint": adapter.fingerprint,
        "layers": {name: asdict(layer) for name, layer in adapter.layers.items()},
        "trainable": adapter.trainable,
    }
    tensors = {
        f"{section}/{name}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for section, named in (("model", adapter.tensors), ("source_atoms", adapter.source_atoms))
        for name, tensor in named.items()
    }
    metadata = {MANIFEST_KEY: json.dumps(manifest, separators=(",", ":"))}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_adapter(path: StrPath) -> Adapter:
    with _opened(path) as (manifest, file):

        def section(prefix: str) -> dict[str, Tensor]:
            keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118
            return {key.removeprefix(prefix): file.get_tensor(key).clone() for key in keys}

        return Adapter(
            info=_info(manifest),
            fingerprint=dict(manifest["fingerprint"]),
            layers={name: _layer(entry) for name, entry in manifest["layers"].items()},
            trainable=list(map(str, manifest["trainable"])),
            tensors=section("model/"),
            source_atoms=section("source_atoms/"),
        )


def adapter_info(path: StrPath) -> AdapterInfo:
    """The model's name, the method and the preprocessing, without reading any tensor."""
    with _opened(path) as (manifest, _):
        return _info(manifest)


def _info(manifest: dict[str, Any]) -> AdapterInfo:
    size, mean, std = (manifest["preprocessing"][key] for key in ("size", "mean", "std"))
    preprocessing = Preprocessing(int(size), tuple(map(float, mean)), tuple(map(float, std)))
    return AdapterInfo(manifest["model"], manifest["method"], preprocessing)


def _layer(entry: dict[str, Any]) -> LayerEntry:
    l1, rank = entry.get("l1"), entry.get("rank")
    return LayerEntry(
        str(entry["kind"]), None if l1 is None else float(l1), None if rank is None else int(rank)
    )


@contextmanager
def _opened(path: StrPath) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields the manifest and the open file, and turns a failure to parse them into one line."""
    if not Path(path).is_file():
        raise InputError(f"there is no adapter file at {path}")
    try:
        with safe_open(path, framework="pt") as file:
            if MANIFEST_KEY not in (file.metadata() or {}):
                raise InputError(f"{path} is a safetensors file, but not a dnc_ext adapter")
            manifest = json.loads(file.metadata()[MANIFEST_KEY])
            if manifest["format"] > FORMAT:
                raise InputError(
                    f"{path} has adapter format {manifest['format']}, but this version of dnc_ext "
                    f"reads only up to {FORMAT}; upgrade dnc_ext"
                )
            yield manifest, file
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    except SafetensorError as error:
        raise InputError(f"{path} is cut off, or is not a safetensors file ({error})") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has a damaged manifest ({error!r})") from error
