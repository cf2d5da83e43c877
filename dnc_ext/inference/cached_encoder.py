"""A stand-in for an encoder that an earlier command built, so that no model need be built again."""

import json
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from dnc_ext.data import ImageSet
from dnc_ext.errors import DncError
from dnc_ext.files import write_atomically
from dnc_ext.inference.encoder import Encoder, Result
from dnc_ext.models import InputSpec
from dnc_ext.progress import Progress


class NotCached(Exception):
    """Some image's features need the model."""


class CachedEncoder(Encoder):
    """It has no model. `encode` gives what the cache holds, or else raises `NotCached`."""

    def __init__(self, cache: Path, spec: InputSpec, digest: str, architecture: str | None) -> None:
        self.cache, self.spec, self.architecture = cache, spec, architecture
        self.digest = lambda: digest

    def over(
        self, images: ImageSet, work: Callable[[Tensor], Result], progress: Progress
    ) -> Generator[Result, None, None]:
        raise NotCached


def remember(encoder: Encoder, cache: Path, key: str) -> None:
    """`key` is a digest of all that the encoder was built from."""
    noted = vars(encoder.spec), encoder.digest(), encoder.architecture
    with suppress(DncError):  # the cache has warned already
        write_atomically(_note(cache, key), json.dumps(noted).encode())


def recalled(cache: Path, key: str) -> CachedEncoder | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged note is a missing one
        spec, digest, architecture = json.loads(_note(cache, key).read_bytes())
        return CachedEncoder(cache, InputSpec.from_json(spec), digest, architecture)
    return None


def _note(cache: Path, key: str) -> Path:
    return cache / "encoders" / f"{key}.json"
