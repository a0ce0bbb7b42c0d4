"""The wheel's commands. Each becomes the native program, told where pip has put its libraries.

It lies outside the package so that starting one does not import NumPy.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _installed(*folders: str) -> str:
    """The first of each folder on the import path, as a search path."""
    found = []
    for folder in folders:
        places = (Path(packages, folder) for packages in sys.path if packages)
        found += [str(place) for place in places if place.is_dir()][:1]
    return os.pathsep.join(found)


def _become(name: str) -> NoReturn:
    program = Path(__file__).parent / "shunter" / "bin" / name
    libraries = {
        "SHUNTER_ONNXRUNTIME": _installed("onnxruntime/capi"),
        "SHUNTER_CUDA_LIBRARY_PATH": _installed("nvidia/cu13/lib", "nvidia/cudnn/lib"),
    }
    environment = {name: path for name, path in libraries.items() if path} | dict(os.environ)
    # `shunter compile` runs python3, and `shunter pack` runs nvcc.
    search = [
        str(Path(sys.executable).parent),
        os.environ.get("PATH", os.defpath),
        _installed("nvidia/cu13/bin"),
    ]
    environment["PATH"] = os.pathsep.join(filter(None, search))
    # Python ignores these, which the program would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, [name, *sys.argv[1:]], environment)


def shunter() -> NoReturn:
    _become("shunter")


def shunterd() -> NoReturn:
    _become("shunterd")


def shunter_module() -> NoReturn:
    _become("shunter-module")
