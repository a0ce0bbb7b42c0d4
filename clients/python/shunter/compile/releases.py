"""The releases of the compilers whose private interfaces are used."""

import importlib.metadata

from .errors import CompileError

IREE = "iree-base-compiler"
# Each with its file in requirements/ and its extra. Any release of ONNX will do.
_RELEASES = {
    "torch": ("2.11", "compile", "torch"),
    "triton": ("3.6", "compile", "torch"),
    IREE: ("3.14", "portable", "iree"),
    "jax": ("0.10", "portable", "jax"),
    "onnx": ("1", "portable", "iree"),
}


def producer(*packages: str) -> str:
    """Checks the packages' versions, and names them."""
    found = []
    for package in packages:
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            version = "none"
        release, requirements, extra = _RELEASES[package]
        if not version.startswith(release + "."):
            raise CompileError(
                f"compiling needs {package} {release}, and {version} is installed "
                f"(pip install 'shunter[{extra}]', or -r requirements/{requirements}.txt)"
            )
        found.append(f"{package} {version}")
    return f"shunter.compile with {', '.join(found)}"
