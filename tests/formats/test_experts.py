"""Experts as the formats' own libraries store them, and the traps that other servers fell into."""

import re
import shutil

import pytest
import torch
import transformers as tf

from quantserve import Engine
from quantserve_kernels.cpu import NativeOps
from tests.support.checkpoints import editing_json, editing_tensors, encode, randomize, save
from tests.support.deepseek_fp8 import save_deepseek_fp8
from tests.support.encoders import FORMATS, ct_packed, fp8
from tests.support.fixtures import EXPERTS, QUICK, expected, layout, median_kl
from tests.support.threaded_ranks import ThreadedRanks, plan_for, reference_logprobs
from tests.support.tiny_models import random_tokens, true_logprobs

FIXTURES = sorted(folder.name for folder in EXPERTS.iterdir() if not folder.name.startswith("qwen35"))
LAYOUTS = [(2, 1, False), (3, 1, False), (3, 1, True), (1, 2, None)]  # tensor, pipeline, expert parallelism
TOKENS = random_tokens(24)
COUNT, WIDTH, HIDDEN = 4, 128, 256


def assert_exact(folder, truth, tokens=TOKENS, tensor=1, pipeline=1, **options):
    plan = plan_for(folder, tensor, pipeline, **options)
    assert (reference_logprobs(plan, tokens) - truth).abs().max() < 2e-3
    assert (ThreadedRanks(plan).logprobs(tokens) - truth).abs().max() < 2e-3


@pytest.mark.parametrize("name", FIXTURES)
@pytest.mark.parametrize(("tensor", "pipeline", "by_expert"), LAYOUTS)
def test_reference_kernels(name, tensor, pipeline, by_expert):
    ids, truth = expected(name, EXPERTS)
    assert_exact(EXPERTS / name, truth, ids, tensor, pipeline, enable_expert_parallel=by_expert)


@pytest.mark.parametrize("name", FIXTURES)
@pytest.mark.parametrize("step_tokens", [1, 32], ids=["recorded", "prefill"])
def test_native_kernels(name, step_tokens):
    ids, truth = expected(name, EXPERTS)
    with Engine(EXPERTS / name, device="cpu", **QUICK, max_num_batched_tokens=step_tokens) as engine:
        assert median_kl(truth, engine.score(ids)) <= 0.01
        assert engine._replica.engine.stats.kernel_fallbacks == 0


@pytest.mark.parametrize(
    ("name", "tensor", "pipeline", "by_expert"),
    [
        ("qwen3moe-fp8-block", 2, 1, False),
        ("qwen3moe-gptq-4bit-actorder", 3, 1, False),
        ("qwen3moe-awq", 3, 1, True),
        ("qwen3moe-ct-w4a16", 1, 2, None),
    ],
)
def test_native_kernels_in_several_processes(name, tensor, pipeline, by_expert):
    ids, truth = expected(name, EXPERTS)
    options = layout(tensor, pipeline) | {"enable_expert_parallel": by_expert}
    with Engine(EXPERTS / name, device="cpu", **QUICK, **options, max_num_seqs=2) as engine:
        assert median_kl(truth, engine.score(ids)) <= 0.01


def test_deepseek_with_the_published_types(tmp_path):
    truth = true_logprobs(save_deepseek_fp8(tmp_path), TOKENS)
    for tensor, pipeline, by_expert in LAYOUTS:
        assert_exact(tmp_path, truth, TOKENS, tensor, pipeline, enable_expert_parallel=by_expert)
    for step_tokens in 1, 32:
        with Engine(tmp_path, device="cpu", **QUICK, max_num_batched_tokens=step_tokens) as engine:
            assert median_kl(truth, engine.score(TOKENS)) <= 0.01
            assert engine._replica.engine.stats.kernel_fallbacks == 0


class Tiny:
    """A random Qwen3-MoE, whose experts can be stored singly or fused in any format."""

    def __init__(self, folder, width=WIDTH):
        sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": width, "num_experts": COUNT, "num_experts_per_tok": 2}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 1, "vocab_size": 259}
        self.model = randomize(tf.Qwen3MoeForCausalLM(tf.Qwen3MoeConfig(**sizes, **heads, norm_topk_prob=True)))
        self.folder = folder
        self.experts = "model.layers.0.mlp.experts"

    def save_singly(self, format, **choices):
        """Returns the true log-probabilities."""
        tensors = self.model.state_dict()
        gate_up, down = tensors.pop(f"{self.experts}.gate_up_proj"), tensors.pop(f"{self.experts}.down_proj")
        stacks = dict(zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True))
        names = {part: [f"{self.experts}.{index}.{part}_proj.weight" for index in range(COUNT)] for part in stacks}
        for part, stack in stacks.items():
            tensors |= dict(zip(names[part], stack, strict=True))
        stored, truth, settings = encode(tensors, format, **choices)
        gate, up, down = (torch.stack([truth.pop(name) for name in names[part]]) for part in stacks)
        truth |= {f"{self.experts}.gate_up_proj": torch.cat([gate, up], 1), f"{self.experts}.down_proj": down}
        return self._save(stored, truth, settings)

    def save_fused(self, format, spell):
        """`spell` names a stack of tensors, from the parameter's name and the format's suffix."""
        stored, truth = self.model.state_dict(), {}
        for name in (f"{self.experts}.gate_up_proj", f"{self.experts}.down_proj"):
            parts, matrices = zip(*map(format.encode, stored.pop(name)), strict=True)
            truth[name] = torch.stack(matrices)
            stored |= {spell(name, suffix): torch.stack([each[suffix] for each in parts]) for suffix in parts[0]}
        return self._save(stored, truth, format.settings)

    @torch.no_grad()
    def _save(self, stored, truth, settings):
        save(
            self.folder,
            self.model.config.to_diff_dict() | ({"quantization_config": settings} if settings else {}),
            stored,
        )
        self.model.load_state_dict(truth, strict=False)
        return self.model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)


