"""Runs the CPU kernels as Arm code, under qemu. `pytest --arm` sends every test there.

Python and torch stay on the host: each launch copies its tensors to runner.cpp and back.
"""

import ctypes
import os
import re
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from dnc_ext.ops import build, native
from dnc_ext.ops.build import targets

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
_NAMES = re.search(r"enum class DType \{(.*?)\}", (build.CSRC / "arguments.h").read_text(), re.S)
DTYPES = [getattr(torch, name.strip()[1:].lower()) for name in _NAMES[1].split(",")]


def compile_runner(folder, *flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", COMPILER)
        target = targets.cpu_target("portable")

    def compile_one(source):
        output = folder / f"{source.stem}.o"
        command = [*target.compile, *flags, f"-I{build.CSRC}", "-c", source, "-o", output]
        subprocess.run(command, check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = pool.map(compile_one, [*target.sources, Path(__file__).with_name("runner.cpp")])
    subprocess.run([*target.link, *objects, "-o", folder / "runner"], check=True)
    return folder / "runner"


def words(*values):
    return struct.pack(f"<{len(values) + 1}q", len(values), *values)


def text(value):
    return struct.pack("<q", len(value)) + value.encode()


def encoded(value, addresses):
    if value is None:
        return text("none")
    if isinstance(value, int):
        return text("integer") + struct.pack("<q", value)
    if isinstance(value, float):
        return text("real") + struct.pack("<d", value)
    if isinstance(value, tuple | list):
        return text("integers") + words(*value)
    assert value.is_contiguous()
    storage = addresses.index(value.untyped_storage().data_ptr())
    place = storage, value.storage_offset() * value.itemsize, DTYPES.index(value.dtype)
    return text("tensor") + words(*place) + words(*value.shape)


class Library:
    def __init__(self, process):
        self.process, self.launched = process, set()

    def launch(self, kernel, arguments, threads, device, stream):
        self.launched.add(kernel)
        # Whole storages travel, so that views keep their overlap and their alignment.
        storages = [
            value.untyped_storage() for value in arguments.values() if torch.is_tensor(value)
        ]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        message = [text(kernel), struct.pack("<q", threads), words(*sizes.values())]
        message += [ctypes.string_at(address, size) for address, size in sizes.items()]
        message.append(struct.pack("<q", len(arguments)))
        message += [text(name) + encoded(value, list(sizes)) for name, value in arguments.items()]
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        for address, size in sizes.items():
            ctypes.memmove(address, self._answer(), size)
        if refusal := self._answer():
            raise ValueError(refusal.decode())

    def _answer(self):
        header = self.process.stdout.read(8)
        assert header, f"the Arm kernels ended with status {self.process.wait()}"
        return self.process.stdout.read(*struct.unpack("<q", header))


@contextmanager
def installed(folder, *flags):
    """Compiles in `folder`, with `flags` after the product's own, and serves as the CPU library."""
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    command = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", compile_runner(folder, *flags)]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setitem(native.found.libraries, "cpu", library := Library(process))
        patch.setattr(targets, "cpu_isa", lambda: "portable")
        yield library
