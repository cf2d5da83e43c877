"""What to compile for this machine: sources, compilers and flags. CMakeLists.txt mirrors it."""

import os
import re
import sys
from functools import cache
from pathlib import Path

import torch

from dnc_ext.errors import BuildError
from dnc_ext.ops.build import Target, tools
from dnc_ext.ops.build.sources import CSRC

WITHOUT_THREADS = "-fopenmp-simd"  # keeps the vector loops, and needs no runtime
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma")
ISA_FLAGS = {
    "avx512_bf16": (*_AVX512, "-mavx512vnni", "-mavx512bf16"),
    "avx512_vnni": (*_AVX512, "-mavx512vnni"),
    "avx512": _AVX512,
    "avx2": ("-mavx2", "-mfma"),
    "portable": (),  # the target's baseline: SSE2, or NEON on Arm
}


def cpu_isa() -> str:
    """The instruction set that torch's own kernels use; ATEN_CPU_CAPABILITY lowers it."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    if capability == "avx512" and (flags := torch.cpu.get_capabilities())["avx512_vnni"]:
        return "avx512_bf16" if flags["avx512_bf16"] else "avx512_vnni"
    return capability if capability in ISA_FLAGS else "portable"


def cpu_target(isa: str) -> Target:
    compiler = tools.host_compiler()
    flags = ("-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden")
    math = ("-ffp-contract=fast", "-fno-math-errno")
    threads: tuple[str, ...] = ("-fopenmp",)
    link = threads
    if sys.platform == "darwin":
        # Python's symbols are found on loading, and so are those of the OpenMP that torch has
        # loaded: a second copy of it would abort the process. torch's wheel holds its header.
        headers = Path(torch.__file__).parent / "include"
        threads = ("-Xclang", "-fopenmp", "-idirafter", str(headers))
        link = ("-undefined", "dynamic_lookup")
    if not tools.has_openmp((*compiler, *threads)):
        threads, link = (WITHOUT_THREADS,), tuple(flag for flag in link if flag != "-fopenmp")
    return Target(
        name=f"cpu_{isa}",
        sources=tuple(sorted((CSRC / "cpu").glob("*.cpp"))),
        compile=(*compiler, *flags, *threads, *math, *ISA_FLAGS[isa]),
        link=(*compiler, *link),
    )


def cuda_architectures(least: int = 75) -> list[str]:
    """Such as ["80", "90a"]: the visible cards, and any that TORCH_CUDA_ARCH_LIST adds."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    cards = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    numbers = {10 * major + minor for major, minor in cards}
    for entry in listed.replace(";", " ").split():
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
            raise BuildError(f"TORCH_CUDA_ARCH_LIST holds '{entry}'; write it like '8.0;9.0'.")
        numbers.add(int(match[1] + match[2]))
    # wgmma and TMA exist only in Hopper's own target, sm_90a.
    architectures = ["90a" if n == 90 else str(n) for n in sorted(numbers) if n >= least]
    if not architectures:
        raise BuildError(
            f"these CUDA kernels need a GPU of compute capability {least / 10} or later. "
            "To build without one, set TORCH_CUDA_ARCH_LIST."
        )
    return architectures


@cache
def convolution_libraries() -> dict[str, str]:
    """Each CUDA convolution kernel's library, which is named after its source."""
    return {
        kernel: source.stem
        for source in sorted((CSRC / "cuda").glob("conv_*.cu"))
        for kernel in re.findall(r"^DNC_KERNEL\((\w+)\)", source.read_text("utf-8"), re.MULTILINE)
    }


def cuda_sources(name: str) -> tuple[Path, ...]:
    """Each conv_*.cu is slow to compile and may never run, so it stands alone. "cuda": the rest."""
    if name != "cuda":
        return (CSRC / "cuda" / f"{name}.cu",)
    return tuple(sorted(path for path in (CSRC / "cuda").glob("*.cu") if not path.match("conv_*")))


def cuda_target(name: str = "cuda") -> Target:
    nvcc = tools.nvcc()
    architectures = cuda_architectures(75 if name == "cuda" else 80)
    cards = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in architectures]
    host = ("-ccbin", tools.host_compiler()[-1], "-Xcompiler=-fPIC,-fvisibility=hidden")
    return Target(
        name=name,
        sources=cuda_sources(name),
        compile=(str(nvcc), "-std=c++20", "-O3", "--expt-relaxed-constexpr", *host, *cards),
        # NVIDIA's wheels keep the runtime in lib/, and nvcc looks only in lib64/.
        link=(str(nvcc), *host, *cards, f"-L{nvcc.parents[1] / 'lib'}"),
    )
