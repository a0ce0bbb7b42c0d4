"""Who may call what: tokens, peer credentials, roles, and what tenants keep to themselves."""

import contextlib
import os
import re
import socket
import stat
import subprocess
import uuid
from pathlib import Path

import grpc
import numpy as np
import pytest
import shunter
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.serving.stateful import pack_digits
from tests.support.daemon import Daemon, eventually
from tests.support.errors import fails
from tests.support.kserve import grpc_client, infer, rejected
from tests.support.wire import Wire, refused

X = np.arange(4, dtype=np.float32)
ROLES = ("invoke", "load", "admin")
API = Path(__file__).parents[2] / "server" / "api"

# What each call needs. The tests fail until a new one has been put here.
RPCS = {
    "nothing": "Check Watch ServerLive ServerReady",
    "any": """ListDevices GetModule ListModules ServerMetadata ModelReady ModelMetadata ModelConfig
        ModelStatistics RepositoryIndex ServerReflectionInfo""",
    "invoke": """Invoke Resolve OpenSession CreateBuffer Upload Download TrustBuffer CreateTimeline
        SignalTimeline WaitTimeline CreateQueue Submit Grant Accept Release ExplainWait ModelInfer
        ModelStreamInfer SystemSharedMemoryStatus SystemSharedMemoryRegister
        SystemSharedMemoryUnregister CudaSharedMemoryStatus CudaSharedMemoryRegister
        CudaSharedMemoryUnregister""",
    "load": "LoadModule UnloadModule RepositoryModelLoad RepositoryModelUnload",
    "admin": "Trace GetOverview TraceSetting LogSettings",
}
ROUTES = {
    "nothing": r"/healthz|/readyz|/status(\.css|\.js)?|/v2/health/(live|ready)",
    "any": r"/v2|/v2/repository/index|/v2/models/stats"
    r"|/v2/models/NAME(/versions/VERSION)?(/ready|/config|/stats)?",
    "invoke": r"/v2/models/NAME(/versions/VERSION)?/infer"
    r"|/v2/(system|cuda)sharedmemory(/region/NAME)?/(status|register|unregister)",
    "load": r"/v2/repository/models/NAME/(load|unload)",
    "admin": r"/metrics|/status\.json|/v2/logging|/v2(/models/NAME)?/trace/setting",
}


def credential(tenant, roles, proof):
    return f'[[credentials]]\ntenant = "{tenant}"\nroles = {list(roles)}\n{proof}\n'


def token_for(role):
    return f"a-token-that-can-only-{role}"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    config = "".join(credential("alice", [role], f'token = "{token_for(role)}"') for role in ROLES)
    flags = ["--devices", "cpu", "--allow-system-shared-memory", "--log-level", "debug"]
    tenants = {"alice": {}, "bob": {"max-priority": 5}}
    with Daemon(tmp_path_factory.mktemp("access"), flags, tenants=tenants, config=config) as daemon:
        yield daemon
    assert "token-that" not in daemon.log and "secret-token" not in daemon.log


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def expected_refusals(need):
    """Each token, or None, and how it is turned away, if it is."""
    for stranger in (None, "a-token-that-nobody-was-given"):
        yield stranger, None if need == "nothing" else "UNAUTHENTICATED"
    for role in ROLES:
        yield token_for(role), None if need in ("nothing", "any", role) else "PERMISSION_DENIED"


def list_rpcs(wire):
    stub = reflection_pb2_grpc.ServerReflectionStub(wire.channel)
    (answer,) = stub.ServerReflectionInfo(
        iter([reflection_pb2.ServerReflectionRequest(list_services="")])
    )
    for service in answer.list_services_response.service:
        if service.name == "grpc.health.v1.Health":
            yield from ((service.name, name) for name in ("Check", "Watch"))
        else:
            methods = wire.pool.FindServiceByName(service.name).methods
            yield from ((service.name, method.name) for method in methods)


@pytest.mark.parametrize("route", ["address", "unix_address"])
def test_every_rpc_asks_for_its_role(daemon, route):
    needs = {name: need for need, names in RPCS.items() for name in names.split()}
    rpcs = list(list_rpcs(Wire(daemon.address, daemon.token("alice"))))
    assert sorted(name for _, name in rpcs) == sorted(needs)
    with grpc.insecure_channel(getattr(daemon, route), [("grpc.enable_http_proxy", 0)]) as channel:
        for service, name in rpcs:
            for token, expected in expected_refusals(needs[name]):
                metadata = list(bearer(token).items()) if token else []
                call = channel.stream_stream(f"/{service}/{name}")(iter([b""]), 60, metadata)
                try:
                    next(call, None)
                    # These go on until they are cancelled.
                    if name in ("OpenSession", "Watch"):
                        call.cancel()
                    list(call)
                except grpc.RpcError:
                    pass
                code = call.code().name
                refusal = code if code in ("UNAUTHENTICATED", "PERMISSION_DENIED") else None
                assert refusal == expected, (name, token, call.details())


