"""GGUF keys and tensors other than the converter's files have: honoured, or refused by name."""

import math
import os

import gguf
import numpy as np
import pytest

from quantserve.checkpoint import open_checkpoint
from tests.support.fixtures import GGUF_FAMILIES, expected
from tests.support.threaded_ranks import plan_for, reference_logprobs

ONES = np.ones(8, np.float32)


def write_header(path, architecture, keys, add_tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    add_tensors(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    return writer


def rewritten(folder, name, keys=None, tensors=None, architecture=None):
    """A copy of a fixture with other keys, named without their prefix, and other tensors. None removes one."""
    reader = gguf.GGUFReader(GGUF_FAMILIES / name / "model.gguf")
    own = reader.fields["general.architecture"].contents()
    fields = {key: field for key, field in reader.fields.items() if key.startswith(f"{own}.")}
    old_keys = {key.removeprefix(f"{own}."): field.contents() for key, field in fields.items()}
    old_tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}

    def add_tensors(writer):
        for key, (data, kind) in (old_tensors | {key: (data, None) for key, data in (tensors or {}).items()}).items():
            if data is not None:
                writer.add_tensor(key, data, raw_dtype=kind)

    writer = write_header(folder / "model.gguf", architecture or own, old_keys | (keys or {}), add_tensors)
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def sparse(folder, architecture, keys, shapes):
    """A file of true sizes that takes no room: matrices in Q4_K, and vectors in F32."""
    sizes = []

    def add_tensors(writer):
        for name, shape in shapes.items():
            kind = gguf.GGMLQuantizationType.Q4_K if len(shape) > 1 else gguf.GGMLQuantizationType.F32
            sizes.append(math.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), sizes[-1], kind)

    writer = write_header(folder / "model.gguf", architecture, keys, add_tensors)
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(folder / "model.gguf", (folder / "model.gguf").stat().st_size + sum(sizes) + 32)
    return folder / "model.gguf"


def refusal(path):
    [problem, *_] = plan_for(path).problems
    assert "config.json" not in problem.message
    return problem.message


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("qwen3", "attention.max_alibi_bias", 8.0),
        ("qwen3", "attention.causal", False),
        ("qwen3", "pooling_type", 3),
        ("qwen3", "attention.value_length", 32),
        ("qwen3", "attention.head_count", [4]),
        ("qwen3", "embedding_length", None),
        ("qwen3", "block_count", "1"),
        ("qwen3", "nextn_predict_layers", 1),
        ("qwen3", "rope.freq_base", float("nan")),
        ("qwen3", "rope.scaling.type", "longrope"),
        ("qwen2", "rope.scaling.yarn_attn_factor", 0.9),
        ("mixtral", "expert_gating_func", 2),
        ("mixtral", "expert_weights_scale", 2.0),
        ("mixtral", "expert_group_count", 2),
        ("granite", "rope.scaling.finetuned", False),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma4-edge", "feed_forward_length", [32, 32, 96, 96]),
        ("gemma4-edge", "attention.sliding_window_pattern", [True, False]),
        ("gemma4-moe", "attention.sliding_window_pattern", [False, True]),
        ("deepseek-v3", "expert_gating_func", None),
        ("deepseek-v3", "expert_gating_func", 1),
        ("deepseek-v3", "attention.key_length_mla", None),
        ("qwen3-next", "ssm.inner_size", 100),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(tmp_path, name, key, value):
    assert f".{key}" in refusal(rewritten(tmp_path, name, {key: value}))


@pytest.mark.parametrize(
    ("name", "tensor", "data"),
    [
        ("qwen3", "blk.0.attn_q.scale", ONES),
        ("qwen3", "blk.1.attn_norm.weight", ONES),
        ("qwen3", "cls.output.weight", ONES),
        ("qwen3", "rope_freqs.weight", ONES),
        ("qwen3", "token_embd.weight", None),
        ("llama-f16-biases-fused", "rope_freqs.weight", ONES),
        ("llama-f16-biases-fused", "blk.0.attn_q.weight", np.ones((64, 32), np.float32)),
        ("mixtral", "blk.0.ffn_gate.0.weight", np.ones((32, 32), np.float32)),
        ("mixtral", "blk.0.attn_k.weight", np.ones((24, 32), np.float32)),
        ("phi3", "rope_factors_short.weight", None),
        ("gemma4-moe", "rope_freqs.weight", np.full(16, 2, np.float32)),
    ],
)
def test_so_is_a_tensor(tmp_path, name, tensor, data):
    assert tensor in refusal(rewritten(tmp_path, name, tensors={tensor: data}))


