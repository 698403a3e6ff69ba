"""Fixtures of the end-to-end tests. Start them with e2e/run.sh."""

import os
import re
import subprocess

import pytest
from openai import OpenAI

from e2e.support.cluster import DISPOSABLE, NAMESPACE, SYSTEM, Api, Release, create_namespace, kubectl, run, wait_for
from e2e.support.models import Model
from e2e.support.policies import Traffic


def pytest_configure(config):
    config.addinivalue_line("markers", "anywhere: harmless on a cluster that others use, and needs no local file")
    config.addinivalue_line("filterwarnings", "ignore:deprecated:DeprecationWarning")  # the SDK, of /v1/completions


def pytest_collection_modifyitems(config, items):
    if not DISPOSABLE:
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("anywhere")])
        items[:] = [item for item in items if item.get_closest_marker("anywhere")]


@pytest.fixture(scope="session")
def api():
    api = Api()
    yield api
    api.close()


@pytest.fixture(scope="session", autouse=DISPOSABLE)
def traffic():
    """No test may need a connection that the NetworkPolicies forbid."""
    with Traffic() as traffic:
        yield traffic
    assert not traffic.denied


@pytest.fixture(scope="session")
def release(api):
    """The chart, installed."""
    for name in (SYSTEM, NAMESPACE):
        create_namespace(name)
    release = Release(api)
    release.upgrade()
    yield release
    if not DISPOSABLE and not os.environ.get("E2E_KEEP"):
        run("helm", "uninstall", "quantserve", "--namespace", SYSTEM)
        kubectl("delete", "namespace", NAMESPACE, SYSTEM, "--wait=false")


@pytest.fixture(scope="session")
def gateway(release):
    """The gateway's addresses, as {"http": "HOST:PORT", "grpc": "HOST:PORT"}."""
    if DISPOSABLE:
        yield {"http": f"{release.cluster_ip}:8000", "grpc": f"{release.cluster_ip}:8001"}
        return
    command = [
        "kubectl",
        "-n",
        SYSTEM,
        "port-forward",
        "--address=127.0.0.1",
        "svc/quantserve-gateway",
        ":8000",
        ":8001",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        yield {port: re.search(r"127\.0\.0\.1:\d+", forward.stdout.readline())[0] for port in ("http", "grpc")}
        forward.terminate()


@pytest.fixture(scope="session")
def client(release, gateway):
    """The official SDK, without the retries that would hide a lost request."""
    with OpenAI(base_url=f"http://{gateway['http']}/v1", api_key=release.api_key, max_retries=0, timeout=300) as client:
        yield client


def _deployer(api):
    models = []

    def deploy(name, namespace=NAMESPACE, **spec):
        models.append(Model(api, name, namespace))
        return models[-1].apply(**spec)

    yield deploy
    for model in models:  # pytest shows this only when a test has failed
        print(model.describe())
        print(
            model.kubectl(
                "logs", "-l", f"quantserve.dev/model={model.name}", "--prefix", "--tail=40", check=False
            ).stdout
        )
        model.delete()
    wait_for("the pods to go", lambda: not any(model.pods() for model in models))


@pytest.fixture
def deploy(api, release):
    """`deploy(name, **spec)` applies a QuantModel, which is deleted after the test."""
    yield from _deployer(api)


@pytest.fixture(scope="module")
def deploy_for_module(api, release):
    yield from _deployer(api)
