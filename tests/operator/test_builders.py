import pytest

from quantserve_operator.builders.command import check_extra_args
from quantserve_operator.builders.pods import group_pods, inspect_job
from quantserve_operator.model import RESTARTED_AT
from quantserve_operator.spec import SpecError
from tests.support.operator import model, pods, revision, settings


def worker(**container):
    return {"spec": {"containers": [container]}}


def container(pod):
    return pod["spec"]["containers"][0]


def env(pod):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container(pod)["env"]}


def test_only_what_alters_the_pods_makes_a_revision():
    plain = model().revision_name
    assert plain == "0e330593"  # if this changes, an upgrade of the operator restarts every model
    same = [
        {"replicas": 3, "servedNames": ["other"], "autoscaling": {"maxReplicas": 2}},
        {"rollout": {"allowDowntime": True, "progressDeadlineSeconds": 5, "drainSeconds": 300}},
        {"accelerator": {"type": "GPU", "perNode": 8}, "verification": {"mode": "Enforce"}, "engine": {}},
    ]
    assert {model(**spec).revision_name for spec in same} == {plain}
    other = [{"modelRevision": "v2"}, {"rollout": {"drainSeconds": 1}}, {"annotations": {RESTARTED_AT: "now"}}]
    assert len({plain, *(model(**spec).revision_name for spec in other)}) == 4


def test_a_revision_keeps_the_command_that_it_was_made_with():
    made = revision(model()).model_copy(update={"command": ["quantserve", "serve", "--of-its-day"]})
    (pod,) = group_pods(model(), made, "g", settings())
    assert container(pod)["command"] == made.command


def test_a_revision_keeps_its_image_and_commits():
    chat = model(modelRevision="main", engine={"tokenizer": "hf://org/words"})
    (pod,) = group_pods(chat, revision(chat), "g", settings(cuda_image="cuda:2"))
    assert container(pod)["image"] == "cuda:1"
    pins = {"org/model", f"--revision={'a' * 40}", "--tokenizer=org/words", f"--tokenizer-revision={'b' * 40}"}
    assert pins <= set(container(pod)["command"])


@pytest.mark.parametrize(
    ("source", "argument"),
    [
        ("hf://org/model:Q4_K_M", "org/model:Q4_K_M"),
        ("pvc://store/llama:Q4_K_M", "/claims/store/llama:Q4_K_M"),
        ("s3://bucket/llama:Q4_K_M", "s3://bucket/llama:Q4_K_M"),
        ("pvc://store/llama.gguf", "/claims/store/llama.gguf"),
    ],
)
def test_a_gguf_is_named_as_on_the_command_line(source, argument):
    (pod,) = pods(model(model=source))
    assert container(pod)["command"][:3] == ["quantserve", "serve", argument]


