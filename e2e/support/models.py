"""A QuantModel under test."""

import json
from pathlib import Path

from e2e.support.checkpoints import TINY
from e2e.support.cluster import NAMESPACE, kubectl, wait_for
from quantserve.kube import MODELS, PODS, Kind

# Every kind of object that a model may own.
CHILDREN = [
    PODS,
    Kind("v1", "services"),
    Kind("v1", "secrets"),
    Kind("batch/v1", "jobs"),
    Kind("policy/v1", "poddisruptionbudgets"),
    Kind("networking.k8s.io/v1", "networkpolicies"),
]


def manifest(name, /, **spec):
    """By default the tiny checkpoint, on CPUs."""
    spec = {"model": TINY, "accelerator": {"type": "CPU"}} | spec
    return {"apiVersion": MODELS.api_version, "kind": "QuantModel", "metadata": {"name": name}, "spec": spec}


def name_of(body):
    return body["metadata"]["name"]


def host_pids(pod):
    """The processes of a pod's worker container on the disposable cluster, its main process first."""
    container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    started = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if container in (process / "cgroup").read_text():
                started[int(process.name)] = int((process / "stat").read_text().rpartition(")")[2].split()[19])
        except OSError:
            continue  # it has just ended
    return sorted(started, key=started.get)


class Model:
    def __init__(self, api, name, namespace=NAMESPACE):
        self._api = api
        self.name = name
        self.namespace = namespace

    def kubectl(self, *arguments, **options):
        return kubectl(*arguments, namespace=self.namespace, **options)

    def apply(self, **spec):
        self.kubectl("apply", "-f", "-", input=manifest(self.name, **spec))
        return self

    def patch(self, **spec):
        self.kubectl("patch", "qm", self.name, "--type=merge", "-p", json.dumps({"spec": spec}))

    def delete(self):
        self.kubectl("delete", "qm", self.name, "--ignore-not-found")

    def describe(self):
        return self.kubectl("describe", "qm", self.name, check=False).stdout

    @property
    def status(self):
        """Empty until the operator has seen the latest spec."""
        body = self._api.get(MODELS, self.name, self.namespace)
        status = body.get("status", {})
        return status if status.get("observedGeneration") == body["metadata"]["generation"] else {}

    def condition(self, kind):
        return next((each for each in self.status.get("conditions", []) if each["type"] == kind), {})

    def await_reason(self, kind, reason, seconds=300):
        """Returns the condition."""

        def reached():
            condition = self.condition(kind)
            return condition.get("reason") == reason and condition

        return wait_for(f"{self.name}'s {kind} to say {reason}", reached, seconds)

    def await_settled(self):
        """Every replica runs the latest spec, and no other pod is left."""

        def settled():
            progress = self.condition("Progressing")
            assert progress.get("reason") != "RolloutFailed", progress["message"]
            return (
                progress.get("reason") == "Complete"
                # The operator writes the status before it deletes a surplus replica.
                and len(self.pods("leader")) == self.status.get("replicas")
                and not any("deletionTimestamp" in pod["metadata"] for pod in self.pods())
            )

        wait_for(f"{self.name} to settle", settled)
        return self

    def await_replaced(self, pods):
        """None of `pods` is left, and the model has settled."""
        names = set(map(name_of, pods))
        wait_for(f"{names} to go", lambda: names.isdisjoint(map(name_of, self.pods())))
        self.await_settled()

    def pods(self, role=None):
        """`role` is leader or member."""
        labels = f"quantserve.dev/model={self.name}" + (f",quantserve.dev/role={role}" if role else "")
        return self._api.select(PODS, labels, self.namespace)
