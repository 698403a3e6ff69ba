"""A cluster whose GPUs are all taken. Each node advertises one, with no device behind it."""

from e2e.support.cluster import kubectl, wait_for
from e2e.support.load import Load
from e2e.support.models import name_of

# Computes on the CPU, but occupies a GPU as far as the scheduler knows.
HOLDS_A_GPU = {"spec": {"containers": [{"resources": {"limits": {"nvidia.com/gpu": 1}}}]}}


def test_a_rollout_on_a_full_cluster_goes_one_by_one_and_a_bad_one_is_undone(client, deploy):
    model = deploy("full", replicas=2, podTemplate=HOLDS_A_GPU).await_settled()
    with Load(client, "full") as load:
        old = model.pods()
        model.patch(engine={"maxNumSeqs": 8})
        model.await_replaced(old)
        good = model.status["lastGoodRevision"]
        load.check()

        model.patch(verification={"maxKL": "1e-12"})  # less than rounding alone causes
        assert "VerificationFailed" in model.await_reason("Progressing", "RolloutFailed")["message"]
        wait_for("both replicas to be back", lambda: model.status["readyReplicas"] == 2)
        assert [pod["metadata"]["labels"]["quantserve.dev/revision"] for pod in model.pods()] == [good, good]


def test_a_sole_replica_is_taken_down_only_with_allow_downtime(deploy):
    on_one_node = {"spec": HOLDS_A_GPU["spec"] | {"nodeSelector": {"kubernetes.io/hostname": "node2"}}}
    model = deploy("sole", podTemplate=on_one_node).await_settled()
    old = model.pods()
    model.patch(engine={"maxNumSeqs": 8})
    assert "allowDowntime" in model.await_reason("Progressing", "RolloutBlocked")["message"]
    assert "Insufficient nvidia.com/gpu" in model.await_reason("Scheduled", "Unschedulable")["message"]
    assert model.condition("Ready")["status"] == "True"

    model.patch(rollout={"allowDowntime": True})
    model.await_replaced(old)


def test_a_quota_counts_as_a_full_cluster(deploy):
    kubectl("create", "quota", "one-gpu", "--hard=requests.nvidia.com/gpu=1")
    try:
        model = deploy("rationed", podTemplate=HOLDS_A_GPU).await_settled()
        old = model.pods()
        model.patch(engine={"maxNumSeqs": 8})
        model.await_reason("Progressing", "RolloutBlocked")
        model.await_reason("Scheduled", "QuotaExceeded")
        model.patch(rollout={"allowDowntime": True})
        model.await_replaced(old)
    finally:
        kubectl("delete", "quota", "one-gpu")


def test_gpu_pods_carry_what_nccl_needs(deploy):
    # A scheduling gate keeps the pods as they were made, to be looked at.
    held = {"spec": {"schedulingGates": [{"name": "example.com/queue"}]}}
    model = deploy("gpus", accelerator={"perNode": 2}, parallelism={"tensor": 2, "pipeline": 2}, podTemplate=held)
    pods = wait_for("two pods", lambda: len(pods := model.pods()) == 2 and pods)
    for pod in pods:
        (worker,) = pod["spec"]["containers"]
        assert worker["resources"]["limits"]["nvidia.com/gpu"] == "2"
        assert "--device=cuda" in worker["command"]
        assert {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "QUANTSERVE_POD_IP"} <= {each["name"] for each in worker["env"]}
        (shm,) = (mount["name"] for mount in worker["volumeMounts"] if mount["mountPath"] == "/dev/shm")
        assert {"name": shm, "emptyDir": {"medium": "Memory"}} in pod["spec"]["volumes"]
        assert not any("projected" in volume for volume in pod["spec"]["volumes"]), "it has a service-account token"

        # The namespace enforces `restricted`: the same pod passes a dry run, and fails one as root.
        copy = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"{name_of(pod)}-copy"}, "spec": pod["spec"]}
        kubectl("create", "--dry-run=server", "-f", "-", input=copy)
        copy["spec"]["securityContext"]["runAsUser"] = 0
        assert "restricted" in kubectl("create", "--dry-run=server", "-f", "-", input=copy, check=False).stderr
