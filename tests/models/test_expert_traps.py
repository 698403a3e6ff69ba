"""Mistakes with the configs, names and routers of mixtures of experts that other servers have made."""

import json

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from quantserve.models.describe.caches import FULL
from quantserve.models.run.block import StepContext
from quantserve_kernels.cpu import NativeOps
from quantserve_kernels.reference import ReferenceOps
from tests.support.checkpoints import editing_tensors, encode, save
from tests.support.encoders import gptq
from tests.support.fixtures import EXPERTS, expected, median_kl
from tests.support.threaded_ranks import ThreadedRanks, plan_for, reference_logprobs, step_inputs
from tests.support.tiny_models import (
    EXPERT_FAMILIES,
    choice_biases,
    edit_config,
    random_tokens,
    save_tiny_model,
    true_logprobs,
)

TOKENS = random_tokens(24)
MTP = {"speculative_config": {"method": "mtp"}}
QWEN3_5_FIXTURE = EXPERTS / "qwen35moe-ct-w4a16"
BACKENDS = {
    "reference": lambda dtype: ReferenceOps(torch.device("cpu"), dtype),
    "native": lambda dtype: NativeOps(dtype, 1),
}


def load_truth(folder):
    return true_logprobs(tf.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), TOKENS)


def assert_served_as(truth, folder, tensor=1, ops=None, **options):
    plan = plan_for(folder, tensor, **options)
    torch.testing.assert_close(ThreadedRanks(plan, ops).logprobs(TOKENS), truth, atol=2e-3, rtol=0)
    torch.testing.assert_close(reference_logprobs(plan, TOKENS), truth, atol=2e-3, rtol=0)


def assert_far_apart(truth, mistaken):
    """The mistake would be seen."""
    assert (truth - mistaken).abs().max() > 0.1


def rename(folder, old, new):
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if old in name]:
            tensors[name.replace(old, new)] = tensors.pop(name)


def quantize(folder, only):
    """Rewrites a checkpoint with some modules in GPTQ, and returns the folder of the same weights in float32."""
    config = json.loads((folder / "config.json").read_text())
    stored, truth, settings = encode(load_file(folder / "model.safetensors"), gptq(group=32), only=only)
    save(folder / "truth", config, truth)
    save(folder, config | {"quantization_config": settings}, stored)
    return folder / "truth"


def test_the_qwen3_5_moe_that_llmcompressor_wrote():
    tokens, truth = expected(QWEN3_5_FIXTURE.name, EXPERTS)
    for plan in (plan_for(QWEN3_5_FIXTURE), plan_for(QWEN3_5_FIXTURE, 3, enable_expert_parallel=False)):
        torch.testing.assert_close(ThreadedRanks(plan).logprobs(tokens), truth, atol=2e-3, rtol=0)
    native = ThreadedRanks(plan_for(QWEN3_5_FIXTURE), NativeOps(torch.bfloat16, 1))
    assert native.models[0].fallbacks == 0
    assert median_kl(truth, native.logprobs(tokens)) < 0.01


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("qwen3_moe", ["num_experts", "num_local_experts"]),
        ("mixtral", ["num_local_experts", "num_experts"]),
        ("glm4_moe", ["n_routed_experts", "num_local_experts"]),
    ],
)
def test_each_name_for_the_number_of_experts(tmp_path, kind, keys):
    model = save_tiny_model(tmp_path, kind)
    for key in keys:
        edit_config(tmp_path, remove=keys)
        edit_config(tmp_path, **{key: EXPERT_FAMILIES[kind][keys[0]]})
        assert_served_as(true_logprobs(model, TOKENS), tmp_path)
    edit_config(tmp_path, remove=keys)
    assert f"{keys[0]} is missing" in plan_for(tmp_path).problems[0].message


@pytest.mark.parametrize(("kind", "default"), [("qwen3_moe", False), ("qwen3_next", True), ("glm4_moe", True)])
def test_an_absent_norm_topk_prob_has_its_familys_default(tmp_path, kind, default):
    opposite = save_tiny_model(tmp_path, kind, norm_topk_prob=not default)
    edit_config(tmp_path, remove=["norm_topk_prob"])
    truth = load_truth(tmp_path)
    assert_far_apart(truth, true_logprobs(opposite, TOKENS))
    assert_served_as(truth, tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings", "blocks"),
    [
        ("qwen3_moe", {"decoder_sparse_step": 2}, "Mlp Experts Mlp Experts"),
        ("qwen3_moe", {"mlp_only_layers": [0, 3]}, "Mlp Experts Experts Mlp"),
        ("qwen3_next", {"decoder_sparse_step": 2, "mlp_only_layers": [1], "layer_types": None}, "Mlp Mlp Mlp Experts"),
        ("glm4_moe", {"first_k_dense_replace": 3}, "Mlp Mlp Mlp Experts"),
    ],
)
def test_dense_layers(tmp_path, kind, settings, blocks):
    model = save_tiny_model(tmp_path, kind, num_hidden_layers=4, **settings)
    found = [type(block).__name__.removesuffix("Spec") for block in plan_for(tmp_path).model.blocks[1::2]]
    assert found == blocks.split()
    assert_served_as(true_logprobs(model, TOKENS), tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["glm4_moe", "minimax_m2"])