@pytest.mark.parametrize(("ranks", "per_node", "count"), [(1, 8, 1), (8, 8, 1), (16, 8, 2), (9, 8, 3), (6, 4, 2)])
def test_the_fewest_equal_pods(ranks, per_node, count):
    group = pods(model(parallelism={"pipeline": ranks}, accelerator={"perNode": per_node}))
    assert [container(pod)["resources"]["limits"]["nvidia.com/gpu"] for pod in group] == [str(ranks // count)] * count
    assert ["readinessProbe" in container(pod) for pod in group] == [True] + [False] * (count - 1)
    assert {env(pod)["QUANTSERVE_LEADER_ADDRESS"].split(".")[0] for pod in group} == {group[0]["spec"]["hostname"]}


def test_any_name_gives_valid_dns_labels():
    (pod,) = pods(model("70b.llama-3.1-" + "x" * 49), group="abcdef")
    for label in (pod["spec"]["hostname"], pod["spec"]["subdomain"]):
        assert label[0].isalpha() and "." not in label and len(label) < 60


def test_templates_are_laid_over_each_other_but_not_over_the_pods_identity():
    chart = worker(env=[{"name": "HF_ENDPOINT", "value": "mirror"}, {"name": "NCCL_DEBUG", "value": "INFO"}])
    own = worker(
        name="anything",
        env=[{"name": "HF_ENDPOINT", "value": "mine"}, {"name": "QUANTSERVE_API_KEY", "value": ""}],
        resources={"limits": {"memory": "1Gi", "nvidia.com/gpu": 8}},
    )
    own["metadata"] = {"labels": {"queue": "a", "quantserve.dev/model": "another"}}
    (pod,) = pods(model(podTemplate=own), pod_template=chart)
    assert (env(pod)["HF_ENDPOINT"], env(pod)["NCCL_DEBUG"]) == ("mine", "INFO")
    assert "secretKeyRef" in env(pod)["QUANTSERVE_API_KEY"]
    assert container(pod)["name"] == "worker"
    assert container(pod)["resources"]["requests"] == {"cpu": "500m", "nvidia.com/gpu": "1"}
    assert {"queue": "a", "quantserve.dev/model": "chat"}.items() <= pod["metadata"]["labels"].items()


def test_one_claim_can_hold_both_the_model_and_the_cache():
    draft = {"method": "Draft", "model": "pvc://drafts"}
    (pod,) = pods(model(model="pvc://store/llama/", cache={"claimName": "store"}, speculative=draft))
    claims = [volume["persistentVolumeClaim"] for volume in pod["spec"]["volumes"] if "claim" in volume["name"]]
    assert claims == [{"claimName": "drafts", "readOnly": True}, {"claimName": "store", "readOnly": False}]
    assert container(pod)["command"][2] == "/claims/store/llama"
    assert '--speculative-config={"method": "draft_model", "model": "/claims/drafts"}' in container(pod)["command"]


def test_the_kubelet_expands_nothing_in_a_command():
    (pod,) = pods(model(engine={"chatTemplate": "$(QUANTSERVE_API_KEY)"}))
    assert "--chat-template=$$(QUANTSERVE_API_KEY)" in container(pod)["command"]


def test_a_flag_cannot_be_given_twice():
    check_extra_args(model(engine={"extraArgs": ["--max_model_len=5"]}).template)
    with pytest.raises(SpecError, match="--max-model-len"):
        check_extra_args(model(engine={"maxModelLen": 9, "extraArgs": ["--max_model_len=5"]}).template)
    with pytest.raises(SpecError, match="--quantization"):
        check_extra_args(model(quantization="int4", engine={"extraArgs": ["-qint8"]}).template)


@pytest.mark.parametrize("flag", ["-ep", "--enable_expert_parallel", "--no-enable-expert-parallel"])
def test_extra_args_may_not_contradict_parallelism_experts(flag):
    check_extra_args(model(engine={"extraArgs": [flag]}).template)
    for experts in (True, False):
        with pytest.raises(SpecError, match="another field sets"):
            check_extra_args(model(parallelism={"experts": experts}, engine={"extraArgs": [flag]}).template)


def test_parallelism_experts_changes_nothing_until_it_is_set():
    unset = model(parallelism={"tensor": 2})
    assert unset.revision_name == "b3559f65"
    assert "expert" not in str(inspect_job(unset, settings()))
    names = {model(parallelism={"tensor": 2, "experts": experts}).revision_name for experts in (True, False)}
    assert len(names | {unset.revision_name}) == 3


def test_equal_inspections_are_one_job_that_claims_no_gpu():
    def job(*name, **spec):
        return inspect_job(model(*name, **spec), settings())

    heavy = worker(resources={"limits": {"nvidia.com/gpu": 1}})
    assert job("a")["spec"] == job("b", replicas=2, podTemplate=heavy, verification={"maxKL": "0.2"})["spec"]
    assert job("a")["metadata"]["name"] == job("b")["metadata"]["name"]
    assert job()["metadata"]["name"] != job(annotations={RESTARTED_AT: "now"})["metadata"]["name"]


def test_a_claim_for_one_node_draws_the_inspection_to_its_workers():
    chosen = model(cache={"claimName": "disk"}, podTemplate={"spec": {"nodeSelector": {"gpu": "h100"}}})
    job = inspect_job(chosen, settings(), one_node=True)["spec"]["template"]
    (pod,) = group_pods(chosen, revision(chosen).model_copy(update={"one_node": True}), "g", settings())
    for field in "nodeSelector", "tolerations":
        assert job["spec"][field] == pod["spec"][field]
    (rule,) = job["spec"]["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert all(
        rule["labelSelector"]["matchLabels"].items() <= each["metadata"]["labels"].items() for each in (job, pod)
    )
    assert "limits" not in container(job)["resources"]


def test_the_inspection_gets_the_charts_limits_the_nodes_size_and_annotations_but_no_network():
    annotations = {"gke-gcsfuse/volumes": "true", "k8s.v1.cni.cncf.io/networks": "rdma"}
    chosen = model(accelerator={"memory": "24Gi", "perNode": 2}, podTemplate={"metadata": {"annotations": annotations}})
    job = inspect_job(chosen, settings(inspect_resources={"limits": {"memory": "2Gi"}}))["spec"]["template"]
    assert job["metadata"]["annotations"].keys() & annotations.keys() == {"gke-gcsfuse/volumes"}
    assert container(job)["resources"] == {"limits": {"memory": "2Gi"}, "requests": {"cpu": "100m"}}
    assert "--devices-per-node=2" in container(job)["command"]


def test_the_smallest_layout_is_taken_only_when_none_was_asked_for():
    problems = [{"code": "does_not_fit", "message": "Too big."}]
    found = {"ok": False, "problems": problems, "smallest_layout": {"tensor": 8, "pipeline": 2}}
    assert revision(model(), **found).layout == "tp8 pp2 on 2 pods"
    with pytest.raises(SpecError, match="Too big"):
        revision(model(parallelism={"tensor": 1}), **found)
    with pytest.raises(SpecError) as refusal:
        revision(model(), **found | {"problems": [{"code": "disk_full", "message": "Full."}, *problems]})
    assert refusal.value.reason == "DiskFull"


def pod_spec(**spec):
    return {"spec": spec}


ESCALATIONS = [
    (pod_spec(volumes=[{"name": "v", "hostPath": {"path": "/"}}]), {"host_path": True}),
    (pod_spec(serviceAccountName="cloud"), {"service_accounts": ["cloud"]}),
    (worker(resources={"limits": {"rdma/hca": 1}}), {"rdma": True}),
    (pod_spec(resourceClaims=[{"name": "nic", "resourceClaimName": "rdma"}]), {"rdma": True}),
    (worker(securityContext={"capabilities": {"add": ["IPC_LOCK"]}}), {"rdma": True}),
    ({"metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": "ib"}}}, {"rdma": True}),
    *(
        (template, {"privileged": True})
        for template in [
            pod_spec(hostNetwork=True),
            pod_spec(hostPID=True),
            pod_spec(nodeName="control-plane"),
            pod_spec(serviceAccount="admin"),
            pod_spec(automountServiceAccountToken=True),
            pod_spec(priorityClassName="system-node-critical"),
            pod_spec(securityContext={"runAsUser": 0}),
            pod_spec(securityContext={"sysctls": [{"name": "kernel.x", "value": "1"}]}),
            pod_spec(volumes=[{"name": "v", "nfs": {}}]),
            pod_spec(volumes=[{"name": "v", "projected": {"sources": [{"serviceAccountToken": {}}]}}]),
            pod_spec(initContainers=[{"name": "i", "securityContext": {"privileged": True}}]),
            worker(securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}),
            worker(securityContext={"seccompProfile": {"type": "Unconfined"}}),
            worker(ports=[{"hostPort": 80}]),
            worker(env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]),
            {"metadata": {"annotations": {"container.apparmor.security.beta.kubernetes.io/worker": "unconfined"}}},
        ]
    ),
]


