"""What is refused from headers, what verification withholds, and adapters as trainers save them."""

import json
import shutil

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from quantserve import Engine
from quantserve.errors import InvalidRequest, OptionError, VerificationError
from quantserve.models.adapters.slots import AdapterSlots
from quantserve.options import TextOptions, make_options
from quantserve.plan import make_plan
from quantserve.plan.verdict import judge
from tests.support.adapters import BASE, save_adapter
from tests.support.checkpoints import editing_json, editing_tensors
from tests.support.fixtures import QUICK, SMOL
from tests.support.tiny_models import random_tokens, save_tiny_model

WEIGHTS = "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
PROMPT = random_tokens(12)


@pytest.fixture
def own(adapters, tmp_path):
    return shutil.copytree(adapters["plain"], tmp_path / "own")


def problems(adapter, base=BASE, **options):
    found = make_plan(make_options(base, lora_modules={"own": adapter}, **options)).problems
    assert all(problem.message.startswith("The adapter own: ") for problem in found)
    return " ".join(f"[{problem.code}] {problem.message}" for problem in found)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "only LORA"),
        ({"task_type": "SEQ_CLS"}, "only CAUSAL_LM"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base"),
        ({"layer_replication": [[0, 2]]}, "'layer_replication'"),
        ({"alora_invocation_tokens": [5]}, "'alora_invocation_tokens'"),
        ({"trainable_token_indices": [5]}, "'trainable_token_indices'"),
        ({"use_next_years_method": True}, "'use_next_years_method'"),
        ({"use_dora": True}, "config promises"),
        ({"modules_to_save": ["lm_head"]}, "config promises"),
        ({"target_modules": "("}, "regular expression"),
        ({"r": 4}, "gives it rank 4"),
        ({"lora_alpha": "16"}, "lora_alpha in adapter_config.json must be"),
        ({"use_rslora": "false"}, "true or false"),
        ({"alpha_pattern": {"(": 1}}, "regular expressions"),
    ],
)
def test_an_option_that_we_lack_is_refused(own, change, words):
    with editing_json(own, "adapter_config.json") as config:
        config |= change
    assert words in problems(own)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: t.update({k.replace("q_proj", "query"): t.pop(k) for k in list(t)}), "has no module"),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "lacks lora_A or lora_B"),
        (lambda t: t.update({f"{Q}.lora_E": torch.ones(8)}), "no tensor of a LoRA"),
        (lambda t: t.update({f"{Q}.lora_B.weight": torch.ones(128, 8, dtype=torch.int8)}), "as floats"),
        (lambda t: t.update({"base_model.model.lm_head.weight": torch.ones(258, 128)}), "resized"),
        (lambda t: [t.pop(name) for name in list(t) if ".0." in name], "config promises"),
        (lambda t: t.clear(), "no module that is served"),
    ],
)
def test_a_tensor_with_no_place_is_refused(own, edit, words):
    with editing_tensors(own, WEIGHTS) as tensors:
        edit(tensors)
    assert words in problems(own)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"hidden_size": 64}, "needs"),
        ({"num_hidden_layers": 1}, "no module"),
        ({"num_hidden_layers": 3}, "fewer layers"),
    ],
)
def test_an_adapter_of_another_base_is_refused(base_model, tmp_path, sizes, words):
    adapter = save_adapter(tmp_path / "own", base_model, target_modules=["q_proj"])
    save_tiny_model(tmp_path / "other", "llama", **sizes)
    found = problems(adapter, tmp_path / "other")
    assert "[adapter_mismatch]" in found and words in found and "trained on" in found


@pytest.mark.parametrize("targets", [r".*\.(q|v)_proj", ["self_attn.q_proj"]])
def test_a_deeper_base_is_refused_however_the_targets_are_named(base_model, tmp_path, targets):
    save_tiny_model(tmp_path / "deep", "llama", num_hidden_layers=3)
    assert "fewer layers" in problems(
        save_adapter(tmp_path / "own", base_model, target_modules=targets), tmp_path / "deep"
    )


def test_an_adapter_ends_with_its_own_token_and_may_not_bring_new_ones(tmp_path):
    model = save_tiny_model(tmp_path / "base", "llama", vocab_size=49216, eos_token_id=0, hidden_size=16)
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOL, eos_token="<|endoftext|>")
    tokenizer.save_pretrained(tmp_path / "base")
    own, chat = save_adapter(tmp_path / "own", model, target_modules=["q_proj"]), [{"role": "user", "content": "Hi"}]
    options = make_options(tmp_path / "base", lora_modules={"own": own})

    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|pad|>"})
    tokenizer.save_pretrained(own)
    text = judge(options, TextOptions())[1].adapters["own"]
    assert text.template.encode(chat) == tokenizer.apply_chat_template(chat).input_ids
    assert text.end_ids == {tokenizer.eos_token_id}

    tokenizer.add_special_tokens({"eos_token": "<|eot|>"})
    tokenizer.save_pretrained(own)
    assert "'<|eot|>' as token 49153" in judge(options, TextOptions())[0].problems[0].message
    with editing_json(own, "adapter_config.json") as config:
        config["base_model_name_or_path"] = "base"
    plan, text = judge(make_options(own), TextOptions())
    assert not plan.problems and tokenizer.eos_token_id in text.generation.stop_token_ids


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("deepseek_v3", {"target_modules": ["kv_b_proj"]}),
        ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["q_norm"]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
