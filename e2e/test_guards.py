"""The regression gate and canaries, in front of real replicas."""

import itertools
import json
import math

import pytest
from openai import OpenAI

from e2e.support import checkpoints
from e2e.support.checkpoints import SMOL
from e2e.support.cluster import SYSTEM, kubectl, wait_for
from e2e.support.models import name_of
from quantserve_operator.texts import LEAD_IN, built_in_texts

TEXTS = built_in_texts().passages[:4]


def true_bits_per_byte():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = checkpoints.folder() / "smol"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
    )
    bits = 0
    for text in TEXTS:
        labels = (ids := torch.tensor([tokenizer.encode(LEAD_IN + text)])).clone()
        labels[0, : len(tokenizer.encode(LEAD_IN))] = -100
        with torch.no_grad():
            bits += model(ids, labels=labels).loss.item() * (labels >= 0).sum().item() / math.log(2)
    return bits / len("".join(TEXTS).encode())


def answerer(client, model, conversation, length=20):
    """The fingerprint of the revision that answers. A failed request raises."""
    prompt = [conversation % 100, conversation // 100 % 100, *[7] * (length - 2)]
    return client.completions.create(model=model.name, prompt=prompt, max_tokens=1).system_fingerprint


def answerers_until(client, model, kind, reason, **request):
    """Begins conversation after conversation until the condition has that reason."""
    conversations, seen = itertools.count(), set()

    def is_reached():
        seen.update(answerer(client, model, next(conversations), **request) for _ in range(2))
        return model.condition(kind).get("reason") == reason

    wait_for(f"{model.name}'s {kind} to say {reason}", is_reached)
    return seen


def events(model):
    found = json.loads(kubectl("get", "events", f"--field-selector=involvedObject.name={model.name}", "-ojson").stdout)
    return {event["reason"] for event in found["items"]}


def test_a_subtly_worse_revision_passes_verification_and_is_stopped_by_the_gate(client, deploy, request):
    model = deploy("gated", model=SMOL, quantization="int8")
    truth = true_bits_per_byte()
    pods, serving = model.await_settled().pods(), model.status["currentRevision"]
    fingerprint = answerer(client, model, 0)

    model.patch(quantization="int4", verification={"maxRegression": "0.01", "textsFrom": {"configMapName": "texts"}})
    assert "no ConfigMap texts" in model.await_reason("Progressing", "RolloutBlocked")["message"]
    request.addfinalizer(lambda: kubectl("delete", "configmap", "texts"))
    kubectl("create", "configmap", "texts", *(f"--from-literal={index}={text}" for index, text in enumerate(TEXTS)))

    assert answerers_until(client, model, "RegressionGate", "Regressed") == {fingerprint}
    worse = next(each for each in model.status["revisions"] if each["name"] != serving)
    figures = worse["comparison"]
    print(f"transformers: {truth:.5g}; the gate: {figures}")
    assert worse["verification"]["passed"]
    assert float(figures["servingBitsPerByte"]) == pytest.approx(truth, rel=0.01)
    assert 1.01 < float(figures["bitsPerByte"]) / float(figures["servingBitsPerByte"]) < 1.2
    ready = model.condition("Ready")
    assert ready["reason"] == "ServingPreviousRevision"
    assert figures["bitsPerByte"] in ready["message"] and figures["servingBitsPerByte"] in ready["message"]
    wait_for("the worse replica to go", lambda: list(map(name_of, model.pods())) == list(map(name_of, pods)))


def test_a_canary_gets_its_share_and_is_promoted_and_a_failing_one_is_rolled_back(client, deploy, release):
    model = deploy("tried", rollout={"canary": {"percent": 30}}).await_settled()
    old = answerer(client, model, 0)

    model.patch(quantization="int8")
    answerers_until(client, model, "Progressing", "Canary")
    assert "Canary" in kubectl("get", "qm", model.name).stdout
    for pod in release.pods("gateway"):  # each learns of it in its own time
        with OpenAI(base_url=f"http://{pod['status']['podIP']}:8000/v1", api_key=release.api_key) as one:
            wait_for("the canary to answer", lambda: {answerer(one, model, each) for each in range(40)} != {old})
    sides = [answerer(client, model, each) for each in range(300)]
    (new,) = set(sides) - {old}
    print(f"the canary's share: {sides.count(new)} of {len(sides)}")
    assert 0.18 < sides.count(new) / len(sides) < 0.42  # 4.5 standard deviations
    assert [answerer(client, model, each) for each in range(40)] == sides[:40]

    started_at = model.status["canary"]["startedAt"]
    kubectl("delete", "pod", *map(name_of, release.pods("operator")), namespace=SYSTEM)
    model.patch(rollout={"canary": {"percent": 50}})
    wait_for("the next operator", lambda: model.status.get("canary", {}).get("requests", 0) >= sides.count(new))
    canary = model.status["canary"]
    assert (canary["percent"], canary["startedAt"], canary["errors"]) == (50, started_at, 0)

    model.patch(rollout={"canary": {"seconds": 1}})
    answerers_until(client, model, "Progressing", "Complete")
    pods = model.await_settled().pods()
    assert {answerer(client, model, each) for each in range(40)} == {new}

    # This one verifies, and then refuses the prompts that users send.
    model.patch(engine={"maxModelLen": 64}, rollout={"canary": {"seconds": None}})
    assert answerers_until(client, model, "Progressing", "RolloutFailed", length=100) == {new}
    assert "CanaryFailed" in model.condition("Progressing")["message"]
    wait_for("the canary to go", lambda: list(map(name_of, model.pods())) == list(map(name_of, pods)))
    assert {"Canary", "CanaryPromoted", "CanaryFailed"} <= events(model)
