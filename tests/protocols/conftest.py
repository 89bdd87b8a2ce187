import pytest

from slotwise.core import logs as module


@pytest.fixture
def notices(monkeypatch, caplog):
    """The log, with nothing yet said once."""
    monkeypatch.setattr(module, "_logged", set())
    monkeypatch.setattr(module.log, "handlers", [caplog.handler])
    monkeypatch.setattr(module.log, "propagate", False)
    return caplog
