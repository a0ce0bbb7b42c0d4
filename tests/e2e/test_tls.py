"""TLS and mutual TLS, on gRPC and HTTP."""

import contextlib
import http.client
import shutil
import socket
import ssl
import subprocess

import numpy as np
import pytest
import shunter
import tritonclient.grpc
import tritonclient.http

from tests.support.certificates import Authority
from tests.support.daemon import Daemon
from tests.support.errors import fails
from tests.support.kserve import CHANNEL_OPTIONS, call

# Larger than a TLS record, and than a socket's buffer.
X = np.arange(2_000_000, dtype=np.float32)
TOKEN = Daemon.token("alice")
NAMES = ("plain", "worker.example", "spiffe://example/worker")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "authority")


@pytest.fixture(scope="module")
def other_authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "other")


def install(folder, pair=None, client_ca=None):
    for source, name in zip(
        (*(pair or (None, None)), client_ca), ("crt", "key", "ca"), strict=True
    ):
        if source:
            shutil.copy(source, folder / f"tls.{name}")


def start(folder, authority):
    install(folder, authority.issue_for_loopback(), authority.certificate)
    config = 'tls-certificate = "tls.crt"\ntls-key = "tls.key"\ntls-client-ca = "tls.ca"\n'
    for name in NAMES:
        config += f'[[credentials]]\ntenant="alice"\nroles=["invoke"]\ncertificate-name="{name}"\n'
    flags = ["--devices", "cpu"]
    return Daemon(folder, flags, tenants={"alice": {}}, config=config, ca=authority.certificate)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, authority, sample_module):
    with start(tmp_path_factory.mktemp("daemon"), authority) as daemon:
        with shunter.connect(daemon.address, token=TOKEN, ca=authority.certificate) as client:
            client.load(sample_module, name="sample")
        yield daemon


def test_it_serves_with_no_authority_for_clients(tmp_path, authority):
    pair = authority.issue_for_loopback()
    flags = ["--tls-certificate", str(pair.certificate), "--tls-key", str(pair.key)]
    with (
        Daemon(tmp_path, flags, devices="cpu") as daemon,
        shunter.connect(daemon.address, ca=authority.certificate) as client,
    ):
        assert client.devices()


def over_http(daemon, authority, pair=None, path="/v2"):
    """The status, or None if the handshake fails."""
    context = ssl.create_default_context(cafile=authority.certificate)
    if pair:
        context.load_cert_chain(*pair)
    connection = http.client.HTTPSConnection(daemon.http_address, context=context)
    with contextlib.closing(connection), contextlib.suppress(OSError):
        connection.request("GET", path)
        return connection.getresponse().status
    return None


def over_grpc(daemon, authority, pair=None):
    options = pair._asdict() if pair else {}
    try:
        shunter.connect(daemon.address, ca=authority.certificate, **options).close()
    except shunter.Error as error:
        return error.code.name
    return "OK"


def outcomes(*arguments):
    return over_grpc(*arguments), over_http(*arguments)


ADMITTED, UNKNOWN, NO_HANDSHAKE = ("OK", 200), ("UNAUTHENTICATED", 401), ("UNAVAILABLE", None)


@pytest.mark.parametrize(
    ("name", "alternatives", "expected"),
    [
        ("plain", "", ADMITTED),
        ("plain", "IP:127.0.0.1", ADMITTED),
        ("a", "DNS:first.example,DNS:worker.example", ADMITTED),
        ("b", "URI:spiffe://example/worker", ADMITTED),
        ("plain", "DNS:first.example", UNKNOWN),
        ("stranger", "", UNKNOWN),
    ],
)
def test_a_certificate_is_known_by_its_names(daemon, authority, name, alternatives, expected):
    assert outcomes(daemon, authority, authority.issue(name, alternatives)) == expected


def test_a_certificate_from_another_authority_is_worth_nothing(daemon, authority, other_authority):
    assert outcomes(daemon, authority, other_authority.issue("plain")) == NO_HANDSHAKE


def test_without_a_certificate_only_health_is_open(daemon, authority):
    assert outcomes(daemon, authority) == UNKNOWN
    assert over_http(daemon, authority, path="/readyz") == 200


def test_a_certificate_has_only_its_roles(daemon, authority):
    assert over_http(daemon, authority, authority.issue("plain"), "/metrics") == 403


