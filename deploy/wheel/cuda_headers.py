"""Prints the folders of the CUDA headers that pip has installed, if any, with | between them."""

import sys
from pathlib import Path

for packages in sys.path:
    folders = [Path(packages, "nvidia", name, "include") for name in ("cu13", "cudnn")]
    if all(folder.is_dir() for folder in folders):
        print(*folders, sep="|")
        break
