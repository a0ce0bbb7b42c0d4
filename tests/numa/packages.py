"""Takes the guest's kernel, drivers and BusyBox out of apt's packages, and installs none."""

import lzma
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# What mounting the host's folders takes. Debian's smaller cloud kernel has no 9p.
DRIVERS = ("virtio_pci", "9pnet_virtio", "9p")


def fetch(directory: Path) -> None:
    """Makes `directory`, with `vmlinuz`, `busybox` and `drivers/`, unless it is there."""
    if directory.exists():
        return
    packages = ["busybox-static", *_kernel_packages()]
    print("== unpacking", *packages, file=sys.stderr)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary:
        tree, kept = Path(temporary, "tree"), Path(temporary, "kept")
        _apt("apt-get", "download", *packages, cwd=temporary)
        for archive in Path(temporary).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, tree], check=True)
        (kept / "drivers").mkdir(parents=True)
        shutil.copy(next(tree.glob("boot/vmlinuz-*")), kept / "vmlinuz")
        shutil.copy(next(tree.glob("**/bin/busybox")), kept / "busybox")
        for number, (name, code) in enumerate(_drivers_in_loading_order(tree).items()):
            (kept / "drivers" / f"{number:02}-{name}.ko").write_bytes(code)
        kept.rename(directory)


def _apt(*command: str, cwd: str | None = None) -> str:
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{result.stderr}`{' '.join(command)}` failed; `apt-get update` may help")
    return result.stdout


def _kernel_packages() -> list[str]:
    """The current kernel's, whose names hold its version. Ubuntu packs the drivers apart."""
    release = platform.freedesktop_os_release()
    ubuntu = "ubuntu" in f"{release['ID']} {release.get('ID_LIKE', '')}"
    packages = ["linux-image-virtual" if ubuntu else "linux-image-amd64"]
    for package in packages:
        fields = _apt("apt-cache", "show", "--no-all-versions", package)
        depends = "".join(re.findall(r"^Depends:.*", fields, re.MULTILINE))
        packages += re.findall(r"linux-(?:image|modules)-\d[^\s,]*", depends)
    return packages[1:]


def _drivers_in_loading_order(tree: Path) -> dict[str, bytes]:
    files = {path.name.split(".")[0]: path for path in tree.rglob("*.ko*")}
    built_in = next(tree.rglob("modules.builtin")).read_text()
    drivers: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in drivers or f"/{name}.ko" in built_in:
            return
        code = _decompress(files[name])
        for depends in re.findall(rb"\0depends=([^\0]+)", code):
            for other in depends.decode().split(","):
                add(other)
        drivers[name] = code

    for name in DRIVERS:
        add(name)
    return drivers


def _decompress(path: Path) -> bytes:
    if path.suffix == ".zst":
        return subprocess.check_output(["zstd", "--decompress", "--stdout", path])
    return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
