"""Runs this folder's tests in one guest of two NUMA nodes. Arguments go to pytest there."""

import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

from tests.numa import guest, modules, packages

ROOT = Path(__file__).resolve().parents[2]


def main() -> int:
    if platform.machine() != "x86_64":
        sys.exit("the guest runs this machine's programs, and is built only for x86-64")
    daemon = shutil.which("shunterd")
    if daemon is None:
        sys.exit("shunterd is not on PATH; run this through ./dev test numa")
    boot = ROOT / "build/numa"
    packages.fetch(boot)
    with tempfile.TemporaryDirectory(prefix="shunter-modules-") as packed:
        # Here, since an emulated compiler is slow.
        modules.pack_all(Path(packed))
        build = Path(daemon).parents[1]
        runtime = Path(os.environ["SHUNTER_ONNXRUNTIME"])
        env = {
            "PATH": str(build / "bin"),
            "PYTHONPATH": str(build / "python"),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "SHUNTER_ONNXRUNTIME": str(runtime),
            "SHUNTER_NUMA_MODULES": packed,
        }
        # The guest's serial port looks like a terminal, wherever it leads.
        if not sys.stdout.isatty():
            env["NO_COLOR"] = "1"
        pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/numa"]
        folders = [build, runtime.parent, Path(packed), Path(sys.prefix), Path(sys.base_prefix)]
        return guest.run(boot, pytest + sys.argv[1:], ROOT, env, folders)


if __name__ == "__main__":
    sys.exit(main())
