import pytest

from quantserve.engine import speculation


@pytest.fixture(autouse=True)
def endless_trial(monkeypatch):
    """Engines draft whatever their steps were timed at, so that no test depends on the clock."""
    monkeypatch.setattr(speculation, "TRIAL_TOKENS", 10**9)
