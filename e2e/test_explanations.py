"""What goes wrong reads plainly in `kubectl describe`."""

import pytest

from e2e.support.cluster import SYSTEM, kubectl, wait_for


def worker(**container):
    return {"podTemplate": {"spec": {"containers": [container]}}}


def test_troubles_are_told_apart(deploy):
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "one-node"}, "spec": claim}
    kubectl("apply", "-f", "-", input=claim)
    host_mount = {"spec": {"volumes": [{"name": "root", "hostPath": {"path": "/"}}]}}
    no_ca = worker(volumeMounts=[{"name": "ca", "mountPath": "/etc/ca"}])
    no_ca["podTemplate"]["spec"]["volumes"] = [{"name": "ca", "configMap": {"name": "absent"}}]
    troubles = [
        ("ClaimNotFound", {"model": "pvc://absent/model"}, "no PersistentVolumeClaim absent"),
        ("ClaimNotShared", {"model": "pvc://one-node/model", "replicas": 2}, "Use a ReadWriteMany claim"),
        ("InvalidSpec", {"podTemplate": {"spec": {"nodeSelecter": {}}}}, "Did you mean nodeSelector?"),
        ("ModelNotFound", {"model": "file:///absent"}, "hf://ORG/NAME"),
        ("PodTemplateForbidden", {"podTemplate": host_mount}, "workers.allow.hostPath"),
        (
            "ImagePullFailed",
            worker(image="localhost/absent:1", imagePullPolicy="Never"),
            "cannot pull localhost/absent",
        ),
        ("PodCannotStart", {"tokenSecretRef": {"name": "absent"}}, 'secret "absent" not found'),
        ("Unschedulable", worker(resources={"requests": {"cpu": "1000"}}), "Insufficient cpu"),
        ("OutOfMemory", worker(resources={"limits": {"memory": "64Mi"}}), "Raise its memory limit"),
        ("PodRejected", worker(resources={"requests": {"cpu": "2"}, "limits": {"cpu": "1"}}), "less than or equal"),
        ("PodSlowToStart", no_ca, "cannot mount a volume"),
    ]
    models = [deploy(reason.lower(), **spec) for reason, spec, _ in troubles]
    for model, (reason, _, message) in zip(models, troubles, strict=True):
        ready = model.await_reason("Ready", reason)
        assert ready["status"] == "False"
        assert message in ready["message"]
        assert message in model.describe()
        model.delete()


def test_a_node_that_an_autoscaler_announces_is_waited_for(deploy):
    model = deploy("large", **worker(resources={"requests": {"cpu": "1000"}}))
    model.await_reason("Scheduled", "Unschedulable")
    (pod,) = model.pods()
    subject = {"kind": "Pod"} | {name: pod["metadata"][name] for name in ("name", "namespace", "uid")}
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "scale-up."}}
    kubectl("create", "-f", "-", input=event | {"involvedObject": subject, "reason": "TriggeredScaleUp"})
    model.await_reason("Scheduled", "WaitingForNode")


@pytest.fixture
def other_namespace():
    name = "quantserve-e2e-other"
    kubectl("apply", "-f", "-", input={"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})
    return name


def test_a_name_stays_with_its_oldest_claimant_and_then_its_namespace(deploy, other_namespace):
    def holds(model):
        return model.status.get("servedNames") == ["org/shared"]

    def release_name():
        entry = '{"data": {"org_2fshared": null}}'
        kubectl("patch", "configmap", "quantserve-served-names", "-p", entry, namespace=SYSTEM)

    claim = {"servedNames": ["org/shared"], "replicas": 0}
    first = deploy("first", **claim)
    wait_for("the first to get the name", lambda: holds(first))
    stranger = deploy("stranger", other_namespace, **claim)
    heir = deploy("heir", **claim)
    for loser in (stranger, heir):
        wait_for(
            "it to be told", lambda loser=loser: "belongs to first@" in loser.condition("Ready").get("message", "")
        )

    first.delete()
    wait_for("the name to pass within the namespace", lambda: holds(heir))
    heir.delete()
    stranger.patch(rollout={"allowDowntime": True})  # makes the operator look again
    assert "belongs to heir@" in wait_for("a new status", lambda: stranger.condition("Ready"))["message"]

    release_name()
    wait_for("the name to pass once released", lambda: holds(stranger))
    stranger.delete()
    release_name()
