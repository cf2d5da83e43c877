"""A job's image sets to features, through the cache."""

from torch import nn

from dnc_ext.data import ImageSet
from dnc_ext.inference.embedded import Embedded, embed_sets
from dnc_ext.inference.encoder import Encoder
from dnc_ext.ops.build import cache_folder
from dnc_ext.settings.groups import Encoding


def encoder_of(how: Encoding, model: nn.Module) -> Encoder:
    cache = None if how.no_cache else cache_folder() / "features"
    return Encoder(model, precision=how.precision, cache=cache)


def embedded(how: Encoding, model: nn.Module, *sets: ImageSet) -> list[Embedded]:
    return embed_sets(encoder_of(how, model), *sets, skip_bad=how.skip_bad)


def skipped(sets: list[Embedded]) -> list[str]:
    return list(dict.fromkeys(path for each in sets for path in each.images.skipped))
