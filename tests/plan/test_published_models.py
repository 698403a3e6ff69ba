"""Published checkpoints of Gemma, Phi, Mistral, gpt-oss, DeepSeek, Kimi and Nemotron, at their true dimensions."""

import math
import re
from dataclasses import replace

import pytest
import torch

from quantserve.collectives import Group
from quantserve.models.describe.caches import BLOCK_SIZE, FULL, CacheKind
from quantserve.plan.layout import lay_out
from quantserve.plan.load import load_model
from quantserve.plan.memory import assess_fit, cache_costs
from quantserve.plan.report import full_report
from quantserve.plan.tables import print_report
from quantserve_kernels.reference import ReferenceOps
from tests.support.placement import placed_tensors
from tests.support.published_formats import QUANTIZATIONS
from tests.support.published_models import MODELS
from tests.support.threaded_ranks import plan_for

GIB = 2**30
ON_A_GPU = {"device": "cuda", "kernels": "auto", "language_model_only": True}
# A model, a format that it is published in, and the bytes of that release's tensors if it has no tower.
RELEASES = [
    ("Gemma-3-1B", "bfloat16", 1_999_771_904),
    ("Gemma-3-27B", "bfloat16", None),
    ("Gemma-3-27B", "w4a16", None),
    ("Gemma-4-E2B", "bfloat16", None),
    ("Gemma-4-E4B", "bfloat16", None),
    ("Gemma-4-12B", "bfloat16", None),
    ("Gemma-4-26B-A4B", "bfloat16", None),
    ("Gemma-4-26B-A4B", "nvfp4 experts", None),
    ("Gemma-4-31B", "bfloat16", None),
    ("Gemma-4-31B", "nvfp4 mlps", None),
    ("Phi-3-mini-4k", "bfloat16", 7_642_159_104),
    ("Phi-3.5-mini", "bfloat16", 7_642_159_104),
    ("Phi-4-mini", "bfloat16", 7_672_043_520),
    ("Phi-4", "bfloat16", 29_319_014_400),
    ("Phi-4", "awq", None),
    ("Ministral-3-8B", "fp8 tensors", None),
    ("Mistral-Small-3.2", "bfloat16", None),
    ("Mistral-Small-4", "fp8 tensors", None),
    ("gpt-oss-20b", "mxfp4", 13_761_264_768),
    ("gpt-oss-120b", "mxfp4", 65_248_815_744),
    ("DeepSeek-V3", "fp8 blocks", 688_574_839_360),
    ("DeepSeek-V3", "nvfp4 but for the latent", None),
    ("DeepSeek-V3", "awq but for the latent", None),
    ("Kimi-K2", "fp8 blocks", 1_029_173_256_720),
    ("Kimi-K2.5", "int4 experts", None),
    ("Nemotron-H-8B", "bfloat16", 16_201_705_472),
    ("Nemotron-Nano-9B-v2", "bfloat16", 17_776_454_656),
    ("Nemotron-3-Nano", "modelopt fp8", None),
    ("Nemotron-3-Nano", "nvfp4", None),
    ("Nemotron-3-Super", "nvfp4", None),
]
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}


def plan_release(folder, name, format="bfloat16", tensor=1, *, every_layer=False, **options):
    MODELS[name].write(folder, QUANTIZATIONS[format], every_layer=every_layer)
    plan = plan_for(folder, tensor, **ON_A_GPU | options)
    assert plan.problems == []
    assert plan.warnings == []
    return plan


def unused_tensors(model, plan):
    """Those that no rank holds as weights."""
    patterns = [r".*\.[kv]_scale", r".*\.inv_freq", r"mtp\..*", *map(re.escape, model.layout.towers)]
    patterns.append(rf"model\.layers\.{len(plan.model.layers)}\.(embed_tokens|shared_head\.head)\.weight")
    for layer in plan.model.layers:
        if layer.blocks[0].borrows_cache:
            patterns.append(rf".*\.layers\.{layer.index}\.self_attn\.[kv]_.*")
    return set(filter(re.compile("|".join(patterns)).fullmatch, plan.checkpoint.tensors))


def bytes_without_mtp(spec):
    """Every rank has all of the head's first matrix, which would count for too much beside two layers."""
    return replace(spec, mtp=None).weight_bytes


def count_billions(model, plan):
    """Of the whole model's weights, and of those that a token passes through."""
    depth = len(plan.model.layers)
    weights = {module: weight for module, weight in plan.weights.items() if f"layers.{depth}." not in module}
    total = sum(math.prod(weight.shape) * model.layers_like(module) for module, weight in weights.items())
    idle = 0
    for layer in plan.model.layers:
        idle += sum(block.idle_parameters for block in layer.blocks) * model.layers_like(f"layers.{layer.index}.")
    return total / 1e9, (total - idle) / 1e9


