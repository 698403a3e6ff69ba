"""Models from a hub: here a mirror that the test serves on the first node's address."""

import os
import shutil
from pathlib import Path

import pytest

from e2e.support import checkpoints
from e2e.support.cluster import kubectl
from e2e.support.models import name_of
from quantserve.kube import PODS
from tests.support.hub import REPO, Hub

NODE1 = "10.200.0.1"


class Mirror(Hub):
    def server_bind(self):
        self.server_address = (NODE1, 0)
        super().server_bind()

    @property
    def spec(self):
        env = [{"name": "HF_ENDPOINT", "value": f"http://{NODE1}:{self.server_port}"}]
        return {"model": f"hf://{REPO}", "podTemplate": {"spec": {"containers": [{"env": env}]}}}


@pytest.fixture
def mirror():
    with Mirror() as mirror:
        mirror.publish(checkpoints.folder() / "tiny")
        yield mirror


def create(kind, name, **fields):
    kubectl("apply", "-f", "-", input={"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields})


def make_claim(mode):
    """One for a single node waits for its first consumer, as a cloud's disks do."""
    name = mode.lower()
    folder = Path(os.environ["E2E_WORK"]) / "cluster/data" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    folder.chmod(0o777)
    waits = mode == "ReadWriteOnce"
    binding = {"volumeBindingMode": "WaitForFirstConsumer" if waits else "Immediate"}
    create("StorageClass", name, apiVersion="storage.k8s.io/v1", provisioner="kubernetes.io/no-provisioner", **binding)
    shared, size = {"accessModes": [mode], "storageClassName": name}, {"storage": "1Gi"}
    create("PersistentVolume", name, spec=shared | {"capacity": size, "hostPath": {"path": str(folder)}})
    create("PersistentVolumeClaim", name, spec=shared | {"resources": {"requests": size}})
    # The scheduler may miss a change that happens while it tries a pod, and then looks again only after 5 minutes.
    kubectl("wait", f"pv/{name}", f"--for=jsonpath={{.status.phase}}={'Available' if waits else 'Bound'}")
    if not waits:
        kubectl("wait", f"pvc/{name}", "--for=jsonpath={.status.phase}=Bound", "--timeout=120s")
    return name


def test_a_missing_token_a_licence_and_an_outage_are_told_apart(deploy, mirror):
    mirror.gated = True
    create("Secret", "unlicensed", stringData={"token": "valid"})
    anonymous = deploy("anonymous", **mirror.spec)
    unlicensed = deploy("unlicensed", **mirror.spec, tokenSecretRef={"name": "unlicensed"})
    anonymous.await_reason("CheckpointValid", "HubTokenMissing")
    unlicensed.await_reason("CheckpointValid", "HubLicenceNotAccepted")
    mirror.outage = 503
    anonymous.kubectl("annotate", "qm", "anonymous", "quantserve.dev/restartedAt=now")
    anonymous.await_reason("CheckpointValid", "HubUnreachable")


def test_a_cached_model_is_pinned_and_restarts_without_the_hub(deploy, mirror):
    mirror.gated = True
    create("Secret", "licensed", stringData={"token": "accepted"})
    cache = {"claimName": make_claim("ReadWriteMany")}
    model = deploy("cached", **mirror.spec, cache=cache, tokenSecretRef={"name": "licensed"})
    model.await_reason("CheckpointValid", "Inspected")
    assert model.status["revisions"][0]["commits"]["model"] == mirror.head

    mirror.outage = "hang up"
    (pod,) = model.await_settled().pods()
    kubectl("delete", "pod", name_of(pod), "--wait=false")
    model.await_replaced([pod])
    assert model.condition("Ready")["reason"] == "Serving"


def test_a_worker_binds_a_claim_for_one_node_and_the_next_revision_and_its_inspection_follow(api, deploy, mirror):
    model = deploy("tied", **mirror.spec, cache={"claimName": make_claim("ReadWriteOnce")}).await_settled()
    old = model.pods()
    assert api.select(PODS, "quantserve.dev/claims,quantserve.dev/role=inspect") == []
    assert model.status["revisions"][0]["downloadBytes"] > 0

    mirror.outage = "hang up"  # the worker has filled the cache
    kubectl("delete", "pod", name_of(old[0]), "--wait=false")
    model.await_replaced(old)
    mirror.outage = None

    old = model.pods()
    model.patch(engine={"maxNumSeqs": 8})
    model.await_replaced(old)
    nodes = [pod["spec"]["nodeName"] for pod in [*old, *api.select(PODS, "quantserve.dev/claims")]]
    assert nodes == [nodes[0]] * 3  # the old worker, the Job and the new worker
