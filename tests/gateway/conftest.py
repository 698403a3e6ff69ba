import asyncio
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def uvicorn_stops_soon(monkeypatch):
    """It sleeps 0.1 s twice on its way out, and most tests here stop three of it in turn."""
    hurried = SimpleNamespace(**vars(asyncio) | {"sleep": lambda seconds: asyncio.sleep(seconds / 10)})
    monkeypatch.setattr("uvicorn.server.asyncio", hurried)