def test_nothing_is_served_without_tls(daemon):
    with fails("UNAVAILABLE", "TLS"):
        shunter.connect(daemon.address, token=TOKEN)
    connection = http.client.HTTPConnection(daemon.http_address)
    with contextlib.closing(connection), pytest.raises((OSError, http.client.HTTPException)):
        connection.request("GET", "/healthz")
        connection.getresponse()


def test_a_stalled_handshake_holds_nobody_up(tmp_path, authority):
    with start(tmp_path, authority) as daemon:
        host, port = daemon.http_address.rsplit(":", 1)
        with socket.create_connection((host, int(port))) as stalled:
            stalled.sendall(b"\x16\x03\x01")
            assert daemon.get("/readyz")[0] == 200
            daemon.stop()


@pytest.mark.parametrize("transport", ["grpc", "local"])
def test_clients_take_their_files_from_the_environment(daemon, authority, monkeypatch, transport):
    pair = authority.issue("plain")
    monkeypatch.setenv("SHUNTER_TRANSPORT", transport)
    monkeypatch.setenv("SHUNTER_CA", str(authority.certificate))
    monkeypatch.setenv("SHUNTER_CERTIFICATE", str(pair.certificate))
    monkeypatch.setenv("SHUNTER_KEY", str(pair.key))
    with shunter.connect(daemon.address) as client:
        assert client.local == (transport == "local")
        np.testing.assert_array_equal(client.model("sample")(X), 2 * X)
    with shunter.connect(daemon.unix_address, token=TOKEN) as client:
        assert client.devices()


def test_the_program_takes_its_files_as_flags(daemon, authority):
    certificate, key = authority.issue("plain")
    flags = ["--ca", authority.certificate, "--certificate", certificate, "--key", key]
    assert b"sample" in subprocess.check_output(
        ["shunter", "--address", daemon.address, *flags, "list"]
    )


def test_a_client_says_which_file_is_wrong(daemon, authority):
    certificate, key = authority.issue("plain")
    with fails("NOT_FOUND", "the CA"):
        shunter.connect(daemon.address, ca=key.with_name("absent"))
    with fails("INVALID_ARGUMENT", "plain.key", "the CA"):
        shunter.connect(daemon.address, ca=key)
    with fails("INVALID_ARGUMENT", "a certificate and its key"):
        shunter.connect(daemon.address, ca=authority.certificate, certificate=certificate)


def test_tritons_clients_use_tls_and_a_token(daemon, authority):
    ca, headers = str(authority.certificate), {"authorization": f"Bearer {TOKEN}"}
    by_grpc = tritonclient.grpc.InferenceServerClient(
        daemon.address, ssl=True, root_certificates=ca, channel_args=CHANNEL_OPTIONS
    )
    by_http = tritonclient.http.InferenceServerClient(
        daemon.http_address.replace("127.0.0.1", "localhost"),
        ssl=True,
        ssl_context_factory=lambda *_, **__: ssl.create_default_context(cafile=ca),
    )
    for client in (by_grpc, by_http):
        with client:
            for _ in range(2):
                np.testing.assert_array_equal(call(client, "sample", X, headers=headers), 2 * X)


def test_new_files_are_taken_up_and_bad_ones_are_not(tmp_path, authority, other_authority):
    ours, theirs = authority.issue("plain"), other_authority.issue("plain")
    with (
        start(tmp_path, authority) as daemon,
        shunter.connect(daemon.address, token=TOKEN, ca=authority.certificate) as earlier,
    ):
        next_pair = other_authority.issue_for_loopback()
        shutil.copy(next_pair.certificate, tmp_path / "tls.crt")
        assert outcomes(daemon, authority, ours) == ADMITTED
        assert daemon.log.count("is not the certificate's key") == 1

        install(tmp_path, next_pair)
        assert outcomes(daemon, authority, ours) == NO_HANDSHAKE
        assert outcomes(daemon, other_authority, ours) == ADMITTED

        install(tmp_path, client_ca=other_authority.certificate)
        assert outcomes(daemon, other_authority, ours) == NO_HANDSHAKE
        assert outcomes(daemon, other_authority, theirs) == ADMITTED

        (tmp_path / "tls.crt").write_text(next_pair.certificate.read_text()[:200])
        assert outcomes(daemon, other_authority, theirs) == ADMITTED
        (tmp_path / "tls.crt").unlink()
        assert outcomes(daemon, other_authority, theirs) == ADMITTED
        assert daemon.log.count("keeping the TLS files") == 3
        assert earlier.devices()
