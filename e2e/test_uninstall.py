"""Runs last, by its name: a reinstall gives the gateway a new address."""

from openai import OpenAI

from e2e.support.cluster import NAMESPACE, SYSTEM, kubectl, run, wait_for
from e2e.support.load import Load


def health(pods):
    """Without the rest of a pod, which the kubelet and the operator may update at any time."""
    return {
        pod["metadata"]["uid"]: (
            pod["metadata"].get("deletionTimestamp"),
            [(container["ready"], container["restartCount"]) for container in pod["status"]["containerStatuses"]],
        )
        for pod in pods
    }


def test_models_survive_an_uninstall_and_a_reinstall_for_one_namespace(release, deploy):
    model = deploy("survivor").await_settled()
    before, key = model.pods(), release.key("second")
    run("helm", "uninstall", "quantserve", "--namespace", SYSTEM)
    wait_for("the release to go", lambda: not release.pods("operator") + release.pods("gateway"))
    assert health(model.pods()) == health(before)

    # As the docs' install command, it has lost the list of keys. That revokes none, now or at the next upgrade.
    secrets = [release.secret(name) for name in ("worker-key", "gateway-keys")]
    for _ in range(2):
        release.upgrade(f"watchNamespaces={{{NAMESPACE}}}", keys=[{"name": "default"}])
        assert [release.secret(name) for name in ("worker-key", "gateway-keys")] == secrets
    for component in ("operator", "gateway"):
        account = f"--as=system:serviceaccount:{SYSTEM}:quantserve-{component}"
        for request, answer in [(("list", "pods"), "yes"), (("list", "pods", "-A"), "no"), (("get", "secrets"), "no")]:
            assert kubectl("auth", "can-i", *request, account, check=False).stdout.strip() == answer

    client = OpenAI(base_url=f"http://{release.cluster_ip}:8000/v1", api_key=key, max_retries=0)
    with client, Load(client, "survivor") as load:
        load.check()
        model.patch(engine={"maxNumSeqs": 8})
        model.await_replaced(before)
