"""Compiles the native libraries on first use, into a cache that processes can share."""

from dnc_ext.ops.build.library import Target, build, build_all, cache_folder, import_library
from dnc_ext.ops.build.sources import CSRC, PREBUILT, content_digest, source_digest
from dnc_ext.ops.build.tools import host_compiler

__all__ = [
    "CSRC",
    "PREBUILT",
    "Target",
    "build",
    "build_all",
    "cache_folder",
    "content_digest",
    "host_compiler",
    "import_library",
    "source_digest",
]
