"""Ways in which quantized models have failed in other servers. Each ends in right output, or a refusal that says why.

Lost chat templates and streams that split a character are in tests/text/test_{template,stream}.py and tests/api.
"""

import json
import os

import pytest
import torch

from quantserve import Engine, QuantServeError
from tests.support import encoders as e
from tests.support.checkpoints import editing_json, editing_tensors, random_llama, write_checkpoint

PROMPT = torch.randint(3, 320, [24], generator=torch.Generator().manual_seed(0)).tolist()
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def llama():
    return random_llama()


def start(path, **options):
    defaults = {"verify": False, "distributed_executor_backend": "mp", "kv_cache_memory_bytes": 4 << 20}
    return Engine(str(path), **defaults | options)


def assert_right(written, prompt=PROMPT, **options):
    """On the reference kernels and on the fast ones, each to its own bound."""
    truth = written.logprobs(prompt)
    with start(written.path, kernels="reference", dtype="float32", **options) as engine:
        torch.testing.assert_close(engine.score(prompt), truth, atol=2e-3, rtol=0)
    with start(written.path, **options) as engine:
        assert (truth.exp() * (truth - engine.score(prompt))).sum(-1).mean() <= 0.01


def assert_refused(path, pattern, **options):
    with pytest.raises(QuantServeError, match=pattern):
        start(path, **options).close()


def test_tensor_parallelism_that_would_cut_a_group(tmp_path):
    assert_right(write_checkpoint(tmp_path, random_llama(intermediate_size=384), "awq"), tensor_parallel_size=2)


def test_an_fp8_shard_smaller_than_a_block(tmp_path):
    assert_right(write_checkpoint(tmp_path, random_llama(intermediate_size=128), "fp8-block"), tensor_parallel_size=2)


def test_act_order_groups_that_span_ranks(llama, tmp_path):
    assert_right(write_checkpoint(tmp_path, llama, e.gptq(act_order=True)), tensor_parallel_size=2)


@pytest.mark.parametrize(("version", "wrong_label"), [(1, "gptq_v2"), (2, "gptq")])
def test_gptq_zero_points_in_each_version_and_mislabelled(llama, version, wrong_label, tmp_path):
    assert_right(write_checkpoint(tmp_path, llama, e.gptq(version=version)))
    with editing_json(tmp_path) as config:
        config["quantization_config"]["checkpoint_format"] = wrong_label
    assert_refused(tmp_path, f"qzeros.*labelled {wrong_label}:")


def test_one_module_with_the_other_versions_zero_points(llama, tmp_path):
    write_checkpoint(tmp_path, llama, "gptq", per_module={r"1\.mlp\.up_proj": e.gptq(version=2)})
    assert_refused(tmp_path, r"layers\.1\.mlp\.up_proj\.qzeros.*gptq_v2")


@pytest.mark.parametrize("format", [e.awq(), e.gptq(symmetric=False)], ids=["awq", "gptq"])
def test_zero_points_at_both_ends_of_their_range(format, tmp_path):
    model = random_llama()
    weight = model.get_submodule(DOWN).weight.data
    weight[::3, :128], weight[1::3, :128] = weight[::3, :128].abs(), -weight[1::3, :128].abs()
    assert_right(write_checkpoint(tmp_path, model, format))


def test_a_scale_that_the_index_lists_and_no_file_holds(llama, tmp_path):
    write_checkpoint(tmp_path, llama, "fp8-block", shards=2)
    with editing_tensors(tmp_path, "model-00001-of-00002.safetensors") as tensors:
        del tensors[f"{DOWN}.weight_scale_inv"]
    assert_refused(tmp_path, f"{DOWN}.weight_scale_inv")


def test_a_truncated_or_missing_shard(llama, tmp_path):
    write_checkpoint(tmp_path, llama, "gptq", shards=2)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    os.truncate(shard, shard.stat().st_size - 1000)
    assert_refused(tmp_path, f"{shard.name} is truncated")
    shard.unlink()
    assert_refused(tmp_path, f"{shard.name} is missing")


