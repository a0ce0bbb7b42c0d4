"""Runs Cubed's and xarray's chunks on Shunter. docs/arrays.md is the manual.

spec = cubed.Spec(allowed_mem="2GB", executor=shunter.cubed.ShunterExecutor())
"""

import importlib.metadata

# Tracing looks inside Cubed's fused functions, which are private.
_RELEASE = "0.27"
try:
    _found = importlib.metadata.version("cubed")
except importlib.metadata.PackageNotFoundError:
    _found = "none"
if not _found.startswith(f"{_RELEASE}."):
    raise ImportError(
        f"shunter.cubed needs cubed {_RELEASE}, and {_found} is installed "
        "(pip install -r requirements/arrays.txt)"
    )

from . import einsum  # noqa: E402
from .errors import ComputeError  # noqa: E402
from .executor import ShunterExecutor  # noqa: E402
from .user_kernel import map_blocks  # noqa: E402

einsum.install()

__all__ = ["ComputeError", "ShunterExecutor", "map_blocks"]
