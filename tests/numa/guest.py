"""Runs a command in an emulated machine of two NUMA nodes, with this one's programs.

The guest has no disk and no network device. It sees chosen folders of the host, read-only and at
their own paths, and needs no privileges there.
"""

import contextlib
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

# Each node's CPUs, which are a core each.
CPUS = ({0, 1}, {2, 3})
NODE_MEBIBYTES = 512
TIMEOUT_SECONDS = 1200
# Now and then the emulated kernel hangs before it runs anything.
BOOT_SECONDS, BOOT_ATTEMPTS = 45, 3

# Balancing would move misplaced pages to where they are used, and so hide them.
_KERNEL_FLAGS = "console=ttyS0 quiet panic=-1 numa_balancing=disable mitigations=off no_timer_check"


def run(
    boot: Path, command: Sequence[str], cwd: Path, env: Mapping[str, str], folders: Iterable[Path]
) -> int:
    """Returns the command's status, and prints its output. `boot` is from `packages.fetch`."""
    outermost = _outermost({Path("/usr"), cwd, *folders})
    shares = {f"share{number}": folder for number, folder in enumerate(outermost)}
    job = ["/busybox", "env", "-i", *(f"{name}={value}" for name, value in env.items()), *command]
    files = {
        "init": Path(__file__).with_name("init.sh").read_bytes(),
        "busybox": (boot / "busybox").read_bytes(),
        "drivers": None,
        **{f"drivers/{path.name}": path.read_bytes() for path in (boot / "drivers").iterdir()},
        "shares": "".join(f"{tag} {folder}\n" for tag, folder in shares.items()).encode(),
        "job": f"cd {shlex.quote(str(cwd))} && exec {shlex.join(job)}\n".encode(),
    }
    with tempfile.TemporaryDirectory(prefix="shunter-guest-") as temporary:
        Path(temporary, "initrd").write_bytes(_archive(files))
        try:
            _emulate(_qemu(boot / "vmlinuz", shares), Path(temporary))
        except subprocess.CalledProcessError as error:
            problem = f"QEMU ended with status {error.returncode}"
        except subprocess.TimeoutExpired as error:
            problem = f"the guest was stuck after {error.timeout:.0f} s"
        else:
            if status := Path(temporary, "status").read_text().strip():
                return int(status)
            problem = "the guest stopped before its command ended"
        if (console := Path(temporary, "console")).exists():
            print(console.read_text(errors="replace"), file=sys.stderr)
        sys.exit(problem)


def _emulate(command: Sequence[str], folder: Path) -> None:
    for _ in range(BOOT_ATTEMPTS):
        with subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL) as qemu:
            try:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    qemu.wait(BOOT_SECONDS)
                if qemu.poll() is None and b"booted" not in (folder / "console").read_bytes():
                    print("the guest has hung while booting", file=sys.stderr)
                    continue
                if qemu.wait(TIMEOUT_SECONDS) != 0:
                    raise subprocess.CalledProcessError(qemu.returncode, command)
                return
            finally:
                qemu.kill()
    raise subprocess.TimeoutExpired(command, BOOT_SECONDS)


def _outermost(folders: set[Path]) -> list[Path]:
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def _archive(files: Mapping[str, bytes | None]) -> bytes:
    """In cpio's "newc" format. `None` makes a folder."""
    archive = bytearray()
    for inode, (name, contents) in enumerate([*files.items(), ("TRAILER!!!", b"")], 1):
        mode, data = (0o040755, b"") if contents is None else (0o100755, contents)
        fields = (inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0)
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (header.encode(), data):
            archive += part + bytes(-len(part) % 4)
    return bytes(archive)


def _qemu(kernel: Path, shares: Mapping[str, Path]) -> list[str]:
    command = ["qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot"]
    # The oldest processor that NumPy accepts, since wider vectors are slow to emulate.
    command += ["-accel", "tcg,thread=single", "-cpu", "Nehalem", "-display", "none"]
    command += ["-smp", f"sockets={len(CPUS)},cores={len(CPUS[0])},threads=1"]
    command += ["-m", f"{len(CPUS) * NODE_MEBIBYTES}M"]
    for node, cpus in enumerate(CPUS):
        command += ["-object", f"memory-backend-ram,id=ram{node},size={NODE_MEBIBYTES}M"]
        command += ["-numa", f"node,nodeid={node},cpus={min(cpus)}-{max(cpus)},memdev=ram{node}"]
    for tag, folder in shares.items():
        path = str(folder).replace(",", ",,")
        options = "security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={path},mount_tag={tag},{options}"]
    command += ["-serial", "file:console", "-serial", "stdio", "-serial", "file:status"]
    return [*command, "-kernel", str(kernel), "-initrd", "initrd", "-append", _KERNEL_FLAGS]
