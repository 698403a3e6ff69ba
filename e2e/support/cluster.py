"""The cluster under test, and the chart's release in it."""

import asyncio
import base64
import json
import os
import subprocess
import time
from pathlib import Path

from quantserve.kube import PODS, Kind, Kube

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/quantserve"
DISPOSABLE = not os.environ.get("E2E_KUBECONFIG")
SYSTEM = "quantserve-e2e"  # the release's namespace
NAMESPACE = "quantserve-e2e-models"
LOCAL_IMAGE = "localhost/busybox:local"


def wait_for(what, check, seconds=300):
    """Returns the first true value of `check()`."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.3)
    return value


def run(*command, input=None, check=True):
    """`input` is text, or anything that JSON can hold."""
    text = input if isinstance(input, str | None) else json.dumps(input)
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert not check or result.returncode == 0, f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}"
    return result


def kubectl(*arguments, namespace=NAMESPACE, **options):
    return run("kubectl", "--namespace", namespace, *arguments, **options)


def create_namespace(name):
    """Every pod of the tests must pass `restricted` to exist at all."""
    metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    kubectl("apply", "-f", "-", input={"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})


class Api:
    """Reads for polling, which would cost too much with a kubectl process each time. Each thread needs its own."""

    def __init__(self):
        async def connect():
            return Kube()

        self._runner = asyncio.Runner()
        self._kube = self._runner.run(connect())

    def get(self, kind, name, namespace=NAMESPACE):
        return self._runner.run(self._kube.get(kind, namespace, name))

    def select(self, kind, labels="", namespace=NAMESPACE):
        return self._runner.run(self._kube.select(kind, namespace, labels))

    def close(self):
        self._runner.run(self._kube.close())
        self._runner.close()


class Release:
    def __init__(self, api):
        self._api = api

    def upgrade(self, *settings, keys=None):
        """Installs the chart, or upgrades it, with the tests' values and each `key=value` of `settings`."""
        flags = [f"--set={setting}" for setting in settings]
        if keys:
            flags.append(f"--set-json=gateway.auth.keys={json.dumps(keys)}")
        run("helm", "upgrade", "--install", "quantserve", CHART, "-n", SYSTEM, "-f", "-", *flags, input=values())
        for component in ("operator", "gateway"):
            self.await_rollout(component)

    def await_rollout(self, component):
        kubectl("rollout", "status", f"deployment/quantserve-{component}", "--timeout=300s", namespace=SYSTEM)

    def restart(self, component):
        """Returns when no pod from before is left."""
        old = {pod["metadata"]["uid"] for pod in self.pods(component)}
        kubectl("rollout", "restart", f"deployment/quantserve-{component}", namespace=SYSTEM)
        self.await_rollout(component)
        wait_for("the old pods to go", lambda: old.isdisjoint(pod["metadata"]["uid"] for pod in self.pods(component)))

    def refresh_volumes(self, component):
        """The kubelet updates a pod's volumes at any change to the pod, and otherwise about once a minute."""
        selector, stamp = f"app.kubernetes.io/component={component}", f"refreshed={time.time()}"
        kubectl("annotate", "pods", "-l", selector, stamp, "--overwrite", namespace=SYSTEM)

    def pods(self, component):
        return self._api.select(PODS, f"app.kubernetes.io/component={component}", SYSTEM)

    @property
    def api_key(self):
        return self.key("default")

    def key(self, name):
        return base64.b64decode(self.secret("gateway-keys")[name]).decode()

    def secret(self, name):
        return self._api.get(Kind("v1", "secrets"), f"quantserve-{name}", SYSTEM)["data"]

    @property
    def cluster_ip(self):
        return self._api.get(Kind("v1", "services"), "quantserve-gateway", SYSTEM)["spec"]["clusterIP"]


def values():
    if not DISPOSABLE:
        return {"image": {"registry": os.environ["E2E_REGISTRY"], "tag": os.environ.get("E2E_TAG", "")}}
    # Both nodes share this machine's few cores, and each believes that it has them all.
    worker = {"env": [{"name": "OMP_NUM_THREADS", "value": "1"}], "resources": {"requests": {"cpu": "200m"}}}
    return {
        "image": dict.fromkeys(("control", "cpu", "cuda"), LOCAL_IMAGE),
        "workers": {"podTemplate": {"spec": {"containers": [worker]}}, "roomWaitSeconds": 10},
        "gateway": {"drainDelaySeconds": 3, "auth": {"keys": [{"name": "default"}, {"name": "second"}]}},
    }
