"""Builds module files for tests and benchmarks."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shunter
from numpy.typing import NDArray

# By their names in a manifest.
DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": shunter.bfloat16,
}


def pack(
    directory: Path, manifest: str, files: Mapping[str, str | bytes | NDArray[Any]] | None = None
) -> Path:
    """Writes a text manifest and the files that it names into `directory`, and packs them."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, contents in (files or {}).items():
        if isinstance(contents, np.ndarray):
            np.save(directory / name, contents)
        else:
            (directory / name).write_bytes(
                contents.encode() if isinstance(contents, str) else contents
            )
    source, module = directory / "manifest.txtpb", directory / "module.shunt"
    source.write_text(manifest)
    result = subprocess.run(
        ["shunter-module", "pack", source, "-o", module], capture_output=True, text=True
    )
    if result.returncode != 0:
        raise RuntimeError(f"packing {source} failed:\n{result.stdout}{result.stderr}")
    return module
