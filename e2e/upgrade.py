"""From an earlier release's chart and code to this one's. `make e2e-upgrade` unpacks that release and runs this."""

import json
import os
import re
from pathlib import Path

from openai import OpenAI

from e2e.support import checkpoints
from e2e.support.cluster import (
    CHART,
    LOCAL_IMAGE,
    NAMESPACE,
    ROOT,
    SYSTEM,
    Release,
    create_namespace,
    kubectl,
    run,
    values,
    wait_for,
)
from e2e.support.load import Load
from e2e.support.models import Model, name_of
from e2e.test_hub import Mirror, make_claim
from e2e.test_uninstall import health
from quantserve.kube import MODELS, Kind

WORK = Path(os.environ["E2E_WORK"])
PREVIOUS_IMAGE = "localhost/busybox:previous"
OTHER = "quantserve-e2e-other"
IMAGES = ("control", "cpu", "cuda")
KEYS = [{"name": "default"}, {"name": "team", "namespaces": [NAMESPACE]}]
ENGINE = {"dtype": "float32", "extraArgs": ["--kernels=reference"]}  # the earlier release's C is not compiled
KEPT_STATUS = ("currentRevision", "lastGoodRevision", "revisions", "servedNames", "format", "layout", "readyReplicas")


def install_previous(release):
    settings = values()
    settings["image"] = dict.fromkeys(IMAGES, PREVIOUS_IMAGE)
    settings["workers"] = {"podTemplate": settings["workers"]["podTemplate"]}
    settings["gateway"]["auth"]["keys"] = [*KEYS, {"name": "leaving"}]
    run("helm", "install", "quantserve", WORK / "previous/charts/quantserve", "-n", SYSTEM, "-f", "-", input=settings)
    for component in ("operator", "gateway"):
        release.await_rollout(component)


def stored(api, release):
    models = {}
    for each in api.select(MODELS, namespace=None):
        status = {field: each["status"].get(field) for field in KEPT_STATUS}
        ready = next(condition for condition in each["status"]["conditions"] if condition["type"] == "Ready")
        models[each["metadata"]["uid"]] = each["spec"], status, ready["status"], ready["reason"]
    names = api.get(Kind("v1", "configmaps"), "quantserve-served-names", SYSTEM)["data"]
    return models, names, release.secret("worker-key"), release.secret("gateway-keys")


def cached_weights(claim):
    files = (WORK / "cluster/data" / claim).rglob("*.safetensors")
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in files}


def test_an_upgrade_keeps_everything_and_fails_no_request(api):
    for name in (SYSTEM, NAMESPACE, OTHER):
        create_namespace(name)
    release = Release(api)
    install_previous(release)
    kubectl("patch", "secret", "quantserve-gateway-keys", "-p", '{"stringData": {"by-hand": "x"}}', namespace=SYSTEM)

    with Mirror() as mirror:
        mirror.publish(checkpoints.folder() / "talker")
        claim = make_claim("ReadWriteMany")
        spec = {
            "cache": {"claimName": claim},
            "servedNames": ["chat"],
            "engine": ENGINE,
            "verification": {"mode": "Warn"},
        }
        model = Model(api, "cached").apply(**mirror.spec, **spec).await_settled()
        rival = Model(api, "rival", OTHER).apply(servedNames=["chat", "spare"], replicas=0)
        rival.await_reason("CheckpointValid", "Inspected")
        before, weights, workers = stored(api, release), cached_weights(claim), model.pods()
        assert weights and len(before[0]) == len(before[1]) == 2
        del before[3]["leaving"]  # the upgrade takes it off the list

        url = f"http://{release.cluster_ip}:8000/v1"
        client = OpenAI(base_url=url, api_key=release.key(f"team.{NAMESPACE}"), max_retries=0, timeout=300)
        with client, Load(client, "chat", streams=2, pause=0.5) as load:
            load.check()
            flags = [f"--set=image.{name}={LOCAL_IMAGE}" for name in IMAGES]
            flags += ["--reset-then-reuse-values", f"--set-json=gateway.auth.keys={json.dumps(KEYS)}"]
            run("helm", "upgrade", "--install", "quantserve", CHART, "-n", SYSTEM, *flags)
            for component in ("operator", "gateway"):
                release.await_rollout(component)
            wait_for("the old pods to go", lambda: images_of(release.pods("gateway")) == {LOCAL_IMAGE})
            load.check()
            model.await_settled()
            assert stored(api, release) == before
            assert health(model.pods()) == health(workers)

            # The new operator heals the old revision, with its own image and from the cache alone.
            mirror.outage = "hang up"
            kubectl("delete", "pod", name_of(workers[0]), "--wait=false")
            model.await_replaced(workers)
            workers = model.pods()
            assert images_of(workers) == {PREVIOUS_IMAGE}
            assert stored(api, release) == before
            load.check()

            # That release takes no adapters, but can score for the gate.
            model.patch(adapters=[{"name": "tuned", "source": "file:///none"}], verification={"maxRegression": "0.01"})
            model.await_reason("AdaptersReady", "ReplicaTooOld")
            model.await_reason("RegressionGate", "Baseline")
            model.patch(adapters=None)

            mirror.outage = None
            run("bash", "-ec", re.search(r"```sh\n(.*?)```", (ROOT / "CHANGELOG.md").read_text(), re.S)[1])
            model.await_replaced(workers)
            assert images_of(model.pods()) == {LOCAL_IMAGE}
            assert model.condition("RegressionGate")["reason"] == "WithinLimit"

    assert len(set(load.answers)) == 1
    before[1]["tuned"] = f"{NAMESPACE}/cached"
    assert stored(api, release)[1:] == before[1:]
    assert cached_weights(claim) == weights


def images_of(pods):
    return {pod["spec"]["containers"][0]["image"] for pod in pods}
