"""Headless Chromium, driven over the pipes of its DevTools protocol."""

import base64
import json
import select
import subprocess

from tests.monitoring.scrapes import tool
from tests.support.daemon import eventually

PATIENCE_SECONDS = 90
_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    # Its sandbox does not start as root, or in most containers.
    "--no-sandbox",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    """It has one tab. `events` is all that has happened there since `open`."""

    def __init__(self, directory):
        command = [tool("chromium"), *_FLAGS, f"--user-data-dir={directory}/profile"]
        # It reads fd 3 and writes fd 4.
        moving = 'exec "$@" 3<&0 4>&1 </dev/null >&2'
        with (directory / "chromium.log").open("w") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", moving, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        self._unread, self._last_id, self._tab, self.events = b"", 0, {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._tab = self.send("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")

    def close(self):
        # It exits when its pipe closes.
        self._process.stdin.close()
        try:
            self._process.wait(PATIENCE_SECONDS)
        finally:
            self._process.kill()
            self._process.stdout.close()

    def send(self, method, **parameters):
        self._last_id += 1
        request = {"id": self._last_id, "method": method, "params": parameters, **self._tab}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._receive()).get("id") != self._last_id:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE_SECONDS)[0]
            more = self._process.stdout.read(1 << 20)
            assert more, "Chromium has exited; see chromium.log"
            self._unread += more
        message, self._unread = self._unread.split(b"\0", 1)
        return json.loads(message)

    def open(self, url, width=1200, height=800):
        self.send("Page.navigate", url="about:blank")
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.send("Page.navigate", url=url)

    def evaluate(self, expression):
        answer = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def read(self, selector, what="each.innerText"):
        """Of each visible element that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(each => each.checkVisibility()).map(each => {what})")

    def await_text(self, selector, text):
        eventually(lambda: any(text in each for each in self.read(selector)))

    def enter(self, text):
        """Types it where the cursor is, and presses Enter."""
        self.send("Input.insertText", text=text)
        self.send("Input.dispatchKeyEvent", type="keyDown", key="Enter", text="\r")

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def screenshot(self):
        return base64.b64decode(self.send("Page.captureScreenshot")["data"])