@pytest.mark.parametrize(
    "listed",
    [
        ["model.layers.0.mlp.gate_up_proj", DOWN],
        ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj", DOWN],
        [r"re:.*layers\.0\.mlp\..*"],
    ],
    ids=["fused", "split", "regex"],
)
def test_an_exclusion_list_in_any_spelling(llama, listed, tmp_path):
    written = write_checkpoint(tmp_path, llama, "fp8-block", per_module={r"layers\.0\.mlp": None})
    with editing_json(tmp_path) as config:
        config["quantization_config"]["modules_to_not_convert"] = listed
    assert_right(written)


def test_an_unlisted_bf16_module_among_fp8_ones(llama, tmp_path):
    assert_right(write_checkpoint(tmp_path, llama, "modelopt-fp8", per_module={r"0\.self_attn\.k_proj": None}))


@pytest.mark.parametrize("format", ["modelopt-fp8", "modelopt-nvfp4", "ct-nvfp4"])
def test_fused_projections_with_different_scales(format, tmp_path):
    model = random_llama()
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for module, largest in {
            attention.q_proj: 1,
            attention.k_proj: 2,
            attention.v_proj: 8,
            mlp.gate_proj: 1,
            mlp.up_proj: 4,
        }.items():
            module.weight.data *= 0.25 * largest / module.weight.data.abs().max()
    assert_right(write_checkpoint(tmp_path, model, format))


@pytest.mark.parametrize(("pattern", "bits", "group"), [(".*[qkv]_proj", 4, 32), (".*v_proj", 8, 128)])
def test_bits_or_group_size_for_single_modules(llama, pattern, bits, group, tmp_path):
    written = write_checkpoint(tmp_path, llama, "gptq", per_module={pattern: e.gptq(bits, group)})
    with editing_json(tmp_path) as config:
        config["quantization_config"]["dynamic"] = {f"+:{pattern}": {"bits": bits, "group_size": group}}
    assert_right(written)


def test_activations_that_overflow_float16(tmp_path):
    model = random_llama()
    model.model.layers[1].post_attention_layernorm.weight.data *= 512
    written = write_checkpoint(tmp_path, model, "gptq")
    assert_right(written)
    with start(tmp_path, kernels="reference", dtype="bfloat16") as engine:
        assert engine.score(PROMPT).isfinite().all()
    with (
        start(tmp_path, kernels="reference", dtype="float16") as engine,
        pytest.raises(QuantServeError, match="finite"),
    ):
        engine.generate([PROMPT], max_tokens=2, temperature=0)
    assert_refused(tmp_path, "finite", kernels="reference", dtype="float16", verify=True)


def test_older_gptq_without_g_idx_and_with_its_settings_in_a_side_file(llama, tmp_path):
    written = write_checkpoint(tmp_path, llama, "gptq")
    with editing_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if name.endswith(".g_idx")]:
            del tensors[name]
    with editing_json(tmp_path) as config:
        del config["quantization_config"]
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 128, "desc_act": False}))
    assert_right(written)
    with editing_json(tmp_path, "quantize_config.json") as settings:
        settings["desc_act"] = True
    assert_refused(tmp_path, "g_idx is missing")


def test_awq_asked_of_an_unquantized_model(llama, tmp_path):
    write_checkpoint(tmp_path, llama)
    assert_refused(tmp_path, "awq.*not quantized", quantization="awq")
    with editing_json(tmp_path) as config:
        config["quantization_config"] = e.awq().settings
    assert_refused(tmp_path, "awq.*not quantized")


@pytest.mark.parametrize("declared", ["GEMV", "gemm"])
def test_awq_in_the_gemv_layout(llama, declared, tmp_path):
    def gemv(weight):
        codes, zeros, scales, _, truth = e.integers(weight, 4, 128, False)
        return {"qweight": e.pack(codes, 4), "qzeros": e.pack(zeros, 4), "scales": scales}, truth

    write_checkpoint(tmp_path, llama, e.Format(e.awq().settings | {"version": declared}, gemv))
    assert_refused(tmp_path, "GEMV")


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_theta"])
def test_rope_settings_in_either_spelling(spelling, tmp_path):
    model = random_llama(rope_parameters={"rope_type": "default", "rope_theta": 500000.0})
    written = write_checkpoint(tmp_path, model, "gptq")
    if spelling == "rope_theta":
        with editing_json(tmp_path) as config:
            config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    assert_right(written, (PROMPT * 11)[:256])
