"""A job's image sets to features, through the cache."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from torch import nn

from dnc_ext.commands.shared.stages import ready_model
from dnc_ext.data import ImageSet
from dnc_ext.devices import choose_device
from dnc_ext.inference.cache_key import on_this_machine
from dnc_ext.inference.cached_encoder import NotCached, recalled, remember
from dnc_ext.inference.classifier import Classifier
from dnc_ext.inference.classifier_file import Stored, read_classifier
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.models.hub import cached_revisions
from dnc_ext.ops.build import cache_folder
from dnc_ext.settings.groups import Encoding, Network

Result = TypeVar("Result")


def encoder_of(how: Encoding, model: nn.Module) -> Encoder:
    return Encoder(model, precision=how.precision, cache=_cache(how))


def with_encoder(network: Network, how: Encoding, work: Callable[[Encoder], Result]) -> Result:
    """`work` may only encode. If the cache has all that it asks for, no model is built."""
    cache, key = _cache(how), _key(network, how)
    if cache and key and (stand_in := recalled(cache, key)):
        with suppress(NotCached):
            return work(stand_in)
    encoder = encoder_of(how, ready_model(network))
    result = work(encoder)
    if cache and key:
        remember(encoder, cache, key)
    return result


def network_of(path: Path, stored: Stored, network: Network) -> Network:
    """A classifier's file is an adapter too."""
    return network.changed(adapter=path, size=stored.reference.spec.size)


def stored_classifier(path: Path, network: Network, how: Encoding) -> Classifier:
    stored = read_classifier(path)  # first, so that a bad file costs no download
    model = ready_model(network_of(path, stored, network))
    return Classifier.restored(encoder_of(how, model), stored)


def embedded(how: Encoding, model: nn.Module, *sets: ImageSet) -> list[Embedded]:
    return embed_sets(encoder_of(how, model), *sets, skip_bad=how.skip_bad)


def skipped(sets: list[Embedded]) -> list[str]:
    return list(dict.fromkeys(path for each in sets for path in each.images.skipped))


def _cache(how: Encoding) -> Path | None:
    return None if how.no_cache else cache_folder() / "features"


def _key(network: Network, how: Encoding) -> str | None:
    """Of the flags and of the files that they name. An adapter pins its source's weights, and the
    hub's cache those of a published name. None for a model's folder, or an unreadable file.
    """
    model = network.model or ""
    if how.no_cache or "=" in model or model.startswith("local-dir:"):
        return None
    files = [network.weights, network.adapter, model if os.path.lexists(model) else None]
    try:
        digests = [file and _file_digest(Path(file)) for file in files]
        revisions = None if any(files) else cached_revisions()
    except OSError:
        return None
    name = network.model if network.adapter else network.name
    return on_this_machine(
        name, digests, revisions, network.size, how.precision, choose_device(network.device).type
    )


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