def test_every_route_asks_for_its_role(daemon):
    tables = (API / "http_server.cc").read_text() + (API / "kserve/rest_routes.cc").read_text()
    routes = re.findall(r'\{"([A-Z, ]+)",\s+"(/[^"]*)",', tables)
    assert len(routes) >= 33
    for methods, path in routes:
        (need,) = (need for need, pattern in ROUTES.items() if re.fullmatch(pattern, path))
        for method in methods.split(", "):
            for token, expected in expected_refusals(need):
                status, body = daemon.request(method, path, token)
                refusal = {401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}.get(status)
                assert refusal == expected, (method, path, token, body)


@pytest.mark.parametrize("path", ["/", "/metrics/", "//metrics", "/healthz/../metrics", "/v2/"])
def test_any_other_path_needs_credentials(daemon, path):
    assert daemon.request("GET", path)[0] == 401


def test_reflection_tells_a_stranger_nothing(daemon):
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        answers = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        )
        answer = next(answers)
        assert [field.name for field, _ in answer.ListFields()] == ["error_response"]
        with refused("UNAUTHENTICATED", "needs a bearer token"):
            next(answers)


@pytest.mark.parametrize("transport", ["grpc", "local"])
def test_clients_take_a_token(daemon, sample_module, monkeypatch, transport):
    monkeypatch.setenv("SHUNTER_TRANSPORT", transport)
    with fails("UNAUTHENTICATED", "needs a bearer token"):
        shunter.connect(daemon.address)
    with shunter.connect(daemon.address, token=token_for("load")) as loader:
        loader.load(sample_module, name="sample")
    monkeypatch.setenv("SHUNTER_TOKEN", token_for("invoke"))
    with shunter.connect(daemon.address) as client:
        assert client.local == (transport == "local")
        np.testing.assert_array_equal(client.model("sample")(X), 2 * X)
        tensor = client.upload("cpu:0", X)
        client.queue("cpu:0").fill(tensor.buffer, 0).wait()
        assert not tensor.numpy().any()
        with fails("PERMISSION_DENIED", "needs the role load", '"alice"'):
            client.load(sample_module)


def test_the_program_takes_a_token_from_a_file(daemon, tmp_path):
    (tmp_path / "token").write_text(token_for("admin") + "\r\n")
    command = ["shunter", "--address", daemon.address, "devices"]
    stranger = subprocess.run(command, capture_output=True, text=True)
    assert stranger.returncode == 1 and "UNAUTHENTICATED" in stranger.stderr
    assert (
        "cpu:0" in subprocess.check_output([*command, "--token-file", tmp_path / "token"]).decode()
    )


def test_a_token_that_no_header_can_hold_is_refused(daemon):
    with fails("INVALID_ARGUMENT", "printable ASCII"):
        shunter.connect(daemon.address, token="two\nlines")


def test_a_session_serves_only_its_tenant(daemon):
    alice, bob = (Wire(daemon.address, daemon.token(name)) for name in ("alice", "bob"))
    with alice.session() as session:
        alice.call("CreateTimeline", session=session)
        names = [
            name for name, one in bob.methods.items() if "session" in one.input_type.fields_by_name
        ]
        assert len(names) >= 15
        for name in names:
            with refused("PERMISSION_DENIED", "another tenant"):
                bob.call(name, session=session)


def test_a_tenants_limit_on_priority_holds_for_queues_and_calls(daemon, sample_module):
    with shunter.connect(daemon.address, token=daemon.token("bob")) as client:
        client.load(sample_module, name="sample")
        client.queue("cpu:0", 5)
        with fails("PERMISSION_DENIED", '"bob"', "limit of 5"):
            client.queue("cpu:0", 6)
    with refused("PERMISSION_DENIED", "limit of 5"):
        Wire(daemon.address, daemon.token("bob")).call("Invoke", module="sample", priority=6)


