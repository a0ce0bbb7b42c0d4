"""Runs the real Triton, as the baseline of `./dev bench serving`.

$SHUNTER_TRITON_SERVER is a virtual environment that holds requirements/triton-server.txt. The
server in it has only the Python backend.
"""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import onnxruntime

from tests.support.daemon import START_SECONDS, STOP_SECONDS, eventually

IDENTITY = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [
            pb.InferenceResponse([pb.Tensor("y", request.inputs()[0].as_numpy())])
            for request in requests
        ]
"""

# The backend passes a batch as a list of requests, so joining them is up to the model.
ONNX_RUNTIME = """
import json

import numpy as np
import onnxruntime
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        settings = {key: value["string_value"] for key, value in config["parameters"].items()}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(settings["threads"])
        options.add_session_config_entry("session.intra_op.allow_spinning", settings["spin"])
        self.session = onnxruntime.InferenceSession(
            settings["path"], options, ["CPUExecutionProvider"]
        )
        self.inputs = [each["name"] for each in config["input"]]
        self.output = config["output"][0]["name"]

    def execute(self, requests):
        parts = {
            name: [pb.get_input_tensor_by_name(each, name).as_numpy() for each in requests]
            for name in self.inputs
        }
        (output,) = self.session.run(None, {n: np.concatenate(p) for n, p in parts.items()})
        ends = np.cumsum([len(part) for part in parts[self.inputs[0]]])
        return [
            pb.InferenceResponse([pb.Tensor(self.output, rows)])
            for rows in np.split(output, ends[:-1])
        ]
"""


def add_model(repository, name, source, config, **parameters):
    for key, value in parameters.items():
        config += f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
    repository.add(name, None, f'backend: "python"\n{config}', {"1/model.py": source})


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


class Triton(contextlib.AbstractContextManager):
    """On free loopback ports, with its log in `directory`. It starts at once."""

    def __init__(self, directory, repository):
        if "SHUNTER_TRITON_SERVER" not in os.environ:
            sys.exit("SHUNTER_TRITON_SERVER is not set; run this as ./dev bench serving")
        home = Path(os.environ["SHUNTER_TRITON_SERVER"])
        (packages,) = home.glob("lib/python*/site-packages")
        if not (packages / f"onnxruntime-{onnxruntime.__version__}.dist-info").exists():
            sys.exit(f"{home} lacks ONNX Runtime {onnxruntime.__version__}, which Shunter uses")

        # The backend looks beside itself for the stub, of which the wheel has one per Python.
        server, backend = packages / "pytriton/tritonserver", directory / "backends/python"
        shutil.copytree(server / "backends/python", backend)
        stubs = server / "python_backend_stubs" / packages.parent.name.removeprefix("python")
        shutil.copy(stubs / "triton_python_backend_stub", backend)

        grpc_port, http_port = _free_ports(2)
        self.address, self.http_address = f"127.0.0.1:{grpc_port}", f"127.0.0.1:{http_port}"
        command = [server / "bin/tritonserver", *repository.flags, "--allow-metrics=false"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc_port}"]
        command += ["--http-address=127.0.0.1", f"--http-port={http_port}"]
        command += [f"--backend-directory={backend.parent}", "--disable-auto-complete-config"]
        environment = os.environ | {
            "LD_LIBRARY_PATH": str(packages / "nvidia_pytriton.libs"),
            "PATH": f"{home / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(packages),
        }
        self._log = directory / "triton.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )
        try:
            eventually(self._is_ready, START_SECONDS)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self._process.terminate()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _is_ready(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"Triton exited:\n{self._log.read_text(errors='replace')}")
        connection = http.client.HTTPConnection(self.http_address)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request("GET", "/v2/health/ready")
            return connection.getresponse().status == 200
        return False
