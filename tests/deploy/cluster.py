"""A real API server, controllers, scheduler, kubelet and containerd, cut off from the machine.

It has no DNS and no kube-proxy, so clients take pods' addresses from the Services' endpoints.
"""

import json
import os
import secrets
import subprocess
from pathlib import Path

from tests.deploy.commands import attempt, run
from tests.deploy.engine import remove_cgroups
from tests.support.certificates import Authority
from tests.support.daemon import eventually

PAUSE = "localhost/pause:1"
PATIENCE = 180

_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
"""

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
}

_ADDRESSES = {"type": "host-local", "subnet": "10.88.0.0/24"}
_NETWORK = {
    "cniVersion": "0.4.0",
    "name": "pods",
    "plugins": [{"type": "bridge", "bridge": "pods", "ipam": _ADDRESSES}],
}


def _write_files(folder: Path) -> None:
    authority, token = Authority(folder / "tls"), secrets.token_hex(16)
    authority.issue_for_loopback()
    run("openssl", "genrsa", "-out", folder / "accounts.key")
    server = {"server": "https://127.0.0.1:6443"}
    server["certificate-authority"] = str(authority.certificate)
    access = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "cni").mkdir()
    for name, text in {
        "kubeconfig": json.dumps(access),
        "tokens.csv": f"{token},test,test,system:masters\n",
        "kubelet.json": json.dumps(_KUBELET),
        "containerd.toml": _CONTAINERD.format(pause=PAUSE, folder=folder),
        "cni/pods.conflist": json.dumps(_NETWORK),
    }.items():
        (folder / name).write_text(text)


def _has_cgroups() -> bool:
    return any(any(Path("/sys/fs/cgroup").glob(pattern)) for pattern in ("k8s.io", "*/k8s.io"))


class Cluster:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Namespaces do not part cgroups, and containerd's name for its own is fixed.
        assert not _has_cgroups(), "another containerd has, or has left, the cgroup k8s.io"
        _write_files(folder)
        apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        self._process = subprocess.Popen([*apart, Path(__file__).with_name("node.sh"), folder])

    def await_node(self, *image_archives: Path) -> None:
        def started() -> bool:
            assert self._process.poll() is None, f"the cluster has ended: see {self._folder}"
            return (self._folder / "started").exists()

        eventually(started, PATIENCE)
        pid = self._process.pid
        first = Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()
        self.inside = ["nsenter", "--target", first, "--net", "--mount", "--pid"]
        self.inside += [f"--wdns={os.getcwd()}", "env", f"KUBECONFIG={self._folder}/kubeconfig"]
        self.inside += [f"KUBECACHEDIR={self._folder}/cache"]
        for archive in image_archives:
            self.run("ctr", "--namespace=k8s.io", "images", "import", archive)
        self.wait("create", "node/node", "serviceaccount/default")
        self.wait("condition=Ready", "node/node")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

        def gone() -> bool:
            remove_cgroups("k8s.io")
            return not _has_cgroups()

        eventually(gone)

    def run(self, *command, **options) -> str:
        return run(*self.inside, *command, **options)

    def get(self, *what) -> dict:
        return json.loads(self.run("kubectl", "get", "--output=json", *what))

    def wait(self, condition: str, *objects: str) -> None:
        for each in objects:
            self.run("kubectl", "wait", f"--for={condition}", f"--timeout={PATIENCE}s", each)

    def ready_pods(self, service: str) -> dict[str, str]:
        """Their addresses by their names."""
        slices = self.get("endpointslices", f"--selector=kubernetes.io/service-name={service}")
        endpoints = [each for item in slices["items"] for each in item["endpoints"] or ()]
        ready = (each for each in endpoints if each["conditions"]["ready"])
        return {each["targetRef"]["name"]: each["addresses"][0] for each in ready}

    def describe(self) -> str:
        logs = [path.read_text()[-2000:] for path in self._folder.glob("pods/*/*/*.log")]
        return "\n".join([attempt(*self.inside, "kubectl", "events").stdout, *logs])
