"""The configuration file, and --check-config, which binds nothing."""

import re
import subprocess
from pathlib import Path

import pytest
import shunter

from tests.support.certificates import Authority
from tests.support.daemon import Daemon
from tests.support.errors import fails

DOCS = Path(__file__).parents[2] / "docs"
SECRET = "a-secret-of-some-length"
CREDENTIAL = '[[credentials]]\ntenant = "default"\nroles = ["invoke"]\n'
TOKEN = f'{CREDENTIAL}token = "{SECRET}"\n'
TLS = 'tls-certificate = "ca/daemon.crt"\ntls-key = "ca/daemon.key"\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    Authority(folder / "ca").issue_for_loopback()
    return folder


@pytest.fixture
def check(folder):
    def check(text, *flags):
        """The complaint, or None."""
        (folder / "c.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        command = ["shunterd", "--check-config", "--config", folder / "c.toml", *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert result.returncode in (0, 1) and SECRET not in result.stderr
        return result.stderr if result.returncode else None

    return check


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("lease = 5\nlease = 6", "3: this is not TOML"),
        (f"{CREDENTIAL}token = {SECRET}", "5: this is not TOML"),
        ("\ncolour = 1", "3: colour: there is no such key here; expected one of devices"),
        (
            "memory_budget = 1",
            "2: memory_budget: there is no such key; did you mean memory-budget?",
        ),
        ("a." * 400_000 + "a = 1", "2: the line has 800005 bytes; the limit is 8192"),
        ("a." * 4000 + "a = 1", "2: a: there is no such key"),
        ("a = " + "[" * 1000, "2: this is not TOML"),
        ("config = 'other.toml'", "2: config: there is no such key"),
        (
            "insecure = 'true'",
            "2: insecure: expected true or false, but the value is of type string",
        ),
        ("lease = '60'", "2: lease: expected a number of seconds"),
        ("lease = 1", "2: lease: 1 is not a number from 2 to 86400"),
        ("lease = 2.5", "2: lease: expected a whole number"),
        ("watchdog = nan", "2: watchdog: nan is not a number from 0"),
        ("reserve = 1.5", "2: reserve: expected an integer"),
        ("memory-budget = -1", "2: memory-budget: it cannot be negative"),
        ("memory-budget = '1.5GiB'", "2: memory-budget: it must be a whole number"),
        ("memory-budget = 'GiB'", "2: memory-budget: it must be a whole number"),
        ("memory-budget = ' 010MB'", "2: memory-budget: it must be a whole number"),
        ("memory-budget = '010MB'", "2: memory-budget: it cannot start with a 0"),
        ("memory-budget = 1e9", "2: memory-budget: expected an integer, or a string such as"),
        ("memory-budget = 'lots'", "2: memory-budget: "),
        ("debug = 'all'", "2: debug: all not in {off,synchronous,nans}"),
        ("listen = 8001", "2: listen: expected a string"),
        ("listen = '8001'", '2: listen: "8001" is not HOST:PORT'),
        ("listen = ['127.0.0.1:1']", "2: listen: expected a string"),
        ("devices = []", "2: devices: it is empty"),
        ("devices = ['cpu', 'gpu']", '2: devices "gpu": expected cpu'),
        ("state-dir = '~/state'", "2: state-dir: ~ and variables are not expanded"),
        ("socket = '" + "x" * 120 + "'", "2: socket: cannot listen"),
        ("model-repository = 'absent'", "2: model-repository: "),
        ("load-model = 'm'", "2: load-model needs --model-control-mode explicit"),
        ("sandbox-read = ['absent']", "2: sandbox-read: cannot read"),
        ("tls-key = 'ca/daemon.key'", "2: tls-key: TLS needs both"),
        (TLS.replace("daemon.key", "ca.key"), "3: tls-key: "),
        (TLS.replace("daemon.crt", "daemon.key"), "2: tls-certificate: "),
        (TLS + "tls-client-ca = 'ca/ca.crt'", "4: tls-client-ca: with no [[credentials]]"),
        ("tenants = ['a']", "2: tenants: expected tables such as [tenants.NAME]"),
        ("[tenants.a]", "2: tenants.a: with no [[credentials]]"),
        ("[tenants.'a b']", "2: tenants.a b: a name has 1 to 63"),
        ("[tenants.a]\nweight = 0", "3: tenants.a.weight: 0 is not a number from 1"),
        ("[tenants.a]\nlease = 5", "3: tenants.a.lease: there is no such key here"),
        ("[tenants.a]\ndomain = 'x'", "3: tenants.a.domain: there is no [domains.x]"),
        ("[domains.'..']", "2: domains...: a name has"),
        ("[domains.x]", "2: domains.x: no tenant has this"),
        ("[domains.x]\n[tenants.default]\ndomain = 'x'", "4: tenants.default.domain: the default"),
        ("[credentials]\ntenant = 'a'", "2: credentials: expected one or more tables"),
        ("credentials = []", "2: credentials: expected one or more tables"),
        ("[[credentials]]\nuid = 0", "2: credentials: it needs both tenant and roles"),
        (CREDENTIAL, "2: credentials: it needs just one of"),
        (TOKEN + "uid = 0", "2: credentials: it needs just one of"),
        (TOKEN + TOKEN, "6: credentials: it has the same token, name or id as the one at line 2"),
        (TOKEN.replace("invoke", "root"), "4: credentials.roles: root not in"),
        (TOKEN.replace("default", "a"), "3: credentials.tenant: there is no [tenants.a]"),
        (TOKEN.replace(SECRET, f"{SECRET} x"), "5: credentials.token: the token must be"),
        (CREDENTIAL + "token = 'short'", "5: credentials.token: the token has 5 bytes"),
        (CREDENTIAL + "token-file = 'absent'", "5: credentials.token-file: "),
        (CREDENTIAL + "uid = -1", "5: credentials.uid: "),
        (CREDENTIAL + "certificate-name = 'a'", "5: credentials.certificate-name: it needs tls-"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named_with_its_line(check, text, complaint):
    assert f"c.toml:{complaint}" in check(f"version = 1\n{text}\n")


def test_the_version_is_checked_first(check):
    assert "c.toml:1: version: it is missing" in check("lease = 5")
    assert "c.toml:2: version: it is 2; this release reads 1" in check("a = 1\nversion = 2")


def test_a_file_from_windows_is_read_unless_it_is_utf16(check):
    text = f"version = 1\n{TOKEN}".replace("\n", "\r\n")
    assert check(text.encode("utf-8-sig")) is None
    assert "not TOML in UTF-8" in check(text.encode("utf-16"))


@pytest.mark.parametrize("key", ["listen", "http"])
def test_beyond_loopback_takes_credentials_and_tls_or_insecure(check, key):
    start = f"version = 1\n{key} = '0.0.0.0:1'\n"
    for partial in ("", TLS, TOKEN):
        assert f'c.toml:2: {key}: "0.0.0.0:1" is beyond loopback' in check(start + partial)
        assert check(start + partial, "--insecure") is None
    assert check(start + TLS + TOKEN) is None
    assert check(start, f"--{key}", "127.0.0.1:1") is None
    assert f"--{key}: " in check("version = 1", f"--{key}", "0.0.0.0:1")
    assert "beyond loopback" in check(start + "insecure = true", "--insecure=false")


def test_a_secret_that_workers_could_read_draws_a_warning(folder):
    (folder / "exposed.toml").write_text(f"version = 1\n{TLS}{TOKEN}")

    def exposed(readable):
        command = ["shunterd", "--check-config", "--config", "exposed.toml"]
        command += ["--sandbox-read", readable, "--state-dir", folder / "state"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        return {Path(path).name for path in re.findall(r'any module can read "(.*?)"', log)}

    assert exposed("ca/ca.crt") == set()
    assert exposed("ca") == {"daemon.key"}
    assert exposed(".") == {"daemon.key", "exposed.toml", "state"}


def test_every_flag_is_a_key_and_is_documented(check):
    flags = set(re.findall(r"^  --([a-z-]+)", subprocess.getoutput("shunterd --help"), re.M))
    keys = check("version = 1\nx = 1").split("expected one of ")[1].strip().split(", ")
    assert flags - {"version", "config", "check-config"} == set(keys)
    manual = (DOCS / "configuration.md").read_text()
    assert not [key for key in keys if f"`{key}`" not in manual]


def test_the_manuals_example_is_valid(check, folder):
    (example,) = re.findall(r"```toml\n(.*?)```", (DOCS / "configuration.md").read_text(), re.S)
    for name, source in (("server.crt", "daemon.crt"), ("server.key", "daemon.key")):
        (folder / name).write_text((folder / "ca" / source).read_text())
    (folder / "clients.crt").write_text((folder / "ca/ca.crt").read_text())
    (folder / "web.token").write_text(SECRET + "\n")
    (folder / "models").mkdir()
    assert check(example, "--state-dir", folder / "state") is None
    assert not (folder / "state").exists()


def test_the_file_takes_effect_and_flags_override_it(tmp_path):
    (tmp_path / "token").write_text(SECRET + "\n")
    config = "devices = ['cpu', 'cpu']\nmemory-budget = '8MiB'\nlog-format = 'json'\n"
    config += f"[tenants.default]\nmax-priority = 3\n{CREDENTIAL}token-file = 'token'\n"
    with (
        Daemon(tmp_path, ["--devices", "cpu@0"], config=config) as daemon,
        shunter.connect(daemon.address, token=SECRET) as client,
    ):
        assert len(client.devices()) == 1
        assert daemon.log.startswith("{")
        with fails("RESOURCE_EXHAUSTED", "budget"):
            client.buffer("cpu:0", 9 << 20)
        with fails("PERMISSION_DENIED", "limit of 3"):
            client.queue("cpu:0", 4)
