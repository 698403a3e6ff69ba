"""What the API server makes of manifests, good and bad."""

import pytest
import yaml

from e2e.support.cluster import ROOT, kubectl
from e2e.support.models import manifest
from tests.support.operator import stored_models

pytestmark = [pytest.mark.anywhere, pytest.mark.usefixtures("release")]

ADAPTER = {"name": "a", "source": "file:///lora"}
INVALID = [
    ({"model": None}, "spec.model: Required value"),
    ({"model": "HuggingFaceTB/SmolLM2-135M"}, "must be hf://OWNER/NAME, pvc://CLAIM/PATH or file:///PATH"),
    ({"modelRevision": "main"}, "modelRevision applies only to a model from the hub"),
    ({"replica": 2}, 'unknown field "spec.replica"'),
    ({"replicas": -1}, "spec.replicas in body should be greater than or equal to 0"),
    ({"quantization": "int3"}, 'supported values: "int4"'),
    ({"servedNames": ["a@b"]}, "a served name holds letters"),
    ({"parallelism": {"tensor": 3, "pods": 2}}, "pods must divide tensor x pipeline"),
    ({"parallelism": {"tensor": 16, "pods": 1}, "accelerator": {}}, "more GPUs than accelerator.perNode"),
    ({"engine": {"gpuMemoryUtilization": 1.5}}, "gpuMemoryUtilization in body should be less than or equal to 1"),
    ({"engine": {"gpuMemoryUtilization": "90%"}}, "gpuMemoryUtilization in body should match"),
    ({"accelerator": {"memory": "80"}}, "must be a size with a unit"),
    ({"engine": {"extraArgs": ["--port=1"]}}, "the operator sets this flag itself"),
    ({"engine": {"extraArgs": ["--tensor_parallel_size", "2"]}}, "use spec.parallelism"),
    ({"speculative": {"method": "Draft"}}, "method Draft needs a model"),
    ({"verification": {"checks": [{"contains": "Paris"}]}}, "either a prompt or messages"),
    ({"verification": {"maxRegression": "5"}}, "maxRegression in body should match"),
    ({"rollout": {"canary": {"percent": 100}}}, "percent in body should be less than or equal to 99"),
    ({"adapters": [ADAPTER, ADAPTER]}, "Duplicate value"),
    ({"adapters": [ADAPTER | {"name": "invalid"}]}, "an adapter's name must differ from the model's"),
    ({"adapters": [ADAPTER], "servedNames": ["a"]}, "must not be among servedNames"),
    ({"adapters": [ADAPTER | {"revision": "main"}]}, "revision applies only to an adapter from the hub"),
    ({"autoscaling": {"minReplicas": 3, "maxReplicas": 2}}, "minReplicas must not exceed maxReplicas"),
    ({"podTemplate": {"tolerations": []}}, 'unknown field "spec.podTemplate.tolerations"'),
]


@pytest.mark.parametrize(("spec", "message"), INVALID, ids=[message[:40] for _, message in INVALID])
def test_an_invalid_manifest_is_refused_with_its_cause(spec, message):
    result = kubectl("create", "--dry-run=server", "-f", "-", input=manifest("invalid", **spec), check=False)
    assert result.returncode != 0
    assert message in result.stderr


def test_every_example_is_valid():
    examples = sorted((ROOT / "examples").rglob("*.yaml"))
    documents = [document for path in examples for document in yaml.safe_load_all(path.read_text())]
    result = kubectl("create", "--dry-run=server", "-f", "-", input=yaml.safe_dump_all(documents))
    assert result.stdout.count("created") == len(documents) > 0


def test_what_people_type_and_what_release_f998260_stored_is_valid():
    typed = manifest("typed", engine={"gpuMemoryUtilization": 0.9}, accelerator={"memory": "80GB"})
    stored = [manifest(body["metadata"]["name"]) | {"spec": body["spec"]} for body in stored_models()]
    kubectl("create", "--dry-run=server", "-f", "-", input=yaml.safe_dump_all([typed, *stored]))


def test_kubectl_explains_the_fields():
    assert "Ranks that share each layer" in kubectl("explain", "qm.spec.parallelism").stdout