@pytest.mark.parametrize(("name", "format", "size"), RELEASES, ids=[f"{name} {format}" for name, format, _ in RELEASES])
def test_a_release_has_its_published_size_and_every_tensor_is_placed(tmp_path, name, format, size):
    model = MODELS[name]
    plan = plan_release(tmp_path, name, format, **MTP if name == "DeepSeek-V3" else {})
    assert plan.max_model_len == model.context
    billions, active = count_billions(model, plan)
    assert billions == pytest.approx(model.billions, rel=0.002)
    if model.active_billions:  # some makers count the embedding, and some do not
        embedding = plan.model.vocab_size * plan.model.hidden_size / 1e9
        assert 0.98 * (active - embedding) < model.active_billions < 1.02 * active
    if size:
        assert sum(info.nbytes * model.layers_like(tensor) for tensor, info in plan.checkpoint.tensors.items()) == size

    weights = set(plan.checkpoint.tensors) - unused_tensors(model, plan)
    whole = bytes_without_mtp(plan.model)
    layouts = [(tensor, 1) for tensor in (1, 2, 4, 8) if tensor <= plan.model.most_tensor_ranks]
    assert len(layouts) == (3 if name == "Gemma-3-1B" else 4)  # it has four heads
    for tensor, pipeline in [*layouts, (2, 2)]:
        plan.ranks = lay_out(plan.model, tensor, pipeline)
        assert placed_tensors(plan.ranks) == weights
        if pipeline == 1:
            assert max(bytes_without_mtp(rank.spec) for rank in plan.ranks) < 1.08 * whole / tensor
    for number in (0, 3):
        built = load_model(plan, number, ReferenceOps(torch.device("meta"), torch.bfloat16), Group())
        assert len(built.stack.sublayers) == sum(len(layer.sublayers) for layer in plan.ranks[number].spec.layers)


@pytest.mark.parametrize(
    ("name", "format"),
    [("Gemma-3-27B", "bfloat16"), ("Nemotron-Nano-9B-v2", "bfloat16"), ("gpt-oss-20b", "mxfp4")],
)
def test_with_every_layer_the_ranks_hold_about_what_is_stored(tmp_path, name, format):
    plan = plan_release(tmp_path, name, format, 2, every_layer=True, pipeline=2)
    assert plan.parameters == pytest.approx(1e9 * MODELS[name].billions, rel=0.002)
    stored = sum(info.nbytes for info in plan.checkpoint.tensors.values())
    # A tied embedding is on both stages, and a scale of 8 bits is held in 16.
    assert stored < sum(rank.weight_bytes for rank in plan.ranks) < 1.06 * stored


@pytest.mark.parametrize("tensor", [1, 8])
def test_deepseek_caches_576_values_a_token_and_layer_on_each_rank(tmp_path, tensor):
    plan = plan_release(tmp_path, "DeepSeek-V3", "fp8 blocks", tensor, kv_cache_memory_bytes=GIB)
    token_bytes = 576 * 2 * len(plan.model.layers)
    report = full_report(plan, assess_fit(plan, 140 * GIB, 8))
    assert [rank["kv_bytes_per_token"] for rank in report["plan"]["ranks"]] == [token_bytes] * tensor
    assert report["fit"]["cache_tokens"] == pytest.approx(GIB / token_bytes, abs=BLOCK_SIZE)


@pytest.mark.parametrize(
    ("name", "window", "windowed_values", "full_values"),
    [
        ("Gemma-3-27B", 1024, 52 * 16 * 2 * 128, 10 * 16 * 2 * 128),
        ("Gemma-4-31B", 1024, 50 * 16 * 2 * 256, 10 * 4 * 2 * 512),
        ("Gemma-4-E2B", 512, 12 * 2 * 256, 3 * 2 * 512),  # its last 20 layers keep nothing
    ],
)
def test_gemmas_windowed_layers_hold_only_their_window(tmp_path, name, window, windowed_values, full_values):
    """A whole context fits in what the full layers need for it, and the others for a little more than a window."""
    context = MODELS[name].context
    budget = 2 * (context * full_values + (window + 4 * BLOCK_SIZE) * windowed_values)
    plan = plan_release(tmp_path, name, every_layer=True, max_model_len=context, kv_cache_memory_bytes=budget)
    [rank] = full_report(plan, None)["plan"]["ranks"]
    assert rank["kv_bytes_per_token"] == 2 * (windowed_values + full_values)
    assert rank["kv_bytes_past_window"] == 2 * full_values
    [costs] = cache_costs(plan, plan.ranks)
    assert costs.groups == {CacheKind(window): 2 * BLOCK_SIZE * windowed_values, FULL: 2 * BLOCK_SIZE * full_values}
    fit = assess_fit(plan, 140 * GIB, 8)
    assert fit.fits and fit.cache_tokens == context
    assert window <= fit.capacity.cache[CacheKind(window)] * BLOCK_SIZE <= window + 4 * BLOCK_SIZE


def test_inspect_gives_gpt_osss_gates_one_row_and_its_ups_another(tmp_path, capsys):
    print_report(plan_release(tmp_path, "gpt-oss-20b", "mxfp4"), None)
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "gate_up_proj" in line]
    assert [(row[0].rpartition(".")[2], row[2]) for row in rows] == [("*[0::2]", "64"), ("*[1::2]", "64")]


def test_a_pipeline_too_long_for_gemmas_shared_cache_is_told_which_layers_share_it(tmp_path):
    MODELS["Gemma-4-E2B"].write(tmp_path)
    [problem] = plan_for(tmp_path, 1, 15, **ON_A_GPU).problems
    assert problem.message.endswith("layers 13 to 34 must stay on one stage. Use 1 to 14.")


@pytest.mark.parametrize(("name", "ending"), [("Gemma-3-1B", "2.0 KiB 1.0 KiB"), ("Phi-4-mini", "GiB 8.0 KiB")])
def test_inspect_shows_the_cache_past_a_window_if_the_context_is_longer(tmp_path, capsys, name, ending):
    print_report(plan_release(tmp_path, name), None)
    assert " ".join(capsys.readouterr().out.split()).endswith(f"{ending} No problems found.")
