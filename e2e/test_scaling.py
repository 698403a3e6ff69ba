"""Sleeping and waking, and many models at once."""

import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from e2e.support.cluster import NAMESPACE, kubectl, wait_for
from e2e.support.models import manifest
from quantserve.kube import MODELS, PODS, Kind


def test_a_model_sleeps_and_the_request_that_wakes_it_is_answered(client, deploy):
    model = deploy("sleeper", autoscaling={"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 3})

    def asleep():
        assert model.await_reason("Ready", "ScaledToZero")["status"] == "True"
        wait_for("its pods to go", lambda: not model.pods())

    for _ in range(2):
        asleep()
        assert "sleeper" in [each.id for each in client.models.list()]
        answer = client.completions.create(
            model="sleeper", prompt=[1, 17], max_tokens=4, extra_body={"ignore_eos": True}
        )
        assert answer.usage.completion_tokens == 4

    asleep()
    before = model.status["lastGoodRevision"]
    model.patch(engine={"maxNumSeqs": 8})
    assert model.await_settled().status["lastGoodRevision"] != before
    assert model.condition("Verified")["status"] == "True"
    asleep()


def test_200_models_settle_within_a_minute_and_then_nothing_is_written(api, release):
    crowd = [manifest(f"crowd-{index}", replicas=0, engine={"maxModelLen": 200}) for index in range(200)]
    for model in crowd:
        model["metadata"]["labels"] = {"crowd": "true"}

    def versions():
        return {model["metadata"]["resourceVersion"] for model in api.select(MODELS, "crowd")}

    def settled():
        time.sleep(1)  # a listing this long is dear
        statuses = [model["status"] for model in api.select(MODELS, "crowd")]
        return all(status.get("revisions") and status["servedNames"] for status in statuses)

    def operator_counts():
        page = httpx.get(f"http://{release.pods('operator')[0]['status']['podIP']}:9090/metrics", trust_env=False).text
        families = text_string_to_metric_families(page)
        return {family.name: sum(s.value for s in family.samples if s.name.endswith("_total")) for family in families}

    try:
        began = time.monotonic()
        kubectl("create", "-f", "-", input={"apiVersion": "v1", "kind": "List", "items": crowd})
        wait_for("all to settle", settled)
        seconds = time.monotonic() - began
        print(f"200 models settled in {seconds:.1f} s")
        assert seconds < 60
        jobs = api.select(Kind("batch/v1", "jobs"))
        assert sum("--max-model-len=200" in str(job["spec"]) for job in jobs) == 1
        assert not api.select(PODS, "quantserve.dev/role=leader")

        # A new operator goes over every model again, as the periodic resync does.
        before = versions()
        release.restart("operator")
        wait_for("a pass over each", lambda: operator_counts()["quantserve_operator_reconciles"] >= len(crowd))
        assert operator_counts()["quantserve_operator_writes"] == 0
        assert versions() == before
    finally:
        kubectl("delete", "--raw", MODELS.path(NAMESPACE) + "?labelSelector=crowd")
