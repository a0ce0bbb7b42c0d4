"""Compiles a kernel's source. No compiler may fuse a product with a sum, since NumPy does not."""

import contextlib
import ctypes
import functools
import os
import shutil
import sysconfig
import tempfile
from pathlib import Path

from shunter.compile import CompileError
from shunter.compile.portable import cpu_library


def c(source: str, architecture: str) -> bytes:
    flags = ["-O3", "-fPIC", "-shared", "-s", "-I.", "-ffp-contract=off", "-fno-math-errno"]
    flags += ["-fno-trapping-math", *[f"-march={architecture}"] * architecture.startswith("x86")]
    return _run("CC", source, "chunk.c", [*flags, "-Wl,--no-undefined", "chunk.c", "-lm"])


def glsl(source: str) -> bytes:
    return _run("GLSLC", source, "chunk.comp", ["--target-env=vulkan1.2", "chunk.comp"])


def _run(variable: str, source: str, file: str, arguments: list[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="shunter-compile-") as name:
        folder = Path(name)
        (folder / "shunter").mkdir()
        shutil.copyfile(Path(cpu_library.__file__).with_name("abi.h"), folder / "shunter/abi.h")
        (folder / file).write_text(source)
        cpu_library.run_tool(variable, [*arguments, "-o", "code"], folder)
        return (folder / "code").read_bytes()


def cuda(source: str, architecture: str) -> bytes:
    """With NVRTC, which takes a tenth of nvcc's time and is wherever a CUDA worker is."""
    library, program, size = _nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    options = (ctypes.c_char_p * 2)(f"-arch={architecture}".encode(), b"--fmad=false")
    if library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None):
        raise CompileError("NVRTC cannot start")
    try:
        failed = library.nvrtcCompileProgram(program, len(options), options)
        getter = "nvrtcGetProgramLog" if failed else "nvrtcGetCUBIN"
        getattr(library, f"{getter}Size")(program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        getattr(library, getter)(program, result)
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        raise CompileError(f"NVRTC failed: {result.value.decode(errors='replace')[-1000:]}")
    return result.raw


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    folders = [name for name in os.environ.get("SHUNTER_CUDA_LIBRARY_PATH", "").split(":") if name]
    for folder in [*folders, f"{sysconfig.get_path('purelib')}/nvidia/cu13/lib"]:
        with contextlib.suppress(OSError):
            library = ctypes.CDLL(f"{folder}/libnvrtc.so.13")
            # NVRTC opens this by name, and would not look beside itself.
            for builtins in Path(folder).glob("libnvrtc-builtins.so.13.*"):
                ctypes.CDLL(str(builtins))
            return library
    try:
        return ctypes.CDLL("libnvrtc.so.13")
    except OSError:
        raise CompileError(
            "libnvrtc.so.13 is missing; install requirements/cuda.txt or set "
            "SHUNTER_CUDA_LIBRARY_PATH"
        ) from None
