"""Ranking images by how unusual they are, with a heat map of each."""

from dnc_ext.inference.unusual.ranking import Ranking
from dnc_ext.inference.unusual.search import find_unusual

__all__ = ["Ranking", "find_unusual"]