def test_a_choice_bias_near_7_is_kept_in_float32_and_out_of_the_weights(tmp_path, kind, backend):
    """Near 7, bfloat16 has steps of 1/32. The scores here differ by less, so rounding would change the choices."""
    model = save_tiny_model(tmp_path, kind)
    block = model.model.layers[1].mlp
    block.gate.weight.mul_(0.05).copy_(block.gate.weight.bfloat16())
    bias = choice_biases(model)[-1].normal_(7, 0.01)
    model.save_pretrained(tmp_path)
    x = torch.randn(64, 128).bfloat16()
    truth = block(x.float()[None])[0]

    ops = BACKENDS[backend](torch.bfloat16)
    [rank] = ThreadedRanks(plan_for(tmp_path, dtype="bfloat16"), ops).models
    step = StepContext(batches={FULL: step_inputs([0] * len(x), 0, len(x)).batches[FULL]})
    ours = rank.stack.sublayers[-1].block(x.to(ops.dtype), None, step)
    bias.copy_(bias.bfloat16())
    assert (block(x.float()[None])[0] - truth).abs().max() > 0.5
    torch.testing.assert_close(ours.float(), truth, atol=0.1, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["glm4_moe", "minimax_m2"])
def test_a_bias_that_changes_no_choice_changes_nothing(tmp_path, kind, backend):
    truth = true_logprobs(save_tiny_model(tmp_path, kind), TOKENS)
    with editing_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if name.endswith("correction_bias")]:
            tensors[name] -= 3  # every sum is then negative, so a dropped group must not count as zero
    assert_served_as(truth, tmp_path, ops=BACKENDS[backend](torch.float32))


@pytest.mark.parametrize(("backend", "tensor"), [("reference", 2), ("native", 1)])
def test_the_scaling_factor_is_applied_once_and_not_to_the_shared_expert(tmp_path, backend, tensor):
    truth = true_logprobs(save_tiny_model(tmp_path, "glm4_moe", routed_scaling_factor=2.5), TOKENS)
    assert_served_as(truth, tmp_path, tensor, BACKENDS[backend](torch.float32))
    for mistaken in (1.0, 2.5**2):
        edit_config(tmp_path, routed_scaling_factor=mistaken)
        assert_far_apart(truth, load_truth(tmp_path))


@pytest.mark.parametrize(
    ("kind", "only"), [("qwen3_next", r"^model\..*\.experts\."), ("glm4_moe", r"\.1\..*\.experts\.")]
)
def test_shared_and_mtp_experts_in_bfloat16_beside_quantized_ones(tmp_path, kind, only):
    save_tiny_model(tmp_path, kind)
    unquantized = quantize(tmp_path, only)
    plan = plan_for(tmp_path, 2, **MTP)
    assert plan.problems == []
    experts, in_head = plan.model.blocks[3], plan.model.blocks[5]
    assert experts.up[0].stored.format.startswith("gptq")
    assert {experts.shared.up.stored.format, in_head.up[0].stored.format} == {"bfloat16"}
    assert_served_as(load_truth(unquantized), tmp_path, 2, **MTP)
    drafts = ThreadedRanks(plan).drafts(TOKENS)
    torch.testing.assert_close(drafts, ThreadedRanks(plan_for(unquantized, **MTP)).drafts(TOKENS), atol=2e-3, rtol=0)


def test_qwen3_nexts_interleaved_projections_may_be_quantized_and_have_biases(tmp_path):
    save_tiny_model(tmp_path, "qwen3_next", linear_num_value_heads=4)
    truth = tf.AutoModelForCausalLM.from_pretrained(quantize(tmp_path, r"in_proj_(qkvz|ba)$")).requires_grad_(False)
    projection = truth.model.layers[0].linear_attn.in_proj_qkvz
    projection.bias = torch.nn.Parameter(torch.randn(projection.out_features), requires_grad=False)
    with editing_tensors(tmp_path) as tensors:
        tensors["model.layers.0.linear_attn.in_proj_qkvz.bias"] = projection.bias.data
    assert_served_as(true_logprobs(truth, TOKENS), tmp_path, 3)
    native = ThreadedRanks(plan_for(tmp_path), NativeOps(torch.bfloat16, 1))
    assert median_kl(true_logprobs(truth, TOKENS), native.logprobs(TOKENS)) < 0.01


