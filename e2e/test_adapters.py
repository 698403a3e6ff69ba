"""spec.adapters changes under load. The adapters come from a mirror of the hub, so each pod fetches its own copy."""

import openai
import pytest
import torch
import transformers as tf

from e2e.support import checkpoints
from e2e.support.cluster import wait_for
from e2e.support.load import Load
from e2e.test_hub import Mirror
from tests.support.adapters import peft_logprobs, save_adapter
from tests.support.checkpoints import editing_json
from tests.support.hub import REPO

PROMPT = list(range(3, 200, 11))
KINDS = {
    "first": {"r": 4, "target_modules": ["q_proj", "down_proj"]},
    "larger": {"r": 16, "target_modules": "all-linear", "use_dora": True},
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """With a commit for each of KINDS, and PEFT's log-probabilities of the prompt. The commit "bad" is no LoRA."""
    folder = tmp_path_factory.mktemp("adapters")
    base = tf.AutoModelForCausalLM.from_pretrained(checkpoints.folder() / "talker", dtype=torch.float32)
    with Mirror() as hub:
        hub.revisions, hub.truths = {}, {}
        for kind, config in KINDS.items():
            hub.revisions[kind] = hub.publish(save_adapter(folder / kind, base, size=0.1, **config))
            hub.truths[kind] = peft_logprobs(base, folder / kind, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
        with editing_json(folder / "first", "adapter_config.json") as config:
            config["peft_type"] = "IA3"
        hub.revisions["bad"] = hub.publish(folder / "first")
        yield hub


def containers(model):
    return {(pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"]) for pod in model.pods()}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("twins", {"replicas": 2}), ("staged", {"parallelism": {"pipeline": 2, "pods": 2}})],
    ids=["two replicas", "two pods"],
)
def test_an_adapter_is_added_replaced_refused_and_removed_under_load(client, deploy, hub, name, shape):
    spec = hub.spec | {"model": checkpoints.TALKER, "verification": {"mode": "Warn"}}  # random weights know no English
    model = deploy(name, **spec, **shape).await_settled()
    started = containers(model)
    tuned = f"{name}-tuned"

    def want(kind, state):
        model.patch(adapters=[{"name": tuned, "source": f"hf://{REPO}", "revision": hub.revisions[kind]}])

        def reached():
            return next((each for each in model.status.get("adapters", []) if each["state"] == state), None)

        return wait_for(f"the adapter to be {state}", reached)

    def answers_as(kind):
        reply = client.completions.create(model=tuned, prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
        return (torch.tensor(reply.choices[0].logprobs.token_logprobs[1:]) - hub.truths[kind]).abs().mean() < 0.05

    def listed():
        return {each.id for each in client.models.list()}

    with Load(client, name, streams=1, pause=0.5) as on_base:
        status = want("first", "Ready")
        assert (status["version"], status["readyReplicas"]) == (hub.revisions["first"], shape.get("replicas", 1))
        assert answers_as("first") and not answers_as("larger") and tuned in listed()

        with Load(client, tuned, streams=2, pause=0.5) as on_adapter:
            on_adapter.check()
            want("larger", "Ready")
            assert answers_as("larger")
            on_adapter.check()

            status = want("bad", "Refused")
            assert status["reason"] == "UnsupportedAdapter" and "only LORA" in status["message"]
            assert answers_as("larger")
        assert len(set(on_adapter.answers)) == 2  # none changed its version half way

        model.patch(adapters=[])
        wait_for("the adapter to go", lambda: tuned not in listed())
        with pytest.raises(openai.NotFoundError):
            answers_as("larger")
        wait_for("the replicas to drop it", lambda: all("is removed" in log for log in logs(model)))
    assert len(set(on_base.answers)) == 1
    assert containers(model) == started


def logs(model):
    return [model.kubectl("logs", pod["metadata"]["name"]).stdout for pod in model.pods("leader")]
