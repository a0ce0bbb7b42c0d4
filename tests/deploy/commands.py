"""Runs programs as a user would, who has no checkout."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/shunter"
AGREES = "every prediction agrees with scikit-learn's"


def attempt(*command, timeout=1500, **options) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)


def run(*command, **options) -> str:
    done = attempt(*command, **options)
    assert done.returncode == 0, f"{done.args}:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def outside(*folders: Path) -> dict[str, str]:
    """The environment less all that ./dev has set, with `folders` on PATH."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SHUNTER_", "PYTHON")) and name != "LD_LIBRARY_PATH"
    }
    return kept | {"PATH": os.pathsep.join([*map(str, folders), "/usr/bin", "/bin"])}


def package(suffix: str) -> Path:
    """What `./dev package` has made."""
    (path,) = (ROOT / "build/packages").glob(f"*{suffix}")
    return path


def install_with_pip(folder: Path, requirement: str) -> Path:
    """Makes a virtual environment, and gives its bin folder."""
    run("/usr/bin/python3", "-m", "venv", folder, env=outside())
    run(folder / "bin/pip", "install", "--no-compile", requirement, env=outside(), cwd=folder)
    return folder / "bin"


def run_example(programs: Path) -> str:
    command = [programs / "python", "-m", "shunter.examples.digits.run"]
    return run(*command, env=outside(programs), cwd=programs.parent)
