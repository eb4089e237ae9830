"""Compiles kernels with their launcher, and disassembles them."""

import hashlib
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

_HOST_SOURCE = Path(__file__).with_name("host.cu")
_RUNTIME_SOURCE = Path(__file__).with_name("runtime.cpp")
# Those of a release build by CMakeLists.txt. Line numbers leave the machine code as it is.
_FLAGS = "-std=c++20 -O3 -DNDEBUG --fmad=false --expt-relaxed-constexpr -lineinfo"
_TARGET = "-gencode arch=compute_90,code=sm_90 -shared -Xcompiler -fPIC -cudart none"
# The linker sends these functions of the CUDA runtime to two in runtime.cpp.
_ALIASES = {
    "record_kernel": "__cudaRegisterFunction",
    "do_nothing": "__cudaRegisterFatBinary __cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary "
    "__cudaRegisterVar __cudaGetKernel __cudaLaunchKernel __cudaPopCallConfiguration "
    "cudaFuncSetAttribute cudaGetErrorString cudaGetLastError cudaSetDevice",
}
LIBRARY, LISTING = "host.so", "host.sass"


class Kernel(NamedTuple):
    type_name: str
    headers: tuple[str, ...]


_ROW_KERNELS = {
    "moments": Kernel("Moments<float>", ("kernels/forward/moments.h",)),
    "entropy": Kernel("Entropy<float>", ("kernels/forward/entropy.h",)),
    "rebin": Kernel("Rebin<float>", ("cuda/rebin.cuh",)),
}


def find_kernel(checkout: Path, quantity: str, backward: bool) -> Kernel:
    table = (checkout / "csrc" / "core" / "quantities.h").read_text()
    (family,) = re.findall(rf"X\({quantity},(?:[^,]*,){{3}} *(\w+)\)", table)
    if family in _ROW_KERNELS and not backward:
        return _ROW_KERNELS[family]
    query, direction = family.title().replace("_", ""), "Backward" if backward else "Forward"
    headers = ("cuda/evaluate.cuh", f"queries/{family}.h")
    return Kernel(f"QueryKernels<{query}>::{direction}<float>", headers)


def compile_kernels(checkout: Path, kernels: dict[tuple[str, bool], Kernel]) -> Path:
    """The directory of the LIBRARY and LISTING, which are cached until a source file changes.

    `kernels` has the kernel of each quantity and direction. They share one translation unit,
    because parsing takes longer than a kernel's code.
    """
    entries = (
        f"X({quantity}, {int(backward)}, {kernel.type_name})"
        for (quantity, backward), kernel in kernels.items()
    )
    headers = [*sorted({name for x in kernels.values() for name in x.headers}), _HOST_SOURCE]
    main_source = f"#define KERNELS(X) {' '.join(entries)}\n"
    main_source += "".join(f'#include "{name}"\n' for name in headers)
    sources = sorted(path for path in (checkout / "csrc").rglob("*") if path.is_file())
    digest = hashlib.sha256(subprocess.check_output(["nvcc", "--version"]) + main_source.encode())
    for path in (*sources, _HOST_SOURCE, _RUNTIME_SOURCE, Path(__file__)):
        digest.update(bytes(path) + path.read_bytes())
    directory = checkout / "build" / "gpu-budget"
    stamp = directory / "digest"
    if stamp.exists() and stamp.read_bytes() == digest.digest():
        return directory

    directory.mkdir(parents=True, exist_ok=True)
    stamp.unlink(missing_ok=True)
    (directory / "host.cu").write_text(main_source)
    aliases = [f"--defsym={name}={to}" for to, names in _ALIASES.items() for name in names.split()]
    # Without -Bsymbolic, a CUDA runtime that torch has loaded would take the calls.
    linker = ["-Xlinker", ",".join(["-Bsymbolic", "--no-undefined", *aliases])]
    search_path = f"-I{checkout / 'csrc'},{checkout / 'csrc' / 'cuda'}"
    files = [
        "-DBARDIST_TARGET=cuda",
        search_path,
        "--keep",
        "host.cu",
        str(_RUNTIME_SOURCE),
        "-o",
        LIBRARY,
    ]
    subprocess.run(
        ["nvcc", *_FLAGS.split(), *_TARGET.split(), *linker, *files], cwd=directory, check=True
    )
    listing = subprocess.check_output(["nvdisasm", "-gi", "-hex", "host.cubin"], cwd=directory)
    (directory / LISTING).write_bytes(listing)
    stamp.write_bytes(digest.digest())
    return directory
