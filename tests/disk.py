"""A disk that is full, for this process."""

import resource
import sys
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def full_disk(room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        # Python 3.11 would keep the cut-off bytecode of a module that is first imported now.
        with patch.object(sys, "dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
