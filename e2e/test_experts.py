"""From `kubectl apply` to right answers, with a real model's experts divided between two pods."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from e2e.support.checkpoints import GRANITE
from e2e.support.cluster import kubectl, wait_for

# What transformers answers, greedily and unquantized.
ANSWERS = {"What is the capital of France? Answer in one sentence.": "Paris", "What is 12 times 12?": "144"}
LAYERS, CHOSEN = 24, 8


def expert_tokens(leader):
    """By rank."""
    text = httpx.get(f"http://{leader['status']['podIP']}:8000/metrics").raise_for_status().text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {each.labels["rank"]: each.value for each in samples if each.name == "quantserve_expert_tokens_total"}


def test_granite_answers_with_its_experts_on_two_pods(deploy, client):
    model = deploy("granite", model=GRANITE, quantization="int4", parallelism={"tensor": 2, "pods": 2, "experts": True})
    kubectl("wait", "qm/granite", "--for=condition=Ready", "--timeout=600s")
    assert ["--enable-expert-parallel" in pod["spec"]["containers"][0]["command"] for pod in model.pods()] == [True] * 2
    model.await_reason("Verified", "Passed")
    assert "all 768 experts" in model.status["revisions"][0]["verification"]["message"]

    tokens = 0
    for question, expected in ANSWERS.items():
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        answer = client.chat.completions.create(model="granite", messages=messages, temperature=0, max_tokens=24)
        assert expected in answer.choices[0].message.content
        assert answer.choices[0].finish_reason == "stop"
        usage = answer.usage
        tokens += usage.total_tokens - usage.prompt_tokens_details.cached_tokens - 1  # the last is never read

    (leader,) = model.pods("leader")
    choices = tokens * LAYERS * CHOSEN
    wait_for("the experts' counts", lambda: sum(expert_tokens(leader).values()) == choices, 60)
    assert [0.3 < count / choices < 0.7 for count in expert_tokens(leader).values()] == [True] * 2
