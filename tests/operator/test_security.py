"""The operator's and the chart's keys are real ones and stay unseen, and what a pod says is only text."""

import asyncio
import json
import logging
import shutil
import subprocess
from pathlib import Path

import aiohttp
import pydantic
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from quantserve.cli.operator import operator
from quantserve.errors import OptionError
from quantserve_operator.decision import pod_state
from quantserve_operator.leaders import fetch_report
from tests.support.operator import settings

CHART = Path(__file__).parents[2] / "charts/quantserve"


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs `quantserve operator` with a key, up to where it would call Kubernetes. It logs `says` there."""
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)

    def start(key, chart_settings=None, says=""):
        async def run(*_):
            logging.getLogger("quantserve_operator").info(says)

        monkeypatch.setattr("quantserve_operator.main.run", run)
        monkeypatch.setenv("QUANTSERVE_OPERATOR_SETTINGS", json.dumps(chart_settings or settings().to_json()))
        (tmp_path / "key").write_text(key)
        monkeypatch.setenv("QUANTSERVE_WORKER_KEY_FILE", str(tmp_path / "key"))
        operator()

    return start


@pytest.mark.parametrize("key", ["", "\n"])
def test_an_empty_worker_key_stops_the_start(start, key):
    with pytest.raises(OptionError, match="worker key is empty"):
        start(key)


def test_bad_settings_do_not_print_the_worker_key(start):
    with pytest.raises(pydantic.ValidationError, match="controlImage") as refusal:
        start("hunter2", {"namespace": "system"})
    assert "hunter2" not in str(refusal.value)


def test_a_message_is_one_line_of_the_operators_log(start, capsys):
    start("key", says="one\x1b[2J\ntwo")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(r"INFO one\x1b[2J\ntwo")


def test_a_pods_termination_message_reaches_the_status_escaped():
    worker = {"name": "worker", "state": {"terminated": {"exitCode": 1, "message": "one\x1b[2J\x9b"}}}
    cause = pod_state.cause_of_death({"metadata": {"name": "p"}, "status": {"containerStatuses": [worker]}})
    assert cause.message.endswith(r"one\x1b[2J\x9b")


def test_a_leader_cannot_redirect_the_operator():
    visited = []

    async def redirect(request):
        visited.append(request.path)
        raise web.HTTPFound("/elsewhere")

    async def main():
        app = web.Application()
        app.router.add_get("/{path:.*}", redirect)
        async with TestServer(app) as leader, aiohttp.ClientSession() as http:
            assert await fetch_report(http, "127.0.0.1", leader.port) is None

    asyncio.run(main())
    assert visited == ["/internal/status"]


@pytest.mark.skipif(not shutil.which("helm"), reason="needs helm on PATH")
def test_two_keys_cannot_share_a_name():
    keys = [{"name": "app", "namespaces": ["red"]}, {"name": "app", "namespaces": ["blue"]}]
    values = json.dumps({"image": {"registry": "example.com"}, "gateway": {"auth": {"keys": keys}}})
    rendered = subprocess.run(
        ["helm", "template", CHART, "--values", "-"], input=values, capture_output=True, text=True
    )
    assert rendered.returncode != 0
    assert "has the name app twice" in rendered.stderr
