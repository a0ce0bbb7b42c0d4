"""Checks on the daemon's errors."""

import contextlib
from collections.abc import Iterator

import pytest
import shunter


@contextlib.contextmanager
def fails(code: str, *mentions: str) -> Iterator[None]:
    """Expects an error with the status code named `code`, whose message has each of `mentions`."""
    with pytest.raises(shunter.Error) as raised:
        yield
    assert raised.value.code.name == code, str(raised.value)
    for text in mentions:
        assert text in raised.value.message, f"{text!r} is not in: {raised.value}"