def test_a_fused_model_may_have_an_mtp_head_whose_experts_are_stored_singly(tmp_path):
    model = save_tiny_model(tmp_path / "singly", "qwen3_5_moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    singly = load_file(tmp_path / "singly" / "model.safetensors")
    with editing_tensors(tmp_path) as tensors:
        tensors |= {name: tensor for name, tensor in singly.items() if name.startswith("mtp.")}
        assert {
            "model.language_model.layers.0.mlp.experts.down_proj",
            "mtp.layers.0.mlp.experts.0.up_proj.weight",
        } < tensors.keys()
    mixed, plain = (ThreadedRanks(plan_for(folder, **MTP)).drafts(TOKENS) for folder in (tmp_path, tmp_path / "singly"))
    torch.testing.assert_close(mixed, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("old", "new", "missing"),
    [
        (".experts.", ".local_experts.", "Expert 0 and 7 more are missing"),
        ("1.mlp.experts.5.", "1.mlp.experts.8.", "Expert 5 is missing"),
        (".up_proj", ".fc1", "experts.0.up_proj"),
    ],
)
def test_experts_under_unknown_names_are_problems(tmp_path, old, new, missing):
    save_tiny_model(tmp_path, "qwen3_moe")
    rename(tmp_path, old, new)
    problems = plan_for(tmp_path).problems
    assert any(missing in problem.message for problem in problems if problem.code == "missing_tensor")
    assert any(new in problem.message for problem in problems if problem.code == "unexpected_tensor")


def test_transposed_fused_experts_are_a_problem_even_if_one_is_square(tmp_path):
    save_tiny_model(tmp_path, "qwen3_moe", moe_intermediate_size=64).save_pretrained(
        tmp_path, save_original_format=False
    )
    with editing_tensors(tmp_path) as tensors:
        tensors |= {name: tensor.mT for name, tensor in tensors.items() if tensor.dim() == 3}
    assert {problem.code for problem in plan_for(tmp_path).problems} == {"shape_mismatch"}


def test_a_choice_bias_is_neither_ignored_nor_made_up(tmp_path):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    save_tiny_model(tmp_path / "qwen", "qwen3_moe")
    save_tiny_model(tmp_path / "glm", "glm4_moe")
    with editing_tensors(tmp_path / "glm") as glm, editing_tensors(tmp_path / "qwen") as qwen:
        qwen[name] = glm.pop(name)[:8]
    for folder, code in (("qwen", "unexpected_tensor"), ("glm", "missing_tensor")):
        [problem] = plan_for(tmp_path / folder).problems
        assert problem.code == code and name in problem.message


@pytest.mark.parametrize(
    "change",
    [
        {"n_group": 3},
        {"n_group": 16},
        {"n_group": 32},
        {"topk_group": 5},
        {"topk_group": 1, "num_experts_per_tok": 5},
        {"num_experts_per_tok": 17},
        {"routed_scaling_factor": 0},
    ],
    ids=str,
)
def test_a_router_that_cannot_choose_is_refused(tmp_path, change):
    save_tiny_model(tmp_path, "glm4_moe")
    edit_config(tmp_path, **change)
    [problem] = plan_for(tmp_path).problems
    assert problem.message.startswith(f"config.json: {next(iter(change))} is")


def test_only_glms_mtp_head_is_skipped_and_not_a_layer_that_the_config_leaves_out(tmp_path):
    model = save_tiny_model(tmp_path, "glm4_moe")
    plan = plan_for(tmp_path)
    assert (plan.problems, plan.model.mtp) == ([], None)
    model.save_pretrained(tmp_path)
    assert [problem.code for problem in plan_for(tmp_path, **MTP).problems] == ["no_mtp_head"]
    edit_config(tmp_path, num_hidden_layers=1)
    assert {problem.code for problem in plan_for(tmp_path).problems} == {"unexpected_tensor"}


def test_minimax_as_it_is_published(tmp_path):
    """With its own code beside it, and with `rotary_dim` as the only word of its partial RoPE."""
    model = save_tiny_model(tmp_path, "minimax_m2")
    auto_map = {
        "AutoConfig": "configuration_minimax_m2.MiniMaxM2Config",
        "AutoModelForCausalLM": "modeling_minimax_m2.MiniMaxM2ForCausalLM",
    }
    for file in ("configuration_minimax_m2.py", "modeling_minimax_m2.py"):
        (tmp_path / file).touch()
    published = {"auto_map": auto_map, "rotary_dim": 24, "rope_theta": 5000000, "scoring_func": "sigmoid"}
    edit_config(tmp_path, remove=["rope_parameters", "partial_rotary_factor"], **published)
    assert len(plan_for(tmp_path).model.blocks[0].rope.frequencies) == 12
    assert_served_as(true_logprobs(model, TOKENS), tmp_path)
    edit_config(tmp_path, scoring_func="softmax")
    assert "scoring_func" in plan_for(tmp_path).problems[0].message
