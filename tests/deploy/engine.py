"""podman and buildah, with a store of their own and no registry."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.deploy.commands import ROOT, attempt, run

BASE = "localhost/base"
LOCKED_DOWN = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=all"]
LOCKED_DOWN += ["--security-opt=no-new-privileges"]


def remove_cgroups(name: str) -> None:
    """Removes the empty groups that a runtime has left under `name`."""
    for top in (Path("/sys/fs/cgroup", name), *Path("/sys/fs/cgroup").glob(f"*/{name}")):
        for folder, _, _ in os.walk(top, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _debian_files() -> Path:
    """A tar file that stands in for debian:12-slim, and trusts this machine's package mirrors."""
    archive = ROOT / "build/debian-12.tar"
    if archive.exists():
        return archive
    with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
        tree = Path(folder, "tree")
        run("debootstrap", "--variant=minbase", "bookworm", tree)
        unwanted = ["usr/share/doc", "usr/share/info", "usr/share/locale", "usr/share/man"]
        rules = [f"path-exclude /{path}/*" for path in unwanted]
        rules += ["path-include /usr/share/doc/*/copyright", "force-unsafe-io", ""]
        (tree / "etc/dpkg/dpkg.cfg.d/slim").write_text("\n".join(rules))
        for path in (*unwanted, "var/cache/apt", "var/lib/apt/lists"):
            shutil.rmtree(tree / path)
            (tree / path).mkdir()
        listed = tree / "etc/apt/sources.list"
        mirror = listed.read_text().split()[1]
        with listed.open("a") as sources:
            sources.write(f"deb {mirror}-security bookworm-security main\n")
        for path in ("usr/local/share/ca-certificates", "etc/apt/apt.conf.d"):
            for file in Path("/", path).glob("*"):
                if file.suffix == ".crt" or (file.is_file() and "Acquire::" in file.read_text()):
                    (tree / path).mkdir(parents=True, exist_ok=True)
                    shutil.copy(file, tree / path)
        run("tar", "-C", tree, "-cf", Path(folder, "tar"), ".")
        Path(folder, "tar").rename(archive)
    return archive


class Engine:
    def __init__(self, store: Path) -> None:
        self._group = f"shunter-test-{os.getpid()}"
        # Its path has a limit of 50 characters.
        self._state = Path(tempfile.mkdtemp(prefix="shunter-"))
        self._store = store
        driver = "overlay" if "overlay" in Path("/proc/filesystems").read_text() else "vfs"
        place = ["--root", store, "--runroot", self._state, "--storage-driver", driver]
        self._buildah = ["buildah", *place]
        self.podman = ["podman", *place, "--runtime=runc", "--cgroup-manager=cgroupfs"]
        self.podman += ["--events-backend=none", "--tmpdir", self._state / "podman"]
        if attempt(*self._buildah, "inspect", "--type=image", BASE).returncode != 0:
            container = run(*self._buildah, "from", "scratch").strip()
            run(*self._buildah, "add", container, _debian_files(), "/")
            path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
            run(*self._buildah, "config", "--env", path, container)
            run(*self._buildah, "commit", "--rm", "--format=docker", container, BASE)

    def close(self) -> None:
        attempt(*self.podman, "rm", "--all", "--force", "--time=0")
        attempt(*self.podman, "volume", "rm", "--all")
        attempt("umount", self._store / "overlay")
        remove_cgroups(self._group)
        shutil.rmtree(self._state)
        # podman's own record, which names that folder.
        shutil.rmtree(self._store / "libpod", ignore_errors=True)

    def build(self, tag: str, context: Path, *options) -> str:
        flags = ["--isolation=chroot", "--pull-never", "--layers", "--format=docker"]
        run(*self._buildah, "bud", *flags, "--tag", tag, *options, context, timeout=3000)
        return tag

    def build_target(self, target: str) -> str:
        """One of the project's Dockerfile. ccache checks its own entries, so it can be shared."""
        cache = run("ccache", "--get-config", "cache_dir").strip()
        options = ["-f", ROOT / "deploy/container/Dockerfile", "--target", target]
        options += ["--build-arg", f"BASE={BASE}", "--volume", f"{cache}:/root/.cache/ccache"]
        return self.build(f"localhost/shunter:0.1.0-{target}", ROOT, *options)

    def megabytes(self, image: str) -> float:
        return int(run(*self.podman, "image", "inspect", "--format={{.Size}}", image)) / 1e6

    def run_command(self, *arguments) -> list:
        """The command that runs a container with no network."""
        limits = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
        flags = ["--pull=never", "--network=none", f"--cgroup-parent=/{self._group}", *limits]
        return [*self.podman, "run", *flags, *arguments]

    @contextlib.contextmanager
    def started(self, *arguments) -> Iterator[str]:
        container = run(*self.run_command("--detach", *arguments)).strip()
        try:
            yield container
        finally:
            logs = attempt(*self.podman, "logs", container)
            print(logs.stdout, logs.stderr)
            run(*self.podman, "rm", "--force", "--volumes", "--time=0", container)
