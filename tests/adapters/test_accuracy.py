"""Adapters through the whole engine, against PEFT."""

import pytest
import torch

from quantserve import Engine
from tests.support.adapters import BASE, dense_model, peft_logprobs, save_adapter
from tests.support.fixtures import EXACT, QUICK, TINY, expected, layout, mean_kl, median_kl
from tests.support.tiny_models import random_tokens, save_tiny_model

IDS = expected("base")[0]


@pytest.mark.parametrize(
    ("base", "tensor", "pipeline"),
    [("base", 1, 1), ("base", 2, 2), ("gptq-4bit-actorder", 2, 1), ("bnb-nf4", 1, 1)],
)
def test_every_kind_on_reference_and_native_kernels(adapters, base, tensor, pipeline):
    model = dense_model(TINY / base)
    ids, base_truth = expected(base)
    truths = {name: peft_logprobs(model, folder, ids) for name, folder in adapters.items()}
    assert all(mean_kl(base_truth, truth) > 0.05 for truth in truths.values())
    truths[None] = base_truth
    options = {**QUICK, **layout(tensor, pipeline), "lora_modules": adapters, "max_loras": 2, "max_num_seqs": 2}
    with Engine(TINY / base, **EXACT, **options) as engine:
        for name, truth in truths.items():
            assert (engine.score(ids, adapter=name) - truth).abs().max() < 2e-3, name
    with Engine(TINY / base, device="cpu", **options) as engine:
        for name, truth in truths.items():
            assert mean_kl(truth, engine.score(ids, adapter=name)) <= 0.01, name


def test_recorded_decode_steps_follow_the_slots(adapters, base_model):
    with Engine(BASE, **QUICK, lora_modules=adapters, max_loras=1, max_num_batched_tokens=1) as engine:
        for name, folder in adapters.items():
            assert mean_kl(peft_logprobs(base_model, folder, IDS), engine.score(IDS, adapter=name)) <= 1e-3, name


@pytest.mark.parametrize(
    ("kind", "overrides", "config"),
    [
        ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "use_dora": True, "bias": "all"}),
        ("llama", {"attention_bias": True}, {"target_modules": ["k_proj", "o_proj"], "lora_bias": True}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"], "modules_to_save": ["model.norm"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        (
            "llama",
            {"tie_word_embeddings": True},
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {}, {"target_modules": r".*\.0\..*up_proj", "modules_to_save": ["down_proj"]}),
        ("phi3", {}, {"target_modules": "all-linear", "use_dora": True}),
        (
            "gemma3_text",
            {},
            {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["post_feedforward_layernorm"]},
        ),
        ("qwen3_5", {}, {"target_modules": r".*language_model.*(proj\w*)"}),
        ("qwen3_moe", {}, {"target_modules": ["q_proj", "o_proj"]}),
        ("deepseek_v3", {}, {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
        ("nemotron_h", {}, {"target_modules": ["in_proj", "q_proj"]}),
    ],
)
def test_other_families_and_options_pass_verification_too(tmp_path, kind, overrides, config):
    model = save_tiny_model(tmp_path / "base", kind, **overrides)
    adapter, ids = save_adapter(tmp_path / "adapter", model, **config), random_tokens(24)
    truth = peft_logprobs(model, adapter, ids)
    options = {"lora_modules": {"own": adapter}, "max_num_seqs": 4, "max_model_len": 64}
    with Engine(tmp_path / "base", **EXACT, **options, max_kl=1e-5) as engine:
        assert (engine.score(ids, adapter="own") - truth).abs().max() < 2e-3
        assert (engine.score(ids) - truth).abs().max() > 0.1
    with Engine(tmp_path / "base", **options, verify=False) as engine:
        assert median_kl(truth, engine.score(ids, adapter="own")) <= 0.01


def test_biases_are_added_once_when_ranks_split_the_inputs(tmp_path):
    model = save_tiny_model(tmp_path / "base", "llama", attention_bias=True, mlp_bias=True)
    configs = {
        "dora": {"target_modules": ["o_proj"], "use_dora": True, "bias": "all", "modules_to_save": ["down_proj"]},
        "own": {"target_modules": ["o_proj", "up_proj"], "lora_bias": True},
    }
    adapters = {name: save_adapter(tmp_path / name, model, **config) for name, config in configs.items()}
    with Engine(tmp_path / "base", **EXACT, **QUICK, **layout(2, 1), lora_modules=adapters, max_num_seqs=1) as engine:
        for name, folder in adapters.items():
            torch.testing.assert_close(
                engine.score(IDS, adapter=name), peft_logprobs(model, folder, IDS), atol=2e-3, rtol=0
            )
