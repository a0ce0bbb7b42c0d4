"""scikit-build-core, with CUDA's headers added where the build is for an NVIDIA GPU."""

import ctypes
import os
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def get_requires_for_build_wheel(
    config_settings: dict[str, str | list[str]] | None = None,
) -> list[str]:
    needed: list[str] = build.get_requires_for_build_wheel(config_settings)
    prebuilt = "cmake.define.SHUNTER_BUILD" in (config_settings or {})
    if not prebuilt and (os.environ.get("SHUNTER_WITH_CUDA") or _has_nvidia_driver()):
        lines = Path("requirements/cuda.txt").read_text().splitlines()
        needed += [line for line in lines if line and not line.startswith("#")]
    return needed
