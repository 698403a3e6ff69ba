"""Published models that see, from their own config.json and tensor names, planned at full size on sparse files."""

from copy import deepcopy

import pytest
import torch
import transformers as tf

from quantserve.collectives import Group
from quantserve.plan.layout import lay_out
from quantserve.plan.load import load_model
from quantserve_kernels.reference import ReferenceOps
from tests.support import published_configs as configs
from tests.support.checkpoints import encode, save, shapes_of
from tests.support.placement import placed_tensors
from tests.support.real_sizes import text_sizes
from tests.support.threaded_ranks import plan_for

_SO400M = {"hidden_size": 1152, "intermediate_size": 4304}
_SIGLIP = {"model_type": "siglip_vision_model", "image_size": 896, "patch_size": 14, "vision_use_head": False}
GEMMA3_27B = configs.GEMMA_3_27B | {
    "image_token_index": 262144,
    "mm_tokens_per_image": 256,
    "vision_config": _SO400M | _SIGLIP | {"num_hidden_layers": 27, "num_attention_heads": 16},
}


def gemma4_tower(sizes, heads):
    patches = {"patch_size": 16, "pooling_kernel_size": 3, "position_embedding_size": 10240}
    attention = {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": sizes["hidden_size"] // heads}
    rope = {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}
    return {"image_token_id": 258880, "vision_config": sizes | patches | attention | rope}


LARGE_TOWER = gemma4_tower(_SO400M | {"num_hidden_layers": 27, "standardize": True}, heads=16)
EDGE_TOWER = gemma4_tower(
    {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "use_clipped_linears": True}, heads=12
)
EMBEDDER = {"vision_config": {"mm_embed_dim": 3840, "mm_posemb_size": 1120, "output_proj_dims": 3840}}


def qwen3_vl(model_type, text):
    rope_scaling = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    tower = {"model_type": model_type, "depth": 27, "num_heads": 16, "deepstack_visual_indexes": [8, 16, 24]}
    return {
        "model_type": model_type,
        "image_token_id": 151655,
        "tie_word_embeddings": False,
        "text_config": text | {"head_dim": 128, "rope_theta": 5000000, "rope_scaling": rope_scaling},
        "vision_config": _SO400M | tower | {"out_hidden_size": text["hidden_size"]},
    }


QWEN3_VL_8B = qwen3_vl("qwen3_vl", text_sizes(36, 4096, 12288, 32, 8, 151936))
QWEN3_VL_30B = qwen3_vl(
    "qwen3_vl_moe",
    text_sizes(48, 2048, 6144, 32, 4, 151936)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
)
# From the names that transformers 5 holds to the published ones.
RENAMED = {
    "gemma3": {
        "model.language_model.": "language_model.model.",
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.multi_modal_projector.": "multi_modal_projector.",
    },
    "gemma4_unified": {"embed_vision.p": "vision_embedder.p", "multimodal_embedder.": ""},
}


def with_few_layers(text):
    """Experts take long to plan. Per-layer embeddings are as wide as the model is deep, so those models stay whole."""
    if text.get("hidden_size_per_layer_input"):
        return text
    return text | {"num_hidden_layers": 6} | ({"layer_types": text["layer_types"][:6]} if "layer_types" in text else {})


def write_published(folder, settings, format):
    settings = settings | {"text_config": with_few_layers(settings["text_config"])}
    config = tf.AutoConfig.for_model(**deepcopy(settings))
    shapes = shapes_of(tf.AutoModelForImageTextToText.from_config, config)
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    stored, _, quantization = encode(tensors, format, only=r"language_model.*_proj$")
    for old, new in RENAMED.get(config.model_type, {}).items():
        stored = {name.replace(old, new): tensor for name, tensor in stored.items()}
    for name in shapes:
        if config.model_type == "qwen3_vl_moe" and ".experts." in name:
            count, outputs, inputs = shapes[name]
            stored[name] = torch.empty(count, inputs, outputs, dtype=torch.float8_e4m3fn, device="meta")
            stored[f"{name}_scale_inv"] = torch.empty(count, inputs // 128, outputs // 128, device="meta")
    save(folder, settings | ({"quantization_config": quantization} if format else {}), stored, shards=4)


# A model, a format that it is published in, and the rows and columns of tokens that a 4032 x 3024 photo becomes.
RELEASES = {
    "Gemma-3-27B": (GEMMA3_27B, "ct-w4a16", (16, 16)),
    "Gemma-4-26B-A4B": (configs.GEMMA_4_26B | LARGE_TOWER, None, (14, 19)),
    "Gemma-4-E2B": (configs.GEMMA_4_E2B | EDGE_TOWER, None, (14, 19)),
    "Gemma-4-E4B": (configs.GEMMA_4_E4B | EDGE_TOWER, None, (14, 19)),
    "Gemma-4-12B": (configs.GEMMA_4_12B | EMBEDDER, None, (14, 19)),
    "Qwen3-VL-8B": (QWEN3_VL_8B, "fp8-block", (94, 126)),
    "Qwen3-VL-30B-A3B": (QWEN3_VL_30B, "fp8-block", (94, 126)),
}


@pytest.mark.parametrize("name", RELEASES)
def test_every_tensor_is_placed(tmp_path, name):
    settings, format, grid = RELEASES[name]
    write_published(tmp_path, settings, format)
    plan = plan_for(tmp_path, 4)
    assert plan.problems == []
    for ranks in (plan.ranks, lay_out(plan.model, 1, 1)):
        assert placed_tensors(ranks) == set(plan.checkpoint.tensors)
    load_model(plan, 3, ReferenceOps(torch.device("meta"), torch.bfloat16), Group())
    assert plan.ranks[0].spec.vision.is_split == (name != "Gemma-4-12B")
    assert plan.vision.images.grid(3024, 4032) == grid
    assert plan.model.looks_ahead == (name in ("Gemma-3-27B", "Gemma-4-26B-A4B", "Gemma-4-12B"))
