import json
from datetime import timedelta

import pytest

from quantserve.checkpoint.source import parse_source
from quantserve.errors import CheckpointError
from quantserve_operator.builders.command import inspect_command, serve_command
from quantserve_operator.decision.actions import StartGroup, StartInspection
from quantserve_operator.decision.decide import decide
from quantserve_operator.decision.inspection import is_held_by_a_sidecar
from quantserve_operator.decision.observed import Inspection
from quantserve_operator.decision.wording import FIELDS, in_fields
from quantserve_operator.model import Key
from quantserve_operator.slots import InspectionSlots
from tests.support.operator import EVERYTHING, NOW, model, observed, revision, summary

JOB = {"metadata": {"name": "job", "creationTimestamp": NOW.isoformat()}, "spec": {}, "status": {}}


def inspect_pod(verdict, sidecar=None, **status):
    containers = [{"name": "worker", "state": {"terminated": {"exitCode": 0, "message": json.dumps(verdict)}}}]
    if sidecar:
        containers.insert(0, {"name": "proxy", "state": sidecar})
    return {"metadata": {"name": "pod"}, "spec": {}, "status": {"containerStatuses": containers, **status}}


def only(kind, decision):
    (action,) = (action for action in decision.actions if isinstance(action, kind))
    return action


def claim_names(pod):
    return [each["persistentVolumeClaim"]["claimName"] for each in pod["spec"]["volumes"] if "claim" in each["name"]]


@pytest.mark.parametrize(
    ("mode", "volume", "downloads"),
    [("ReadWriteOnce", None, False), ("ReadWriteOnce", "pv", True), ("ReadWriteMany", None, True)],
)
def test_an_unbound_cache_for_one_node_is_left_for_a_worker_to_bind(mode, volume, downloads):
    cached, claims = (
        model(cache={"claimName": "disk"}),
        {"disk": {"spec": {"accessModes": [mode], "volumeName": volume}}},
    )
    job = only(StartInspection, decide(observed(cached, inspection=Inspection(claims=claims)))).job
    pod = job["spec"]["template"]
    assert ("--download" in pod["spec"]["containers"][0]["command"]) == downloads
    assert claim_names(pod) == ["disk"] * downloads

    done = Inspection(claims=claims, job=JOB, pod=inspect_pod(summary()))
    assert claim_names(only(StartGroup, decide(observed(cached, inspection=done))).pods[0]) == ["disk"]


def test_a_sidecar_is_stopped_once_and_the_verdict_outlives_that():
    running = inspect_pod(summary(), {"running": {}})
    stopped = inspect_pod(summary(), {"terminated": {"exitCode": 137}}, phase="Failed", reason="DeadlineExceeded")
    told = running | {"spec": {"activeDeadlineSeconds": 1}}
    pods = [running, told, stopped, inspect_pod(summary())]
    assert list(map(is_held_by_a_sidecar, pods)) == [True, False, False, False]
    for pod in pods:
        assert decide(observed(model(), inspection=Inspection(job=JOB, pod=pod))).status.current


@pytest.mark.parametrize(("suspended", "reason"), [(True, "Queued"), (False, "InspectionFailed")])
def test_a_job_without_a_pod_has_failed_unless_a_queue_holds_it(suspended, reason):
    seen = Inspection(job=JOB | {"spec": {"suspend": suspended}})
    status, _ = decide(observed(model(), inspection=seen, now=NOW + timedelta(hours=1)))
    assert status.condition("CheckpointValid").reason == reason


@pytest.mark.parametrize(("minutes", "stalled"), [(59, "False"), (61, "True")])
def test_a_job_that_no_node_suits_stalls_the_rollout_at_its_deadline(minutes, stalled):
    refused = {"type": "PodScheduled", "reason": "Unschedulable", "message": "didn't match Pod's node selector"}
    seen = Inspection(job=JOB, pod=JOB | {"status": {"conditions": [refused]}})
    status, _ = decide(observed(model(), inspection=seen, now=NOW + timedelta(minutes=minutes)))
    assert (status.condition("Ready").reason, status.condition("Stalled").status) == ("Unschedulable", stalled)


def test_an_outage_during_the_inspection_is_work_in_progress():
    verdict = summary(ok=False, problems=[{"code": "hub_unreachable", "message": "No answer."}])
    status, _ = decide(observed(model(), inspection=Inspection(job=JOB, pod=inspect_pod(verdict))))
    assert (status.condition("Reconciling").status, status.condition("Stalled").status) == ("True", "False")


def test_inspections_take_turns():
    woken = []
    slots = InspectionSlots(1, list, woken.append)
    first, second, waiting, reader = (Key("team", name) for name in ("first", "second", "waiting", "reader"))
    assert slots.take(first, Key("team", "model"), NOW) and not slots.take(second, waiting, NOW)
    slots.await_verdict(first, reader)
    slots.saw(first, ended=True)
    assert woken == [reader, waiting] and slots.take(second, waiting, NOW)


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        (
            "Use --tensor-parallel-size 8 --pipeline-parallel-size 2.",
            "Use parallelism.tensor 8 parallelism.pipeline 2.",
        ),
        ("Use fewer ranks, or use --device cpu.", "Use fewer ranks, or use accelerator.type: CPU."),
        ("Try --kernels reference.", "Try --kernels reference. Flags go in engine.extraArgs."),
        ("It is gated: set HF_TOKEN (tokenSecretRef in a QuantModel).", "It is gated: set tokenSecretRef."),
        ("The folder models--org--name is full.", "The folder models--org--name is full."),
    ],
)
def test_advice_names_fields(said, shown):
    assert in_fields(said) == shown


def test_a_wrong_path_is_told_in_the_specs_own_words():
    with pytest.raises(CheckpointError) as error:
        parse_source("/claims/store/absent")
    message = in_fields(str(error.value))
    assert "pvc://store/absent" in message and "hf://ORG/NAME" in message


def test_every_flag_that_a_field_sets_is_reworded():
    full = model(**EVERYTHING, quantization="int4", parallelism={"experts": True})
    words = inspect_command(full.template) + serve_command(full.key, revision(full))
    flags = {word.partition("=")[0] for word in words if word.startswith("--")}
    assert flags - FIELDS.keys() == {"--json", "--host", "--served-model-name"}
