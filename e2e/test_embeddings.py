"""An embedder on the cluster."""

from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from e2e.support.cluster import wait_for
from e2e.test_object_store import NODE1, spec_with
from tests.support.stores import BUCKET, Minio, upload

HUB_ID = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A cat sleeps.", "A kitten naps.", "Taxes are due in April."]
COSINES = [0.7135, -0.0171]  # of the first with the others, by sentence-transformers


def test_an_embedder_is_verified_sleeps_and_wakes_for_a_request(client, deploy, tmp_path):
    with Minio(tmp_path, NODE1) as minio:
        folder = Path(snapshot_download(HUB_ID, allow_patterns=["*.json", "model.safetensors"]))
        upload(minio.bucket(), folder, "embedder")
        spec = spec_with("embedder-store", minio.variables) | {"model": f"s3://{BUCKET}/embedder"}
        model = deploy("embedder", **spec, autoscaling={"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 1})
        model.await_reason("Ready", "ScaledToZero")
        assert model.condition("Verified")["status"] == "True"
        wait_for("its pods to go", lambda: not model.pods())

        vectors = np.array([each.embedding for each in client.embeddings.create(model="embedder", input=TEXTS).data])
    cat, kitten, taxes = vectors
    np.testing.assert_allclose([cat @ kitten, cat @ taxes], COSINES, atol=0.005)
