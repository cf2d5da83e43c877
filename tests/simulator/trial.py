"""The tuner's child on a simulated card. Arguments: a kernel to break, and how."""

import os
import signal
import sys
import time

import pytest

from dnc_ext.ops import native
from dnc_ext.ops.conv import trial
from tests import simulator


def broken(kernel, launch=native.launch, **arguments):
    launch(kernel, **arguments)
    if kernel != sys.argv[1] or not arguments["backward"]:
        return
    if sys.argv[2] == "wrong":
        arguments["grad_atoms"].copy_(arguments["grad_atoms"].roll(1))
    elif sys.argv[2] == "hang":
        time.sleep(1000)
    elif sys.argv[2] == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        raise RuntimeError("CUDA: an illegal memory access was encountered")


if __name__ == "__main__":
    patch = pytest.MonkeyPatch()
    simulator.install(patch, "hopper")
    if sys.argv[1:]:
        patch.setattr(native, "launch", broken)
    trial.main()