def test_a_module_that_takes_no_adapter_is_refused(tmp_path, kind, config):
    adapter = save_adapter(tmp_path / "own", save_tiny_model(tmp_path / "base", kind), **config)
    assert "[unsupported_adapter]" in problems(adapter, tmp_path / "base")


def test_a_tower_may_be_adapted_only_if_it_is_not_served(tmp_path):
    model = save_tiny_model(tmp_path / "base", "qwen2_5_vl")
    adapter = save_adapter(tmp_path / "own", model, target_modules=["up_proj"])
    assert "--language-model-only" in problems(adapter, tmp_path / "base")
    assert not problems(adapter, tmp_path / "base", language_model_only=True)


def test_the_rank_limit_and_a_missing_adapter(own):
    assert "over --max-lora-rank 4" in problems(own, max_lora_rank=4)
    assert "not found" in problems(own / "nowhere")
    assert "adapter_config.json" in problems(BASE)


@pytest.mark.parametrize(
    ("trained_on", "served_on", "warns"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", "Meta-Llama-3.1-8B-Instruct-AWQ-INT4", False),
        ("unsloth/qwen2.5-7b-instruct-unsloth-bnb-4bit", "Qwen2.5-7B-Instruct", False),
        ("Qwen/Qwen2.5-7B", "checkpoint", False),
        ("Qwen/Qwen2.5-7B", "Qwen2.5-7B-Instruct", True),
        ("meta-llama/Llama-3-8B", "Llama-3.1-8B", True),
    ],
)
def test_a_base_of_the_same_shape_and_another_name_is_a_warning(own, tmp_path, trained_on, served_on, warns):
    (tmp_path / served_on).symlink_to(BASE)
    with editing_json(own, "adapter_config.json") as config:
        config["base_model_name_or_path"] = trained_on
    plan = make_plan(make_options(tmp_path / served_on, lora_modules={"own": own}))
    assert any(warning.code == "other_base" for warning in plan.warnings) == warns


@pytest.mark.parametrize("given", [["path"], ["=path"], ["a="], ["a=x", "a=y"], {"a=b": "x"}, ['{"name": "a"}'], 5])
def test_lora_modules_needs_names_and_sources(given):
    with pytest.raises(OptionError, match="lora_modules"):
        make_options(BASE, lora_modules=given)


def test_as_trainers_save_it(adapters, own, tmp_path):
    """In a pickle, with PEFT's name for a loaded adapter and a trainer's wrappers, and a config saved on Windows."""
    tensors = load_file(own / WEIGHTS)
    (own / WEIGHTS).unlink()
    names = {name: name.replace(".weight", ".default.weight").replace(".mlp", "._orig_mod.mlp") for name in tensors}
    torch.save({names[name]: tensor for name, tensor in tensors.items()}, own / "adapter_model.bin")
    text = (own / "adapter_config.json").read_text()
    (own / "adapter_config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    modules = [json.dumps({"name": "own", "path": str(own)}), f"plain={adapters['plain']}"]
    with Engine(BASE, **QUICK, lora_modules=modules) as engine:
        assert torch.equal(engine.score(PROMPT, adapter="own"), engine.score(PROMPT, adapter="plain"))
        with pytest.raises(InvalidRequest, match="Choose from own, plain"):
            engine.generate(PROMPT, adapter="other")


def test_an_adapter_brings_its_base(adapters, own, tmp_path):
    (tmp_path / "its-base").symlink_to(BASE)
    with editing_json(own, "adapter_config.json") as config:
        config["base_model_name_or_path"] = "its-base"
    with Engine(own) as alone, Engine(BASE, **QUICK, lora_modules=adapters) as beside:
        assert torch.equal(alone.score(PROMPT), beside.score(PROMPT, adapter="plain"))
    with editing_json(own, "adapter_config.json") as config:
        config["base_model_name_or_path"] = "/gone"
    assert "is an adapter of /gone" in make_plan(make_options(own)).problems[0].message


@pytest.mark.parametrize(("value", "words"), [(torch.nan, "holds NaN"), (1e30, "beyond float16")])
def test_a_damaged_adapter_is_withheld_and_harms_no_other(adapters, own, value, words):
    with editing_tensors(own, WEIGHTS) as tensors:
        tensors[f"{Q}.lora_B.weight"][3, 1] = value
    with Engine(BASE, **QUICK, lora_modules=adapters) as engine:
        sound = [engine.score(PROMPT, adapter=name) for name in (None, "dora")]
    with Engine(BASE, lora_modules={"own": own, "dora": adapters["dora"]}, max_loras=1) as engine:
        with pytest.raises(InvalidRequest, match=f"own is not served. It failed verification.*{words}"):
            engine.generate(PROMPT, adapter="own")
        assert all(map(torch.equal, sound, [engine.score(PROMPT, adapter=name) for name in (None, "dora")]))
    with pytest.raises(VerificationError, match=words):
        Engine(own)


def test_verification_catches_an_adapter_that_is_applied_wrongly(adapters, monkeypatch):
    monkeypatch.setattr(AdapterSlots, "fill", lambda *_: None)
    with Engine(BASE, lora_modules=adapters, max_kl=0.02) as engine:
        for name in adapters:
            with pytest.raises(InvalidRequest, match="Mean KL from the reference"):
                engine.score(PROMPT, adapter=name)
