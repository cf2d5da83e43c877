"""A digest of all that decides an image's features, apart from the image."""

import hashlib
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dnc_ext.adapt.fingerprint import digest
from dnc_ext.layers import AtomConv2d
from dnc_ext.models import InputSpec, ReadOut, device_of, unwrapped
from dnc_ext.models.info import ATTRIBUTE
from dnc_ext.models.resizing import FIRST
from dnc_ext.ops.build import sources, targets
from dnc_ext.ops.private_torch import forward_hooks

LIBRARIES = (
    *("imagecodecs", "numpy", "pillow", "pillow-heif", "pydicom", "pyjpegls", "pylibjpeg"),
    *("pylibjpeg-libjpeg", "pylibjpeg-openjpeg", "python-gdcm", "rasterio", "tifffile"),
    *("timm", "torch", "torchvision", "transformers"),
)
DEPTH = 5  # to which an attribute's parts are followed, since they may form a circle
NOT_SETTINGS = {*vars(nn.Module()), ATTRIBUTE, FIRST}  # torch's bookkeeping, and our notes


def model_digest(model: nn.Module, precision: str, read_out: ReadOut | None) -> str:
    model = unwrapped(model)
    tensors = *model.named_parameters(), *model.named_buffers()
    facts = [
        [(name, _module_facts(module)) for name, module in model.named_modules()],
        [(name, tensor.dtype, digest(tensor)) for name, tensor in tensors],
        _described(read_out and read_out.tensors()),
    ]
    return on_this_machine(facts, precision, device_of(model).type)


def on_this_machine(*facts: object) -> str:
    """A digest of plain `facts`, and of the processor and all the code that makes features."""
    return hashlib.sha256(repr([facts, _installation()]).encode()).hexdigest()[:32]


def rows_name(digest: str, spec: InputSpec) -> str:
    """Under which the cache keeps the features of a model with this `model_digest`."""
    return on_this_machine(digest, _described(vars(spec)))


@cache
def _installation() -> object:
    code = _digest_of(sorted(Path(__file__).parents[1].rglob("*.py")))
    return targets.cpu_isa(), sources.source_digest(), code, [*map(_version, LIBRARIES)]


def _module_facts(module: nn.Module) -> object:
    """Its class, the code of that class, its attributes and its hooks."""
    settings = {name: value for name, value in vars(module).items() if name not in NOT_SETTINGS}
    if isinstance(module, AtomConv2d):  # it also notes which kernels ran last
        settings = {name: value for name, value in settings.items() if "plan" not in name}
    kind = type(module)
    code = [_file_digest(base.__module__) for base in kind.__mro__]
    return kind.__qualname__, code, _described([kind.forward, settings, forward_hooks(module)])


def _described(value: Any, depth: int = DEPTH) -> object:
    """Plain values that are the same in every process, which an object's address is not."""
    inner = partial(_described, depth=depth - 1)
    if isinstance(value, Tensor):
        return digest(value)
    if isinstance(value, np.ndarray):
        return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, (str, bytes, int, float, torch.dtype, type)):
        return repr(value)
    if depth == 0 or isinstance(value, (nn.Module, ModuleType)):
        return type(value).__qualname__
    if isinstance(value, Mapping):
        return sorted(repr((inner(key), inner(part))) for key, part in value.items())
    if isinstance(value, (set, frozenset)):
        return sorted(repr(inner(part)) for part in value)
    if isinstance(value, (list, tuple)):
        return [inner(part) for part in value]
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        return _described(value.__func__, depth)
    if isinstance(value, FunctionType):
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is empty
                cells.append(inner(cell.cell_contents))
        return _described(value.__code__, depth), inner(value.__defaults__), cells
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [inner(part) for part in value.co_consts]
    if attributes := getattr(value, "__dict__", None):
        return type(value).__qualname__, inner(attributes)
    return repr(value).partition(" at 0x")[0]


@cache
def _file_digest(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return _digest_of([Path(file)]) if file and Path(file).is_file() else None


def _digest_of(files: list[Path]) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None