def as_a_module(name, suffix):
    return f"{name}.{suffix}"


def as_parameters(name, suffix):
    return name + suffix.removeprefix("weight") if suffix.startswith("weight") else f"{name}_{suffix}"


@pytest.mark.parametrize("format", FORMATS)
def test_experts_stored_singly_in_every_format(format, tmp_path):
    truth = Tiny(tmp_path).save_singly(format)
    assert_exact(tmp_path, truth, tensor=2, enable_expert_parallel=False)
    assert median_kl(truth, ThreadedRanks(plan_for(tmp_path), NativeOps(torch.bfloat16, 1)).logprobs(TOKENS)) <= 0.01


@pytest.mark.parametrize(
    ("format", "spell"),
    [
        ("fp8-block", as_parameters),
        ("modelopt-nvfp4", as_parameters),
        ("modelopt-fp8", as_a_module),
        ("ct-w8a8", as_a_module),
        ("ct-w4a16", as_a_module),
        ("gptq-act-order", as_a_module),
    ],
)
def test_quantized_experts_stored_fused(format, spell, tmp_path):
    assert_exact(tmp_path, Tiny(tmp_path).save_fused(FORMATS[format], spell), tensor=3, enable_expert_parallel=False)


@pytest.mark.parametrize("scheme", ["int4", "int8", "nf4", "fp8"])
def test_quantizing_while_loading_is_the_same_for_fused_and_single_experts(scheme, tmp_path):
    tiny = Tiny(tmp_path / "single")
    unquantized = tiny.save_singly(None)
    tiny.model.save_pretrained(tmp_path / "fused", save_original_format=False)
    plan = plan_for(tmp_path / "single", quantization=scheme)
    truth = reference_logprobs(plan, TOKENS)
    assert 0 < median_kl(unquantized, truth) < 0.1
    assert plan.weights["model.layers.0.mlp.gate"].format == "bfloat16"
    assert_exact(tmp_path / "fused", truth, tensor=3, quantization=scheme)


def test_fused_experts_that_pytorch_saved_as_a_transposed_view(tmp_path):
    tiny = Tiny(tmp_path)
    truth = tiny.save_singly(None)
    (tmp_path / "model.safetensors").unlink()
    tensors = {name: t.mT.contiguous().mT if t.ndim == 3 else t for name, t in tiny.model.state_dict().items()}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_exact(tmp_path, truth)


@pytest.mark.parametrize(("width", "ranks"), [(768, 4), (512, 8), (192, 5)])
def test_narrow_experts_in_fp8_blocks_are_cut_anywhere(width, ranks, tmp_path):
    truth = Tiny(tmp_path, width).save_singly(fp8())
    assert_exact(tmp_path, truth, tensor=ranks, enable_expert_parallel=False)


@pytest.mark.parametrize(
    ("width", "ranks", "shares"),
    [
        (512, 4, [(4, 128)] * 4),
        (768, 4, [(1, 768)] * 4),
        (256, 4, [(1, 256)] * 4),
        (384, 3, [(4, 128)] * 3),
        (512, 8, [(4, 64)] * 8),
    ],
)
def test_unasked_the_plan_shares_experts_in_the_way_that_is_most_even(width, ranks, shares, tmp_path):
    Tiny(tmp_path, width).save_singly(fp8())
    blocks = [rank.spec.blocks[1] for rank in plan_for(tmp_path, ranks).ranks]
    assert [(len(block.held), block.width) for block in blocks] == shares


@pytest.mark.parametrize("format", [FORMATS["gptq-act-order"], ct_packed(group=32, act_order=True)], ids=["gptq", "ct"])
def test_unasked_act_order_experts_take_the_memory_that_was_planned(format, tmp_path):
    Tiny(tmp_path, 768).save_singly(format)
    for rank in ThreadedRanks(plan_for(tmp_path, 4), NativeOps(torch.bfloat16, 1)).models:
        experts = rank.stack.sublayers[1].block
        assert experts.down.group.nbytes < 1.1 * experts.spec.down.nbytes


