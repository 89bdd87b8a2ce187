import socket
from types import SimpleNamespace

import pytest

from slotwise.core.settings import Settings
from slotwise.web.summary import warn_if_open


@pytest.mark.parametrize(
    ("host", "key", "warned"), [("0.0.0.0", (), True), ("0.0.0.0", "k", False), ("::1", (), False)]
)
def test_listening_beyond_loopback_without_a_key_is_warned_of(caplog, host, key, warned):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    sock = SimpleNamespace(family=family, getsockname=lambda: (host, 8080))
    warn_if_open(Settings(api_key=key), [sock])
    assert ("set --api-key" in caplog.text) == warned