def test_tenants_have_sequences_of_their_own(daemon, tmp_path):
    with shunter.connect(daemon.address, token=daemon.token("alice")) as client:
        client.load(pack_digits(tmp_path), name="digits")

    def append(tenant, digit, **options):
        inputs, headers = {"x": np.array([digit])}, bearer(daemon.token(tenant))
        answer = infer(triton, "digits", inputs, sequence_id=7, headers=headers, **options)
        return answer.as_numpy("y").item()

    with grpc_client(daemon) as triton:
        assert append("alice", 1, sequence_start=True) == 1
        with rejected("has no sequence 7"):
            append("bob", 2)
        assert append("bob", 3, sequence_start=True) == 3
        assert append("alice", 4) == 14


def test_tenants_have_regions_of_their_own(daemon):
    alice, bob = (bearer(daemon.token(name)) for name in ("alice", "bob"))
    memory = Path("/dev/shm") / f"shunter-test-{uuid.uuid4()}"
    memory.write_bytes(bytes(16))
    try:
        with grpc_client(daemon) as triton:
            triton.register_system_shared_memory("mine", f"/{memory.name}", 16, headers=alice)
            with rejected("is not registered"):
                triton.get_system_shared_memory_status("mine", headers=bob)
            triton.unregister_system_shared_memory(headers=bob)
            assert list(triton.get_system_shared_memory_status(headers=alice).regions) == ["mine"]
    finally:
        memory.unlink()


def test_a_user_with_no_credential_is_refused_on_the_socket(daemon):
    with fails("UNAUTHENTICATED", "uid or gid"):
        shunter.connect(daemon.unix_address)


@pytest.mark.parametrize("proof", [f"uid = {os.geteuid()}", f"gid = {os.getegid()}"])
def test_the_socket_knows_its_peers(tmp_path, sample_module, proof):
    config = credential("alice", ["admin"], f"uid = {os.geteuid() + 1}")
    config += credential("bob", ["invoke"], proof)
    tenants = {"alice": {}, "bob": {}}
    with Daemon(tmp_path, ["--devices", "cpu"], tenants=tenants, config=config) as daemon:
        assert stat.S_IMODE(daemon.socket_path.stat().st_mode) == 0o666
        with shunter.connect(daemon.unix_address, token=daemon.token("alice")) as client:
            client.load(sample_module, name="sample")
        with shunter.connect(daemon.unix_address) as client:
            assert client.local
            np.testing.assert_array_equal(client.model("sample")(X), 2 * X)
            with fails("PERMISSION_DENIED", '"bob"'):
                client.unload("sample")
        with fails("UNAUTHENTICATED", "not one that this daemon knows"):
            shunter.connect(daemon.unix_address, token="a-token-that-nobody-was-given")
        with fails("UNAUTHENTICATED"):
            shunter.connect(daemon.address)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as other users")
def test_a_connection_is_not_taken_for_an_earlier_users(tmp_path):
    config = credential("alice", ["admin"], "uid = 60001") + credential(
        "bob", ["admin"], "uid = 60002"
    )
    outcomes = {
        60001: ("PERMISSION_DENIED", '"alice"'),
        60002: ("PERMISSION_DENIED", '"bob"'),
        60003: ("UNAUTHENTICATED", "uid or gid"),
    }
    tenants = {"alice": {}, "bob": {}}
    with Daemon(tmp_path, ["--devices", "cpu"], tenants=tenants, config=config) as daemon:
        daemon.socket_path.parent.chmod(0o711)
        for user in [*outcomes] * 10:
            with fails(*outcomes[user]):
                os.seteuid(user)
                try:
                    with shunter.connect(daemon.unix_address) as client:
                        client.unload("absent")
                finally:
                    os.seteuid(0)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as other users")
@pytest.mark.parametrize("user", [60001, 60003], ids=["known", "stranger"])
def test_a_burst_of_connections_leaves_no_other_user_shut_out(tmp_path, user):
    config = credential("alice", ["invoke"], "uid = 60001") + credential(
        "bob", ["invoke"], "uid = 0"
    )
    options = {"tenants": {"alice": {}, "bob": {}}, "launcher": ["prlimit", "--nofile=200:200"]}
    with Daemon(tmp_path, ["--devices", "cpu"], config=config, **options) as daemon:
        daemon.socket_path.parent.chmod(0o711)
        with contextlib.ExitStack() as stack:
            os.seteuid(user)
            try:
                for _ in range(220):
                    stack.enter_context(socket.socket(socket.AF_UNIX)).connect(
                        str(daemon.socket_path)
                    )
            finally:
                os.seteuid(0)
            eventually(lambda: f"hanging up on uid {user}" in daemon.log)
        eventually(lambda: len(os.listdir(f"/proc/{daemon.pid}/fd")) < 60)
        with shunter.connect(daemon.unix_address) as client:
            assert client.devices()
