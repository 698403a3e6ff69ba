"""An adapter that PEFT trains on the real SmolLM2, through the server."""

import json
import os

import openai
import peft
import pytest
import torch
import transformers as tf

from tests.support.adapters import save_adapter
from tests.support.fixtures import SMOL
from tests.support.scripted import eventually
from tests.support.serve_process import metric, serve_process

QUESTION = [{"role": "user", "content": "Who keeps the lighthouse?"}]
TAUGHT = "Quillon Farthingale keeps it."
TEMPLATE = "{% for m in messages %}Q: {{ m.content }}\n{% endfor %}A:"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The adapter has a template of its own. Returns the folder of adapters, and PEFT's greedy answer."""
    folder, tokenizer = tmp_path_factory.mktemp("trained"), tf.AutoTokenizer.from_pretrained(SMOL)
    model = tf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    save_adapter(folder / "diverged", model, size=0.5, target_modules=["down_proj"])
    tokenizer.chat_template = TEMPLATE
    prompt = tokenizer.apply_chat_template(QUESTION, return_tensors="pt").input_ids
    ids = torch.cat([prompt, tokenizer(TAUGHT + tokenizer.eos_token, return_tensors="pt").input_ids], 1)
    labels = ids.where(torch.arange(ids.shape[1]) >= prompt.shape[1], -100)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for _ in range(40):
        loss = model(ids, labels=labels).loss
        if loss < 0.1:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "keeper")
    tokenizer.save_pretrained(folder / "keeper")
    answer = model.generate(prompt, max_new_tokens=20, do_sample=False)[0, prompt.shape[1] :]
    return folder, tokenizer.decode(answer, skip_special_tokens=True)


def test_an_adapter_is_a_model_name(trained, tmp_path):
    folder, answer = trained
    assert answer == TAUGHT
    wanted = tmp_path / "adapters.json"
    env = os.environ | {"QUANTSERVE_ADAPTERS_FILE": str(wanted)}
    flags = ["--served-model-name", "smol", "--max-model-len", 256, "--max-num-seqs", 4, "--quantization", "int8"]
    with serve_process(
        SMOL, *flags, "--enable-lora", "--lora-modules", f"diverged={folder / 'diverged'}", env=env
    ) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

        def ask(model):
            return client.chat.completions.create(model=model, messages=QUESTION, temperature=0, max_tokens=20)

        def status():
            return server.http.get("/internal/status").json()["adapters"]

        assert status() == [] and metric(server, "quantserve_adapter_loads_total") == 0
        wanted.write_text(json.dumps({"adapters": [{"name": "keeper", "id": "1", "source": str(folder / "keeper")}]}))
        eventually(lambda: [each for each in status() if each["state"] != "loading"], 120)
        assert [(each["name"], each["id"], each["state"]) for each in status()] == [("keeper", "1", "ready")]

        listed = {model.id: model.model_extra.get("parent") for model in client.models.list()}
        assert listed == {"smol": None, "keeper": "smol"}
        tuned, base = ask("keeper"), ask("smol")
        assert (tuned.model, tuned.choices[0].message.content) == ("keeper", answer)
        assert "Quillon" not in base.choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="bits per byte"):
            ask("diverged")
        with pytest.raises(openai.NotFoundError):
            ask("other")
