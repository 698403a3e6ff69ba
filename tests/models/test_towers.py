"""The towers of Gemma and Qwen3-VL, with their preprocessing, against transformers."""

import re
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers as tf
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from quantserve import Engine
from quantserve.errors import InvalidRequest
from quantserve.models.describe.tensors import matrices_of
from quantserve.models.vision.gemma4.images import TokenBudgetSpec
from quantserve_kernels.cpu import NativeOps
from tests.models.test_families import one_preemption  # noqa: F401
from tests.support.checkpoints import editing_json, editing_tensors
from tests.support.encoders import fp8
from tests.support.fixtures import EXACT, mean_kl, median_kl
from tests.support.seeing_models import (
    SEEING_FAMILIES,
    Seeing,
    answer,
    quantized,
    save_seeing_model,
    served_logprobs,
    with_images,
)
from tests.support.threaded_ranks import ThreadedRanks, plan_for
from tests.support.tiny_models import edit_config, noise_image, random_tokens

PICTURES = [noise_image(150, 90), noise_image(30, 70)]
SMALL = {"max_num_seqs": 2, "kv_cache_memory_bytes": 2**23, "verify": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda kind: save_seeing_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture
def copied(saved, tmp_path):
    """For a test that edits the files."""
    return lambda kind: Seeing(shutil.copytree(saved(kind).folder, tmp_path / kind), saved(kind).model)


@cache
def truth_of(seeing):
    return seeing.logprobs(seeing.prompt(PICTURES), PICTURES)


def assert_sees_as_transformers(seeing, tensor=1, pipeline=1):
    ranks = ThreadedRanks(plan_for(seeing.folder, tensor, pipeline))
    torch.testing.assert_close(served_logprobs(ranks, PICTURES), truth_of(seeing), atol=2e-3, rtol=0)


def messages_of(plan):
    return " ".join(problem.message for problem in plan.problems)


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("kind", SEEING_FAMILIES)
def test_a_prompt_with_two_pictures(saved, kind, tensor, pipeline):
    assert_sees_as_transformers(saved(kind), tensor, pipeline)


@pytest.mark.usefixtures("one_preemption")
@pytest.mark.parametrize("kind", SEEING_FAMILIES)
def test_chunked_prefill_a_prefix_hit_and_a_preemption(saved, kind):
    """Steps are shorter than a picture. The second prompt differs from the first only in its last picture's pixels."""
    seeing, hits = saved(kind), []
    with Engine(seeing.folder, **EXACT, **SMALL, max_num_batched_tokens=12) as engine:
        replica = engine._replica
        for pictures in (PICTURES, [PICTURES[0], PICTURES[1].rotate(180)]):
            tokens, images = with_images(replica.plan.vision.images, pictures)
            outputs = answer(replica.engine, tokens, images, max_tokens=5)
            hits.append(outputs[-1].cached_tokens)
            said = [token for output in outputs for token in output.token_ids]
            truth = seeing.logprobs(tokens + said[:-1], pictures)[-len(said) :]
            reports = [report for output in outputs for report in output.logprobs]
            for row, report in zip(truth, reports, strict=True):
                assert list(report.top_logprobs) == pytest.approx(row[list(report.top_ids)].tolist(), abs=2e-3)
        assert replica.engine.stats.preemptions == 1
    assert hits == [0, images[1].start // 16 * 16] and hits[1] > 0


@pytest.mark.parametrize("kind", ["gemma3", "gemma4_unified"])
def test_the_published_names_and_those_of_transformers_5(copied, kind):
    seeing = copied(kind)
    held = {name: tensor for name, tensor in seeing.model.state_dict().items() if name != "lm_head.weight"}
    published = {
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
        "model.embed_vision.p": "model.vision_embedder.p",
        "multimodal_embedder.": "",
    }
    for renames in ({}, published):
        with editing_tensors(seeing.folder) as tensors:
            tensors.clear()
            for name, tensor in held.items():
                for old, new in renames.items():
                    name = name.replace(old, new)
                tensors[name] = tensor
        assert_sees_as_transformers(seeing)


@pytest.mark.parametrize("format", [None, fp8((32, 32))], ids=["floats", "fp8"])
@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_either_way_round(copied, format, transposed):
    """gate_up_proj is square here, so only down_proj tells the way."""
    folder = copied("qwen3_vl_moe").folder
    seeing = Seeing.load(folder)
    with editing_tensors(folder) as tensors:
        for name, experts in seeing.model.named_parameters():
            if ".experts." not in name:
                continue
            stored = {name: experts}
            if format:
                parts, values = zip(*map(format.encode, experts), strict=True)
                experts.copy_(torch.stack(values))
                stored[name] = torch.stack([part["weight"] for part in parts])
                stored[f"{name}_scale_inv"] = torch.stack([part["weight_scale_inv"] for part in parts])
            tensors |= {key: tensor.mT if transposed else tensor for key, tensor in stored.items()}
    if format:
        edit_config(folder, quantization_config=format.settings)
    assert_sees_as_transformers(seeing, tensor=2)
    native = ThreadedRanks(plan_for(folder), NativeOps(torch.float32, 1))
    assert native.models[0].fallbacks == 0
    assert median_kl(truth_of(seeing), served_logprobs(native, PICTURES)) <= 0.01


@pytest.mark.parametrize("kind", SEEING_FAMILIES)
def test_a_quantized_tower_on_the_native_kernels(saved, tmp_path, kind):
    seeing = quantized(saved(kind), tmp_path)
    ranks = ThreadedRanks(plan_for(tmp_path), NativeOps(torch.float32, 1))
    assert min(matrix.stored.bits_per_weight for matrix in matrices_of(ranks.plan.vision)) < 5
    assert ranks.models[0].fallbacks == 0
    kl = median_kl if kind in ("gemma4", "qwen3_vl_moe") else mean_kl
    assert kl(truth_of(seeing), served_logprobs(ranks, PICTURES)) <= 0.01


@pytest.mark.parametrize("size", [(5, 9), (700, 333), (48, 48), (1000, 6), (6, 1000)])
@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_preprocessing(saved, kind, size):
    picture, images = noise_image(*size), plan_for(saved(kind).folder).vision.images
    inputs, [tokens] = saved(kind).pixels([picture])
    resized = images.resize(picture)
    assert resized.nbytes == tokens * images.bytes_per_token <= images.largest(512).nbytes
    ours = (resized / 255 - images.mean) / images.std
    if kind == "gemma3":
        ours = ours.transpose(2, 0, 1)
    else:
        ours = ours.reshape(-1, 4, ours.shape[1] // 4, 4, 3).transpose(0, 2, 1, 3, 4).reshape(-1, 48)
    np.testing.assert_allclose(ours, inputs["pixel_values"][0, : len(ours)], atol=1e-5)


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_a_budget_is_spent_as_transformers_spends_it(budget):
    """Sizes in simple ratios fall on the edge between two grids."""
    sizes = np.random.default_rng(0).integers(1, 40, (2000, 2)) ** np.array([1, 2]) * 12
    for height, width in [*sizes.tolist(), *sizes[:, ::-1].tolist()]:
        rows, columns = TokenBudgetSpec(tokens=budget).grid(height, width, 48)
        assert (48 * rows, 48 * columns) == get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)


@pytest.mark.parametrize("kind", SEEING_FAMILIES)
def test_the_trial_image_can_be_encoded_and_a_sliver_is_refused(saved, kind):
    [model] = ThreadedRanks(plan_for(saved(kind).folder)).models
    images = model.vision.images
    for context in (3, 512):
        pixels = images.largest(context)
        assert len(model.encode_image(pixels)) * images.bytes_per_token == pixels.nbytes
    with pytest.raises(InvalidRequest, match="1x9000"):
        images.grid(9000, 1)


@pytest.mark.parametrize("kind", ["gemma3", "gemma4_edge", "gemma4_unified", "qwen3_vl"])
def test_text_is_served_without_the_tower(copied, kind):
    seeing, tokens = copied(kind), random_tokens(12)
    text_only = plan_for(seeing.folder, language_model_only=True)
    assert (text_only.vision, text_only.warnings) == (None, plan_for(seeing.folder).warnings)
    with editing_tensors(seeing.folder) as tensors:
        for name in [name for name in tensors if re.search("visual|vision", name)]:  # Gemma 3's projector stays
            del tensors[name]
    plan = plan_for(seeing.folder)
    assert plan.vision is None and "no_vision_tower" in [warning.code for warning in plan.warnings]
    torch.testing.assert_close(ThreadedRanks(plan).logprobs(tokens), seeing.logprobs(tokens, []), atol=2e-3, rtol=0)


def test_siglips_own_head_is_skipped(copied):
    seeing = copied("gemma3")
    config = seeing.model.config.to_diff_dict()
    config["vision_config"]["vision_use_head"] = True
    tf.Gemma3ForConditionalGeneration(tf.Gemma3Config(**config)).save_pretrained(seeing.folder)
    plan = plan_for(seeing.folder)
    assert plan.vision and not plan.problems and any(".head.probe" in name for name in plan.checkpoint.tensors)


def test_deep_features_keep_their_layers_on_the_first_stage(saved):
    assert "only 2 runs of layers" in messages_of(plan_for(saved("qwen3_vl").folder, pipeline=3))


@pytest.mark.parametrize(
    ("kind", "key", "value", "told"),
    [
        ("gemma3", "do_pan_and_scan", True, "send crops as images"),
        ("gemma3", "size", {"height": 96, "width": 96}, "48 high and wide"),
        ("gemma3", "image_processor_type", "CLIPImageProcessor", "only Gemma3ImageProcessor"),
        ("gemma4", "max_soft_tokens", 140, "at most 70"),
        ("gemma4", "pooling_kernel_size", 3, "as in config.json"),
    ],
)
def test_a_processor_that_is_not_computed_is_refused_by_its_field(copied, kind, key, value, told):
    folder = copied(kind).folder
    with editing_json(folder, "preprocessor_config.json") as processor:
        processor[key] = value
    messages = messages_of(plan_for(folder))
    assert key in messages and told in messages
    assert not plan_for(folder, language_model_only=True).problems


def test_an_image_must_fit_in_the_unified_models_window(copied):
    folder = copied("gemma4_unified").folder
    with editing_json(folder) as config:
        config["text_config"]["sliding_window"] = 69
    assert "max_soft_tokens is 70, but this model takes at most 69" in messages_of(plan_for(folder))


def test_a_missing_or_misshapen_bound_is_named(copied):
    folder = copied("gemma4_edge").folder
    with editing_tensors(folder) as tensors:
        missing, misshapen, *_ = (name for name in tensors if name.endswith("input_min"))
        del tensors[missing]
        tensors[misshapen] = torch.zeros(2)
    messages = messages_of(plan_for(folder))
    assert f"{missing} is missing" in messages and f"{misshapen} has shape [2]" in messages