@pytest.mark.parametrize(("template", "switch"), ESCALATIONS)
def test_each_privilege_needs_its_own_switch(template, switch):
    others = {"host_path": True, "rdma": True, "service_accounts": ["cloud"]}
    with pytest.raises(SpecError, match=r"workers\.allow\."):
        pods(model(podTemplate=template), allow={name: on for name, on in others.items() if name not in switch})
    assert pods(model(podTemplate=template), allow=switch)


def test_a_network_device_cannot_pose_as_the_accelerator():
    with pytest.raises(SpecError, match=r"workers\.allow\.rdma"):
        pods(model(accelerator={"resourceName": "rdma/hca"}))


def test_init_containers_are_restricted_too():
    (pod,) = pods(model(podTemplate=pod_spec(initContainers=[{"name": "fetch", "image": "fetch:1"}])))
    assert pod["spec"]["initContainers"][0]["securityContext"] == container(pod)["securityContext"]


@pytest.mark.parametrize("template", [worker(env="x"), worker(resources=[1]), pod_spec(securityContext="root")])
def test_a_misshapen_template_is_refused(template):
    with pytest.raises(SpecError, match="not shaped like a pod template"):
        pods(model(podTemplate=template))


def test_the_caches_claim_keeps_verifications_reference_beside_the_hubs_files():
    (pod,) = pods(model(cache={"claimName": "store"}))
    variables = {each["name"]: each.get("value") for each in container(pod)["env"]}
    assert variables["HF_HUB_CACHE"] == "/claims/store/hub"
    assert variables["QUANTSERVE_REFERENCE_CACHE"] == "/claims/store/references"
