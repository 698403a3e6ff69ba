"""What worker pods and the inspect Job carry for the platforms that they run on."""

import pytest

from quantserve_operator.builders.pods import group_pods, inspect_job
from quantserve_operator.builders.support import network_policy
from quantserve_operator.decision.inspection import pin
from quantserve_operator.spec import SpecError
from tests.support.operator import model, pods, revision, settings, summary

QUEUED = {"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "gpus", "kueue.x-k8s.io/pod-group-name": "fixed"}}}


def worker(pod):
    return pod["spec"]["containers"][0]


def requests(chosen, **found):
    return worker(group_pods(chosen, revision(chosen, **found), "g", settings())[0])["resources"]["requests"]


def test_each_replica_is_a_gang_of_its_own_and_the_inspection_is_in_none():
    chosen = model(parallelism={"tensor": 2, "pods": 2}, podTemplate=QUEUED)
    both = pods(chosen, "g1") + pods(chosen, "g2")
    first, second, third, fourth = (pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in both)
    assert first == second != third == fourth
    assert {pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] for pod in both} == {"2"}
    job = inspect_job(chosen, settings())
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "gpus"
    assert "pod-group" not in str(job)
    assert "kueue" not in str(pods(model()))


@pytest.mark.parametrize(("name", "limits"), [("gpus", None), ("nvlink", {"nvidia.com/gpu": "1"})])
def test_a_claim_named_for_gpus_replaces_the_extended_resource(name, limits):
    spec = {"resourceClaims": [{"name": name, "resourceClaimTemplateName": "one-h100"}]}
    if limits:
        spec["containers"] = [{"resources": {"claims": [{"name": name}]}}]
    chosen = model(podTemplate={"spec": spec})
    (pod,) = pods(chosen, allow={"rdma": limits is not None})
    assert (worker(pod)["resources"]["claims"], worker(pod)["resources"].get("limits")) == ([{"name": name}], limits)
    assert name not in str(inspect_job(chosen, settings())["spec"])


def test_openshift_assigns_the_user():
    chosen = settings(openshift=True)
    for pod in (*pods(model(), openshift=True), inspect_job(model(), chosen)["spec"]["template"]):
        assert pod["spec"]["securityContext"].keys() == {"runAsNonRoot", "fsGroupChangePolicy", "seccompProfile"}


@pytest.mark.parametrize(("address", "host"), [("10.0.0.7", "0.0.0.0"), ("fd00::7", "::")])
def test_workers_listen_in_the_family_of_the_operators_address(address, host):
    pinned = pin(model(), summary(), settings(pod_ip=address), one_node=False)
    (pod,) = group_pods(model(), pinned, "g", settings())
    assert f"--host={host}" in worker(pod)["command"]


def test_the_ambient_tunnel_is_open_to_the_releases_namespace_only():
    rules = network_policy(model(), settings())["spec"]["ingress"]
    (rule,) = (rule for rule in rules if {"protocol": "TCP", "port": 15008} in rule.get("ports", []))
    assert rule["from"] == [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "system"}}}]


def test_a_cpu_pod_requests_its_weights_and_its_cache():
    assert requests(model(accelerator={"type": "CPU"}), cache_bytes=2 << 30)["memory"] == "4096Mi"


@pytest.mark.parametrize(
    ("spec", "storage"),
    [
        ({}, "9216Mi"),
        ({"parallelism": {"pipeline": 4, "pods": 4}}, "5120Mi"),
        ({"cache": {"claimName": "disk"}}, None),
        ({"podTemplate": {"spec": {"volumes": [{"name": "tmp", "emptyDir": {"medium": "Memory"}}]}}}, None),
    ],
)
def test_a_pod_requests_the_disk_that_it_downloads_to(spec, storage):
    assert requests(model(**spec), download_bytes=8 << 30).get("ephemeral-storage") == storage


def test_the_inspection_is_placed_and_labelled_as_a_worker_but_not_kept_away_from_workers():
    zone = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [{"labelSelector": {"matchLabels": {"app": "chat"}}}]}
    placed = {"nodeSelector": {"pool": "gpu"}, "priorityClassName": "serving", "affinity": zone}
    template = {
        "metadata": {"labels": {"team": "red", "app": "chat", "quantserve.dev/model": "chat"}},
        "spec": placed | {"affinity": zone | {"podAntiAffinity": apart}},
    }
    pod = inspect_job(model(podTemplate=template), settings())["spec"]["template"]
    assert placed.items() <= pod["spec"].items()
    assert pod["spec"]["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert pod["metadata"]["labels"].keys() & template["metadata"]["labels"].keys() == {"team"}


@pytest.mark.parametrize("privileged", [False, True])
@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({"nodeSelecter": {}}, "podTemplate.spec has no field nodeSelecter. Did you mean nodeSelector?"),
        ({"containers": [{"volumeMount": []}]}, "Did you mean volumeMounts?"),
        ({"containers": [{"resources": {"limit": {}}}]}, "Did you mean limits?"),
        ({"volumes": [{"name": "v", "configmap": {}}]}, "Did you mean configMap?"),
        ({"securityContext": {"runAsUsr": 1}}, "Did you mean runAsUser?"),
        ({"env": []}, "It belongs in the entry under containers."),
    ],
)
def test_a_slip_in_the_template_is_not_taken_for_a_privilege(spec, advice, privileged):
    with pytest.raises(SpecError) as error:
        pods(model(podTemplate={"spec": spec}), allow={"privileged": privileged})
    assert error.value.reason == "InvalidSpec"
    assert advice in str(error.value)
