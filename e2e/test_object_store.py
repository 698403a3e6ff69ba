"""Models from an object store: here MinIO, which the test runs on the first node's address."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save

from e2e.support.cluster import kubectl
from e2e.support.models import host_pids, name_of
from tests.support.fixtures import TINY
from tests.support.stores import BUCKET, Minio

NODE1 = "10.200.0.1"
URL = f"s3://{BUCKET}/tiny"


@pytest.fixture
def minio(tmp_path):
    """It holds the tiny model, with a file for each of two stages."""
    tensors = load_file(TINY / "base/model.safetensors")
    index = {name: "0.safetensors" if "embed" in name or "layers.0." in name else "1.safetensors" for name in tensors}
    with Minio(tmp_path, NODE1) as minio:
        bucket = minio.bucket()
        bucket.put("tiny/config.json", TINY / "base/config.json")
        bucket.put("tiny/model.safetensors.index.json", json.dumps({"weight_map": index}).encode())
        for file in set(index.values()):
            bucket.put(f"tiny/{file}", save({name: tensors[name] for name in tensors if index[name] == file}))
        yield minio


def spec_with(secret, variables):
    body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": secret}, "stringData": variables}
    kubectl("apply", "-f", "-", input=body)
    return {"model": URL, "podTemplate": {"spec": {"containers": [{"envFrom": [{"secretRef": {"name": secret}}]}]}}}


def test_a_model_in_a_bucket_is_pinned_served_and_never_swapped(client, deploy, minio):
    model = deploy("stored", **spec_with("store", minio.variables), parallelism={"pipeline": 2, "pods": 2})
    refused = deploy("refused", **spec_with("wrong-key", minio.variables | {"AWS_SECRET_ACCESS_KEY": "hunter2"}))
    assert "SignatureDoesNotMatch" in refused.await_reason("CheckpointValid", "StoreAccessDenied")["message"]
    (pod,) = model.await_settled().pods("leader")
    pin = model.status["revisions"][0]["commits"]["model"]
    assert f"--revision={pin}" in pod["spec"]["containers"][0]["command"]
    answer = client.completions.create(model="stored", prompt=[1, 2, 3], max_tokens=4, extra_body={"ignore_eos": True})
    assert answer.usage.completion_tokens == 4

    held = []
    for each in (pod, *model.pods("member")):
        cache = Path(f"/proc/{host_pids(each)[0]}/root/tmp/.cache/huggingface/hub")
        held.append({path.name for path in cache.glob(f"*/snapshots/{pin}/*.safetensors")})
    assert held == [{"0.safetensors"}, {"1.safetensors"}]

    shown = model.describe() + refused.describe() + model.kubectl("logs", name_of(pod)).stdout
    assert not [secret for secret in (minio.key_id, minio.secret, "hunter2") if secret in shown]

    minio.bucket().put("tiny/generation_config.json", b'{"temperature": 0.1}')
    kubectl("delete", "pod", name_of(pod), "--wait=false")
    assert "restartedAt" in model.await_reason("Ready", "StoreChanged")["message"]