def test_the_experts_of_a_layer_differ_in_format(tmp_path):
    others = {r"experts\.0\.": None, r"experts\.1\.up": "ct-mxfp4", r"experts\.2\.": "ct-nvfp4"}
    truth = Tiny(tmp_path).save_singly("ct-w4a16", per_module=others)
    assert_exact(tmp_path, truth, tensor=2, enable_expert_parallel=False)
    assert median_kl(truth, ThreadedRanks(plan_for(tmp_path), NativeOps(torch.bfloat16, 1)).logprobs(TOKENS)) <= 0.01


def test_a_quantized_router(tmp_path):
    truth = Tiny(tmp_path).save_singly("ct-w4a16", only=r"(_proj|mlp\.gate)$")
    assert plan_for(tmp_path).weights["model.layers.0.mlp.gate"].bits_per_weight < 5
    assert_exact(tmp_path, truth, tensor=2)


def test_excluding_the_router_by_a_pattern_leaves_the_experts_gates_quantized(tmp_path):
    truth = Tiny(tmp_path).save_singly("ct-w4a16")
    with editing_json(tmp_path) as config:
        config["quantization_config"]["ignore"] = ["re:.*mlp.*gate"]
    assert_exact(tmp_path, truth)


@pytest.mark.parametrize("by_expert", [False, True])
def test_an_experts_bias_is_added_once(by_expert, tmp_path):
    unbiased = Tiny(tmp_path).save_singly("gptq")
    with editing_tensors(tmp_path) as tensors:
        for index, part, rows in [(0, "down", HIDDEN), (1, "up", WIDTH), (3, "down", HIDDEN)]:
            tensors[f"model.layers.0.mlp.experts.{index}.{part}_proj.bias"] = torch.randn(rows)
    truth = reference_logprobs(plan_for(tmp_path), TOKENS)
    assert (truth - unbiased).abs().max() > 0.1
    assert_exact(tmp_path, truth, tensor=2, enable_expert_parallel=by_expert)


def problems_after(edit, tmp_path):
    shutil.copytree(EXPERTS / "qwen3moe-ct-w4a16", tmp_path, dirs_exist_ok=True)
    with editing_tensors(tmp_path) as tensors:
        edit(tensors)
    return [(problem.code, problem.message) for problem in plan_for(tmp_path, 2).problems]


def without(pattern):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if re.search(pattern, name)]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"layers\.1\.mlp\.experts\.2\.", r"Expert 2 is missing.* under model.layers.1.mlp.experts.2\. "),
        (r"layers\.0\.mlp\.experts\.", r"Expert 0 and \d+ more are missing"),
        (r"layers\.1\.mlp\.experts\.3\.up_proj", r"model.layers.1.mlp.experts.3.up_proj.weight is missing"),
    ],
)
def test_a_missing_expert_is_named(pattern, message, tmp_path):
    ((code, found),) = problems_after(without(pattern), tmp_path)
    assert code == "missing_tensor" and re.match(message, found)


@pytest.mark.parametrize("count", [COUNT - 1, COUNT + 1])
def test_fused_experts_of_another_number_are_refused(count, tmp_path):
    Tiny(tmp_path).save_fused(fp8(), as_parameters)
    with editing_json(tmp_path) as config:
        config["num_experts"] = config["num_local_experts"] = count
    problems = plan_for(tmp_path).problems
    assert {problem.code for problem in problems} == {"shape_mismatch"}
    assert f"holds {count} matrices" in problems[0].message


@pytest.mark.parametrize("target", ["re:.*experts\\.(gate_up|down)_proj$", "by name"])
def test_fused_experts_take_the_scheme_that_targets_their_tensor(target, tmp_path):
    tiny, ours, usual = Tiny(tmp_path), ct_packed(bits=3), ct_packed(symmetric=False)
    truth = tiny.save_fused(ours, as_a_module)
    targets = [f"{tiny.experts}.gate_up_proj", f"{tiny.experts}.down_proj"] if target == "by name" else [target]
    with editing_json(tmp_path) as config:
        groups = {"usual": scheme_of(usual), "experts": scheme_of(ours) | {"targets": targets}}
        config["quantization_config"]["config_groups"] = groups
    assert_exact(tmp_path, truth)


def scheme_of(format):
    [scheme] = format.settings["config_groups"].values()
    return scheme


def test_modelopts_list_of_layers_may_name_the_experts_whole(tmp_path):
    tiny = Tiny(tmp_path)
    truth = tiny.save_singly("modelopt-nvfp4", per_module={"self_attn": "modelopt-fp8"})
    layers = {f"model.layers.0.self_attn.{part}_proj": {"quant_algo": "FP8"} for part in "qkvo"}
    layers[tiny.experts] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    with editing_json(tmp_path) as config:
        settings = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        config["quantization_config"] = settings
    assert_exact(tmp_path, truth)
