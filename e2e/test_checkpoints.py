"""A bad checkpoint gets no pod, and a wrong one no request."""

from e2e.support.checkpoints import GRANITE, MISSING_SHARD, SCRAMBLED, SMOL
from e2e.support.cluster import wait_for
from e2e.support.load import Load
from e2e.support.models import name_of
from quantserve.kube import Kind


def test_a_missing_shard_never_gets_a_worker_pod(api, deploy):
    model = deploy("torn", model=MISSING_SHARD)
    condition = model.await_reason("CheckpointValid", "InvalidCheckpoint")
    assert condition["status"] == "False"
    assert "00002-of-00002.safetensors" in condition["message"]
    wait_for("a warning", lambda: "Warning  InvalidCheckpoint" in model.describe())
    subjects = [event["involvedObject"] for event in api.select(Kind("v1", "events"))]
    assert not [subject for subject in subjects if subject["kind"] == "Pod" and subject["name"].startswith("torn-")]


def test_scrambled_weights_never_get_a_request(client, deploy):
    model = deploy("guarded", model=SMOL, quantization="int4").await_settled()
    (good,) = model.pods()

    def refused():
        for pod in model.pods():
            ready = any(each["ready"] for each in pod["status"].get("containerStatuses", []))
            assert ready == (name_of(pod) == name_of(good))
        return model.condition("Progressing").get("reason") == "RolloutFailed"

    with Load(client, "guarded", streams=1, pause=1) as load:
        model.patch(model=SCRAMBLED)
        wait_for("the rollout to fail", refused)
    assert len(set(load.answers)) == 1

    assert model.condition("Verified")["reason"] == "VerificationFailed"
    assert model.condition("Ready")["reason"] == "ServingPreviousRevision"
    cost = {revision["state"]: float(revision["bitsPerByte"]) for revision in model.status["revisions"]}
    assert cost["Good"] < 2 < cost["Failed"]


def test_the_plan_picks_a_layout_that_fits_or_refuses(deploy):
    """A smaller model would save less by a second GPU than NCCL's buffers take."""
    stopped = {"model": GRANITE, "replicas": 0, "engine": {"maxModelLen": 512, "maxNumSeqs": 8}}
    free = deploy("free", **stopped, accelerator={"memory": "3500Mi"})
    fixed = deploy("fixed", **stopped, accelerator={"memory": "3500Mi"}, parallelism={"tensor": 1})
    free.await_reason("CheckpointValid", "Inspected")
    (revision,) = free.status["revisions"]
    assert revision["tensor"] * revision["pipeline"] > 1
    assert fixed.await_reason("CheckpointValid", "DoesNotFit")["status"] == "False"
