"""Gemma, Phi, Mistral, gpt-oss, DeepSeek and Nemotron under the real engine, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file

from quantserve import Engine
from quantserve.engine.scheduler import Scheduler
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.host_memory import round_up
from tests.support.checkpoints import encode, save
from tests.support.encoders import ct_packed
from tests.support.fixtures import EXACT, mean_kl, median_kl
from tests.support.threaded_ranks import ThreadedRanks, plan_for, reference_logprobs, step_inputs
from tests.support.tiny_models import (
    TEXT_FAMILIES,
    edit_config,
    edit_tensors,
    random_tokens,
    save_quantized_model,
    save_tiny_model,
    true_logprobs,
)

SMALL = {"max_num_seqs": 2, "max_model_len": 320, "kv_cache_memory_bytes": 2**23}
GREEDY = {"temperature": 0, "ignore_eos": True}
TOKENS = random_tokens(40)
WITH_EXPERTS = {"deepseek_v3", "gemma4_moe", "gpt_oss", "mistral4", "nemotron3"}


def kl(kind, truth, found):
    return median_kl(truth, found) if kind in WITH_EXPERTS else mean_kl(truth, found)


@pytest.fixture
def one_preemption(monkeypatch):
    """Of the first sequence to have answered three tokens."""
    schedule = Scheduler.schedule

    def preempting(scheduler):
        for sequence in scheduler.running:
            if len(sequence.tokens) == sequence.prompt_length + 3 and not scheduler._stats.preemptions:
                scheduler._preempt(sequence)
        return schedule(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", preempting)


@pytest.mark.parametrize("kind", TEXT_FAMILIES)
def test_chunked_prefill_a_prefix_hit_and_a_preemption(tmp_path, one_preemption, kind):
    model = save_tiny_model(tmp_path, kind)
    shared = random_tokens(260 if kind.startswith("nemotron") else 50)  # states are kept every 256 tokens
    prompts = [shared + random_tokens(9, seed) for seed in (1, 2)]
    with Engine(tmp_path, **EXACT, **SMALL, verify=False, max_num_batched_tokens=len(shared) // 4) as engine:
        answers = [engine.generate([prompt], max_tokens=6, logprobs=5, **GREEDY)[0] for prompt in prompts]
        stats = engine._replica.engine.stats
    assert stats.preemptions == 1
    assert stats.prefix_hits >= len(shared) // 16 * 16
    for prompt, answer in zip(prompts, answers, strict=True):
        truth = true_logprobs(model, prompt + answer.token_ids[:-1])[len(prompt) - 1 :]
        for row, scored in zip(truth, answer.logprobs, strict=True):
            found = {top.token_id: top.logprob for top in scored.top}
            assert found == pytest.approx({token: row[token].item() for token in found}, abs=2e-3)


@pytest.mark.parametrize("kind", TEXT_FAMILIES)
def test_quantized_on_the_native_kernels_it_passes_verification(tmp_path, kind):
    """Verification decodes too, in recorded steps, and probes every expert."""
    model = save_quantized_model(tmp_path, kind)
    with Engine(tmp_path, device="cpu", **SMALL, max_num_batched_tokens=13) as engine:
        assert kl(kind, true_logprobs(model, TOKENS), engine.score(TOKENS)) <= 0.01
        assert engine._replica.engine.stats.kernel_fallbacks == 0


@pytest.mark.parametrize(("kind", "scheme"), [("gpt_oss", "int4"), ("gpt_oss", "nf4"), ("gemma4_moe", "fp8")])
def test_fused_experts_are_quantized_while_loading(tmp_path, kind, scheme):
    unrounded = true_logprobs(save_tiny_model(tmp_path, kind), TOKENS)
    plan = plan_for(tmp_path, 2, quantization=scheme)
    assert {weight.format for name, weight in plan.weights.items() if ".experts." in name} == {scheme}
    truth = reference_logprobs(plan, TOKENS)
    assert 0 < median_kl(unrounded, truth) < 0.2
    assert median_kl(truth, ThreadedRanks(plan, NativeOps(torch.float16, 1)).logprobs(TOKENS)) <= 0.01


def test_per_layer_embeddings_pass_between_recorded_stages(tmp_path):
    model = save_tiny_model(tmp_path, "gemma4_edge")
    ops, inputs, hidden = NativeOps(torch.float32, 1), step_inputs(TOKENS, 0, 40), None
    for stage in ThreadedRanks(plan_for(tmp_path, 1, 2), ops).models:
        cache = stage.new_cache(dict.fromkeys(stage.cache_kinds, 3))
        hidden = ops.capture(lambda s=stage, c=cache, h=hidden: s.forward(inputs, c, h))().clone()
    torch.testing.assert_close(stage.logits(hidden).log_softmax(-1), true_logprobs(model, TOKENS), atol=2e-3, rtol=0)


def test_layers_that_share_a_cache_hold_none_and_stay_on_its_stage(tmp_path):
    save_tiny_model(tmp_path, "gemma4_edge")
    plan = plan_for(tmp_path, 1, 2)
    assert [rank.layers for rank in plan.ranks] == [range(1), range(1, 5)]
    assert sum(plan.model.cache_elements.values()) == 2 * 2 * (48 + 48 + 64)
    [problem] = plan_for(tmp_path, 1, 3).problems
    assert "only 2 runs of layers" in problem.message


def test_an_fp8_cache_of_latents(tmp_path):
    truth = true_logprobs(save_tiny_model(tmp_path, "deepseek_v3"), TOKENS)
    plan = plan_for(tmp_path, kv_cache_dtype="fp8")
    rounded = median_kl(truth, ThreadedRanks(plan).logprobs(TOKENS))
    assert 0 < rounded < 0.05
    assert median_kl(truth, ThreadedRanks(plan, NativeOps(torch.float16, 1)).logprobs(TOKENS)) <= 2 * rounded


@pytest.mark.parametrize(("kind", "method"), [("deepseek_v3", "deepseek_mtp"), ("nemotron_h", "ngram")])
def test_speculation_changes_no_answer(tmp_path, kind, method):
    model, prompt = save_tiny_model(tmp_path, kind), list(range(3, 259)) + TOKENS[:4]  # any token has a sequel in it
    speculation = {"method": method, "num_speculative_tokens": 2}
    if method == "ngram":
        speculation |= {"prompt_lookup_min": 1}
    with Engine(
        tmp_path, device="cpu", dtype="float32", verify=False, speculative_config=speculation, **SMALL
    ) as engine:
        [answer] = engine.generate([prompt], max_tokens=8, **GREEDY)
        assert engine._replica.engine.stats.draft_tokens > 0
    assert answer.token_ids == true_logprobs(model, prompt + answer.token_ids)[len(prompt) - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("kind", ["gemma3_text", "gemma4_text"])
def test_a_rope_setting_for_neither_type_of_layer_is_refused(tmp_path, kind):
    save_tiny_model(tmp_path, kind)
    problems = plan_for(tmp_path, hf_overrides={"rope_parameters": {"rope_type": "linear", "factor": 8.0}}).problems
    assert any("rope_parameters.full_attention" in problem.message for problem in problems)


def test_a_wrapper_that_has_lost_its_untied_head_is_refused(tmp_path):
    save_tiny_model(tmp_path, "mistral3")
    edit_config(tmp_path, remove=["tie_word_embeddings"])
    edit_tensors(tmp_path, lambda tensors: tensors.pop("language_model.lm_head.weight"))
    assert [problem.code for problem in plan_for(tmp_path).problems] == ["missing_tensor"]


def test_ministral_in_the_old_spelling(tmp_path):
    model = save_tiny_model(tmp_path, "ministral3")
    scaling = dict(model.config.rope_parameters)
    edit_config(tmp_path, remove=["rope_parameters"], rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    torch.testing.assert_close(
        reference_logprobs(plan_for(tmp_path), TOKENS), true_logprobs(model, TOKENS), atol=2e-3, rtol=0
    )


def test_a_lost_fused_tensor_is_not_blamed_on_its_transposed_neighbour(tmp_path):
    save_tiny_model(tmp_path, "gpt_oss")
    edit_tensors(tmp_path, lambda tensors: tensors.pop("model.layers.0.mlp.experts.gate_up_proj"))
    problems = plan_for(tmp_path).problems
    assert problems
    assert not any("down_proj" in problem.message for problem in problems)


def test_the_plan_counts_the_tables_that_are_held(tmp_path):
    save_tiny_model(tmp_path, "gemma4_edge")
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = load_file(tmp_path / "model.safetensors")
    stored, _, settings = encode(tensors, ct_packed(bits=8, group=32), only="embed_tokens_per_layer")
    save(tmp_path, config | {"quantization_config": settings}, stored)
    plan = plan_for(tmp_path)
    [model] = ThreadedRanks(plan, NativeOps(torch.float16, 1)).models
    held = sum(part.weight.nbytes for part in model.layer_embeddings.table.parts)
    planned = plan.model.layer_embeddings.table
    assert held == planned.nbytes / len(planned.rows) * round_up(len(planned.rows), model.ops.processor.tile_width)
    ropes = {block.rope.table for _, block in model.stack.blocks if hasattr(block, "rope")}
    assert sum(table.nbytes for table in ropes) == plan.model.rope_bytes(positions=max(map(len, ropes)))
