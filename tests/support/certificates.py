"""Throwaway certificates, made by the openssl program."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Pair(NamedTuple):
    certificate: Path
    key: Path


def _make(folder: Path, name: str, *arguments: object) -> Pair:
    pair = Pair(folder / f"{name}.crt", folder / f"{name}.key")
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-config", "/dev/null", "-noenc", "-days", "2", "-subj", f"/CN={name}"]
    command += ["-out", str(pair.certificate), "-keyout", str(pair.key), *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return pair


class Authority:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._folder = folder
        uses = ["-addext", "basicConstraints=CA:TRUE", "-addext", "keyUsage=keyCertSign"]
        self.certificate, self._key = _make(folder, folder.name, *uses)

    def issue(self, name: str, alternatives: str = "") -> Pair:
        """`alternatives` are such as "DNS:host,URI:spiffe://example/name"."""
        names = ["-addext", f"subjectAltName={alternatives}"] if alternatives else []
        return _make(self._folder, name, "-CA", self.certificate, "-CAkey", self._key, *names)

    def issue_for_loopback(self) -> Pair:
        return self.issue("daemon", "DNS:localhost,IP:127.0.0.1")