def test_another_architecture_is_refused_with_those_that_are_served(tmp_path):
    message = refusal(rewritten(tmp_path, "qwen3", architecture="falcon"))
    assert "'falcon'" in message and "qwen3moe" in message


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("qwen3", {"feed_forward_length": 32}, "mlp.gate_proj.weight is Q8_0 [64, 32]"),
        ("mixtral", {"expert_count": 2}, "stacked_gate_proj.weight is Q8_0 [128, 32]"),
        ("deepseek-v3", {"attention.value_length_mla": 32}, "kv_b_proj.values is Q8_0 [2, 64, 96]"),
        ("qwen3", {"rope.dimension_count": 8}, "rotates whole heads"),
    ],
)
def test_keys_that_disagree_with_the_tensors_or_the_family(tmp_path, name, keys, words):
    assert words in refusal(rewritten(tmp_path, name, keys))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen2", {"use_parallel_residual": True}),
        ("qwen3", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "pooling_type": 0}),
        ("qwen3-vl-moe", {"expert_shared_feed_forward_length": 0, "expert_group_count": 1}),
        ("llama-f16-biases-fused", {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 4.0}),
        ("qwen3-next", {"attention.recurrent_layers": None, "full_attention_interval": 2}),
        ("gemma3", {"attention.sliding_window_pattern": [True] * 5 + [False]}),
    ],
)
def test_other_spellings_give_the_same_logits(tmp_path, name, keys):
    ids, truth = expected(name, GGUF_FAMILIES)
    assert (reference_logprobs(plan_for(rewritten(tmp_path, name, keys)), ids) - truth).abs().max() < 2e-3


def test_an_mtp_layer_that_the_family_does_not_run_is_skipped(tmp_path):
    path = rewritten(
        tmp_path, "deepseek-v3", {"block_count": 3, "nextn_predict_layers": 1}, {"blk.2.nextn.enorm.weight": ONES}
    )
    assert plan_for(path).problems == []
    [problem] = plan_for(path, speculative_config={"method": "mtp"}).problems
    assert problem.code == "no_mtp_head"


def test_deepseek_with_kv_b_whole_as_older_converters_wrote_it(tmp_path):
    reader = gguf.GGUFReader(GGUF_FAMILIES / "deepseek-v3" / "model.gguf")
    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    tensors = {}
    for layer in range(reader.fields["deepseek2.block_count"].contents()):
        keys, values, whole = (f"blk.{layer}.attn_{part}_b.weight" for part in ("k", "v", "kv"))
        heads = np.concatenate([stored[keys].swapaxes(1, 2), stored[values]], 1)
        tensors |= {keys: None, values: None, whole: np.concatenate(heads)}
    sizes = {"attention.head_count_kv": len(heads)}
    for key in ("attention.key_length", "attention.value_length"):
        sizes |= {key: reader.fields[f"deepseek2.{key}_mla"].contents(), f"{key}_mla": None}
    plan = plan_for(rewritten(tmp_path, "deepseek-v3", sizes, tensors))
    ids, truth = expected("deepseek-v3", GGUF_FAMILIES)
    assert (reference_logprobs(plan, ids) - truth).abs().max() < 2e-3


@pytest.mark.parametrize(("experts", "stated", "groups"), [(256, None, (8, 4)), (256, 1, (1, 1)), (384, None, (1, 1))])
def test_deepseek_v3_has_its_groups_where_the_file_states_none(tmp_path, experts, stated, groups):
    keys = {"block_count": 61, "embedding_length": 7168, "expert_count": experts}
    keys |= {"expert_group_count": stated, "expert_group_used_count": stated}
    config = open_checkpoint(str(rewritten(tmp_path, "deepseek-v3", keys))).config
    assert (config["n_group"], config["topk_group"]) == groups


def test_gemma_3_27b_scales_its_scores_by_its_width(tmp_path):
    keys = {"block_count": 62, "embedding_length": 5376, "attention.head_count": 32}
    assert open_checkpoint(str(rewritten(tmp_path, "gemma3", keys))).config["query_pre_attn_scalar"] == 168


def test_qwen3_235b_is_described_by_the_tensor_and_not_by_the_expert(tmp_path):
    keys = {
        "block_count": 94,
        "context_length": 40960,
        "embedding_length": 4096,
        "attention.head_count": 64,
        "attention.head_count_kv": 4,
        "attention.key_length": 128,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "expert_count": 128,
        "expert_used_count": 8,
        "expert_feed_forward_length": 1536,
    }
    layer = {
        **dict.fromkeys(["attn_norm", "ffn_norm"], (4096,)),
        **dict.fromkeys(["attn_q_norm", "attn_k_norm"], (128,)),
        **dict.fromkeys(["attn_k", "attn_v"], (512, 4096)),
        **dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (128, 1536, 4096)),
        "attn_q": (8192, 4096),
        "attn_output": (4096, 8192),
        "ffn_gate_inp": (128, 4096),
        "ffn_down_exps": (128, 4096, 1536),
    }
    shapes = {"token_embd": (151936, 4096), "output": (151936, 4096), "output_norm": (4096,)}
    shapes |= {f"blk.{number}.{name}": shape for number in range(94) for name, shape in layer.items()}
    path = sparse(tmp_path, "qwen3moe", keys, {f"{name}.weight": shape for name, shape in shapes.items()})
    plan = plan_for(path, 4, 2)
    assert plan.problems == []
    assert len(plan.weights) == 2 + 94 * 8
    assert round(plan.parameters / 1e9) == 235
    assert 1 < sum(rank.weight_bytes for rank in plan.ranks) / path.stat().st_size < 1.15
