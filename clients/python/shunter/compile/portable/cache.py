"""Keeps what IREE has made, by the content of all that went into it."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

MAX_BYTES = 8 * 2**30

Files = dict[str, bytes]


def folder() -> Path | None:
    """None if there is to be no cache."""
    if (chosen := os.environ.get("SHUNTER_COMPILE_CACHE")) is not None:
        return Path(chosen) if chosen else None
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home) / "shunter/compile" if os.path.isabs(home) else None


def fetch(make: Callable[[], Files], *parts: bytes) -> Files:
    """What `make` gave for these parts before, or else gives now. A cache that is damaged, full or
    read-only only costs time."""
    if (root := folder()) is None:
        return make()
    digests = (hashlib.sha256(part).digest() for part in (_compiler(), *parts))
    path = root / f"{hashlib.sha256(b''.join(digests)).hexdigest()}.shunter-v1.zip"
    # Damage shows as one of many kinds of error, by where it is.
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
        if archive.comment == _listing(files):
            with contextlib.suppress(OSError):
                path.touch()
            return files
    files = make()
    with contextlib.suppress(OSError):
        _store(files, path)
        _trim(root)
    return files


@functools.cache
def _compiler() -> bytes:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    try:
        version = importlib.metadata.version("iree-base-compiler")
    except importlib.metadata.PackageNotFoundError:  # shunter.cubed keeps its kernels here too.
        version = ""
    return version.encode() + b"".join(path.read_bytes() for path in sources)


def _listing(files: Files) -> bytes:
    """ZIP checks each file's bytes, but not that all are there."""
    return hashlib.sha256("\0".join(files).encode()).hexdigest().encode()


def _store(files: Files, path: Path) -> None:
    # It holds code that will be run.
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        with zipfile.ZipFile(Path(name) / "entry", "w") as archive:
            archive.comment = _listing(files)
            for file, content in files.items():
                archive.writestr(file, content)
        os.replace(Path(name) / "entry", path)


def _trim(root: Path) -> None:
    """Removes the entries that were used longest ago."""
    entries = [(path.stat(), path) for path in root.glob("*.shunter-v1.zip")]
    total = 0
    for about, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += about.st_size
        if total > MAX_BYTES:
            path.unlink()
