"""Models from a hub: here a mirror that the test serves on the first node's address."""

import os
import shutil
from pathlib import Path

import pytest

from e2e.support import checkpoints
from e2e.support.cluster import kubectl
from e2e.support.models import name_of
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


@pytest.fixture
def shared_claim(release):
    folder = Path(os.environ["E2E_WORK"]) / "cluster/data/hub-cache"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    folder.chmod(0o777)
    modes, size = {"accessModes": ["ReadWriteMany"]}, {"storage": "1Gi"}
    create("PersistentVolume", "hub-cache", spec=modes | {"capacity": size, "hostPath": {"path": str(folder)}})
    create("PersistentVolumeClaim", "hub-cache", spec=modes | {"resources": {"requests": size}})
    return "hub-cache"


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


def test_a_cached_model_is_pinned_and_restarts_without_the_hub(shared_claim, deploy, mirror):
    mirror.gated = True
    create("Secret", "licensed", stringData={"token": "accepted"})
    model = deploy("cached", **mirror.spec, cache={"claimName": shared_claim}, tokenSecretRef={"name": "licensed"})
    model.await_reason("CheckpointValid", "Inspected")
    assert model.status["revisions"][0]["commits"]["model"] == mirror.head

    mirror.outage = "hang up"
    (pod,) = model.await_settled().pods()
    kubectl("delete", "pod", name_of(pod), "--wait=false")
    model.await_replaced([pod])
    assert model.condition("Ready")["reason"] == "Serving"
