"""From `kubectl apply` to a right answer, with one replica across two pods."""

import json

import pytest

from e2e.support.checkpoints import HUB_ID, SMOL
from e2e.support.cluster import DISPOSABLE, kubectl, run, wait_for
from e2e.support.models import CHILDREN, name_of
from quantserve.kube import PODS

pytestmark = pytest.mark.anywhere

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def ask(client, gateway, release):
    """Asks through the gateway with the OpenAI SDK and with grpcurl."""

    def ask(model):
        answer = client.chat.completions.create(model=model, messages=QUESTION, temperature=0, max_tokens=16)
        assert "Paris" in answer.choices[0].message.content

        request = {"model": model, "messages": QUESTION, "temperature": 0, "max_tokens": 16}
        call = ["-H", f"authorization: Bearer {release.api_key}", "-d", json.dumps(request), gateway["grpc"]]
        events = run("grpcurl", "-plaintext", *call, "quantserve.v1.Inference/Generate").stdout
        deltas = [event.get("delta", {}) for event in json.loads("[" + events.replace("}\n{", "},{") + "]")]
        assert "Paris" in "".join(delta.get("text", "") for delta in deltas)

    return ask


def test_a_model_on_two_pods_answers_heals_and_leaves_nothing(api, deploy, ask):
    source = {"model": SMOL if DISPOSABLE else f"hf://{HUB_ID}", "quantization": "int4"}
    model = deploy("smol", **source, parallelism={"tensor": 2, "pods": 2})
    kubectl("wait", "qm/smol", "--for=condition=Ready", "--timeout=600s")
    ask("smol")
    assert "tp2 pp1 on 2 pods" in kubectl("get", "qm", "smol").stdout
    assert model.condition("Verified")["status"] == "True"
    (revision,) = model.status["revisions"]
    assert 0.5 < float(revision["bitsPerByte"]) < 2
    assert float(revision["allReduceGbps"]) > 0

    model.apply(**source, parallelism={"pipeline": 2, "pods": 2})
    assert model.await_settled().status["layout"] == "tp1 pp2 on 2 pods"
    ask("smol")

    group = model.pods()
    kubectl("delete", "pod", name_of(model.pods("member")[0]), "--wait=false")
    model.await_replaced(group)
    assert len(model.pods()) == 2
    ask("smol")

    def children():
        owners = ((each, each["metadata"].get("ownerReferences", [])) for kind in CHILDREN for each in api.select(kind))
        return [name_of(each) for each, references in owners if "smol" in (owner["name"] for owner in references)]

    assert len(children()) >= 6
    model.delete()
    wait_for("its children to go", lambda: not children())
    wait_for("its inspect pods to go", lambda: not api.select(PODS, "quantserve.dev/role=inspect"))
