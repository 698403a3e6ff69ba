"""spec.adapters changes under load. The adapters come from a mirror of the hub, so each pod fetches its own copy."""

import openai
import pytest
import torch
import transformers as tf

from e2e.support import checkpoints
from e2e.support.cluster import wait_for
from e2e.support.load import Load
from e2e.support.models import name_of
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


class Tuned:
    """A model that begins with no adapter, and the one name that its adapters get."""

    def __init__(self, client, deploy, hub, name, **shape):
        self._client, self._hub = client, hub
        spec = hub.spec | {"model": checkpoints.TALKER, "verification": {"mode": "Warn"}}  # it knows no English
        self.model = deploy(name, **spec, **shape).await_settled()
        self.name = f"{name}-tuned"

    def want(self, kind, state):
        """Returns the adapter's status."""
        self.model.patch(
            adapters=[{"name": self.name, "source": f"hf://{REPO}", "revision": self._hub.revisions[kind]}]
        )

        def reached():
            return next((each for each in self.model.status.get("adapters", []) if each["state"] == state), None)

        return wait_for(f"the adapter to be {state}", reached)

    def answers_as(self, kind):
        reply = self._client.completions.create(model=self.name, prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
        return (torch.tensor(reply.choices[0].logprobs.token_logprobs[1:]) - self._hub.truths[kind]).abs().mean() < 0.05

    def is_listed(self):
        return self.name in {each.id for each in self._client.models.list()}

    def is_dropped(self):
        logs = [self.model.kubectl("logs", name_of(pod)).stdout for pod in self.model.pods("leader")]
        return all(f"The adapter {self.name} is removed." in log for log in logs)

    def restarts(self):
        return {name_of(pod): pod["status"]["containerStatuses"][0]["restartCount"] for pod in self.model.pods()}


def test_an_adapter_is_added_replaced_refused_and_removed_under_load(client, deploy, hub):
    tuned = Tuned(client, deploy, hub, "twins", replicas=2)
    restarts = tuned.restarts()
    with Load(client, "twins", streams=1, pause=0.5) as on_base:
        status = tuned.want("first", "Ready")
        assert (status["version"], status["readyReplicas"]) == (hub.revisions["first"], 2)
        assert tuned.answers_as("first") and not tuned.answers_as("larger") and tuned.is_listed()

        with Load(client, tuned.name, streams=2) as on_adapter:
            on_adapter.check()
            tuned.want("larger", "Ready")
            assert tuned.answers_as("larger")
            on_adapter.check()

            status = tuned.want("bad", "Refused")
            assert status["reason"] == "UnsupportedAdapter" and "only LORA" in status["message"]
            assert tuned.answers_as("larger")
        assert len(set(on_adapter.answers)) == 2  # none changed its version half way

        tuned.model.patch(adapters=[])
        wait_for("the adapter to go", lambda: not tuned.is_listed())
        with pytest.raises(openai.NotFoundError):
            tuned.answers_as("larger")
        wait_for("the replicas to drop it", tuned.is_dropped)
    assert len(set(on_base.answers)) == 1
    assert tuned.restarts() == restarts


def test_each_pod_of_a_replica_fetches_its_own_copy(client, deploy, hub):
    tuned = Tuned(client, deploy, hub, "staged", parallelism={"pipeline": 2, "pods": 2})
    restarts = tuned.restarts()
    tuned.want("larger", "Ready")
    assert tuned.answers_as("larger") and tuned.restarts() == restarts
