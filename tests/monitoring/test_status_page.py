"""The status page, in a real browser."""

import contextlib
import re

import pytest

from tests.monitoring.browser import Browser
from tests.monitoring.scrapes import HOSTILE
from tests.monitoring.traffic import connect, loaded_daemon, named_session
from tests.support.daemon import Daemon, eventually


@pytest.fixture(scope="module")
def shared_browser(tmp_path_factory):
    with contextlib.closing(Browser(tmp_path_factory.mktemp("browser"))) as browser:
        yield browser


@pytest.fixture
def browser(shared_browser):
    yield shared_browser
    assert not shared_browser.heard("Runtime.exceptionThrown")
    # A refusal or an absent daemon is logged as the network's. A breach of the policy is not.
    sources = {each["entry"]["source"] for each in shared_browser.heard("Log.entryAdded")}
    assert sources <= {"network", "recommendation"}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, sample_module):
    with loaded_daemon(tmp_path_factory.mktemp("loaded"), sample_module, HOSTILE) as daemon:
        yield daemon


def sign_in(browser, daemon, token, **size):
    browser.open(f"http://{daemon.http_address}/status", **size)
    browser.await_text("#sign-in", "admin")
    browser.enter(token)


def test_it_draws_live_charts_and_tables_from_the_daemon_alone(browser, daemon):
    sign_in(browser, daemon, daemon.token("web"))

    def points():
        lines = browser.read("#charts section:first-child .series-0[d]", "each.getAttribute('d')")
        return re.findall(r"[ML]([\d.]+),([\d.]+)", "".join(lines))

    eventually(lambda: len(points()) >= 3)
    # Work is being done, so the line is off the floor.
    assert all(float(y) < 99 for _, y in points())
    assert browser.read("#charts h2") == ["Work per second", "Mean time", "Busy", "Memory"]
    assert browser.read("#devices td:first-child")[0] == "cpu:0"
    assert sorted(browser.read("#tenants td:first-child")) == ["batch", "web"]
    rows = {row.split("\t")[0]: row.split("\t") for row in browser.read("#models tbody tr")}
    assert rows["sample"][2] != "0" and rows["sample"][3] == "0" and rows["lookup"][3] != "0"
    browser.await_text("#clients tr", "\tbatch\tlocal")
    browser.await_text("#queues tr", "cpu:0\t7\t1\twaiting")
    urls = [each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")]
    assert all(url.startswith((f"http://{daemon.http_address}/status", "data:")) for url in urls)
    assert not any(daemon.token("web") in url for url in urls)


def test_hostile_names_stay_text(browser, daemon):
    with named_session(daemon, "</td><script>alert(1)</script>\u202e\n", "web"):
        sign_in(browser, daemon, daemon.token("web"))
        browser.await_text("#clients td", r"</td><script>alert(1)</script>\xe2\x80\xae\x0a")
    browser.await_text("#models td", '<img src=x onerror="document.title=1">')
    assert browser.evaluate("document.querySelectorAll('main img, main script').length") == 0
    assert browser.evaluate("document.title") == "Shunter"


def test_it_fits_a_phone(browser, daemon):
    sign_in(browser, daemon, daemon.token("web"), width=380)
    browser.await_text("#devices", "cpu:0")
    assert browser.evaluate("document.documentElement.scrollWidth") <= 380


def test_it_shows_only_an_admin_and_only_that_admins_domain(browser, tmp_path, sample_module):
    config = """[domains.lab]
        [[credentials]]
        tenant = "alice"
        roles = ["invoke", "load"]
        token = "a-token-that-is-no-admin"
        """
    tenants = {"alice": {}, "bob": {"domain": "lab"}}
    with Daemon(tmp_path, ["--devices", "cpu"], tenants=tenants, config=config) as daemon:
        for tenant in tenants:
            with connect(daemon, tenant) as client:
                client.load(sample_module, name=f"of-{tenant}")
        sign_in(browser, daemon, "a-token-that-nobody-has")
        browser.await_text("#refusal", "token")
        browser.enter("a-token-that-is-no-admin")
        browser.await_text("#refusal", "needs the role admin")
        assert not browser.read("main")
        browser.enter(daemon.token("bob"))
        browser.await_text("#about", "domain lab")
        assert browser.read("#models td:first-child") == ["of-bob"]
        assert "alice" not in browser.read("main")[0]


def test_it_says_when_the_daemon_has_gone_and_carries_on_after(browser, own_daemon):
    browser.open(f"http://{own_daemon.http_address}/status")
    browser.await_text("#state", "Ready")
    assert browser.read("#models h2") == ["Models none"] and not browser.read("#sign-in")
    own_daemon.stop()
    browser.await_text("#state", "No answer")
    own_daemon.restart()
    browser.await_text("#state", "Ready")
