"""Read SigLIP, Gemma 3's projector and its image processor from a checkpoint."""

from __future__ import annotations

import math

from quantserve.models.blocks.mlp.spec import MlpSpec
from quantserve.models.describe.activation import read_activation
from quantserve.models.describe.config import Config
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.tensors import Matrix, Norm
from quantserve.models.describe.wrapper import find_module
from quantserve.models.vision.image_processor import BILINEAR, ProcessorClass, read_image_processor, read_images
from quantserve.models.vision.images import MOST_TOKENS, ImageSpec, MarkupSpec
from quantserve.models.vision.layer_specs import VisionAttentionSpec, VisionLayerSpec, read_layer_norm
from quantserve.models.vision.siglip.spec import SiglipSpec, SquareSpec

TOWER, PROJECTOR = "vision_tower", "multi_modal_projector"

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_PROCESSOR = ProcessorClass(
    name="Gemma3ImageProcessor",
    pattern="Gemma3ImageProcessor",
    defaults={
        "size": {"height": 224, "width": 224},
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "resample": BILINEAR,
    },
)
_MARKUP = MarkupSpec(mark="{boi_token}", replacement="\n\n{boi_token}{image_token}{eoi_token}\n\n")


def read_siglip(config: Config, inventory: Inventory, text_width: int) -> SiglipSpec:
    vision = config.section("vision_config").with_defaults(**_DEFAULTS)
    if vision.values.get("model_type", "siglip_vision_model") != "siglip_vision_model":
        vision.refuse("model_type", "only SigLIP is computed. Pass --language-model-only", "unsupported_architecture")
    images = _read_images(config, vision, inventory)
    hidden, eps, patch = vision.size("hidden_size"), vision.number("layer_norm_eps", most=1), images.patch_size
    patches = (vision.size("image_size") // patch) ** 2

    tower, projector = find_module(inventory, TOWER), find_module(inventory, PROJECTOR)
    tower = inventory.first_held(f"{tower}.vision_model", tower)  # transformers 5 drops that level
    inventory.skip(f"{tower}.head")  # SigLIP's own summary of a picture, which Gemma does not read
    modules = [f"{tower}.encoder.layers.{index}" for index in range(vision.size("num_hidden_layers", most=1024))]
    return SiglipSpec(
        images=images,
        patch_weight=inventory.vector(f"{tower}.embeddings.patch_embedding.weight", hidden, 3, patch, patch),
        patch_bias=inventory.vector(f"{tower}.embeddings.patch_embedding.bias", hidden),
        position_table=inventory.vector(f"{tower}.embeddings.position_embedding.weight", patches, hidden),
        layers=tuple(_read_layer(vision, inventory, module) for module in modules),
        norm=read_layer_norm(inventory, f"{tower}.post_layernorm", hidden, eps),
        token_norm=Norm(weight=inventory.vector(f"{projector}.mm_soft_emb_norm.weight", hidden), eps=eps, offset=1.0),
        projection=inventory.vector(f"{projector}.mm_input_projection_weight", hidden, text_width),
    )


def _read_layer(vision: Config, inventory: Inventory, module: str) -> VisionLayerSpec:
    hidden, width = vision.size("hidden_size"), vision.size("intermediate_size")
    heads, eps = vision.size("num_attention_heads"), vision.number("layer_norm_eps", most=1)
    vision.require(hidden % heads == 0, "hidden_size", "a multiple of num_attention_heads")

    def matrix(name: str, rows: int, columns: int) -> Matrix:
        return inventory.matrix(f"{module}.{name}", rows, columns, bias=True, quantize=False)

    q, k, v, out = (matrix(f"self_attn.{name}_proj", hidden, hidden) for name in ("q", "k", "v", "out"))
    mlp = MlpSpec(
        up=matrix("mlp.fc1", width, hidden), down=matrix("mlp.fc2", hidden, width), activation=read_activation(vision)
    )
    return VisionLayerSpec(
        attention_norm=read_layer_norm(inventory, f"{module}.layer_norm1", hidden, eps),
        attention=VisionAttentionSpec(heads=heads, q=q, k=k, v=v, out=out),
        feed_forward_norm=read_layer_norm(inventory, f"{module}.layer_norm2", hidden, eps),
        feed_forward=mlp,
    )


def _read_images(config: Config, vision: Config, inventory: Inventory) -> ImageSpec:
    pixels, patch = vision.size("image_size", most=8192), vision.size("patch_size", most=256)
    tokens = config.size("mm_tokens_per_image", 256, most=MOST_TOKENS)
    side = math.isqrt(tokens)
    tiles_the_image = side**2 == tokens and pixels % (side * patch) == 0
    config.require(tiles_the_image, "mm_tokens_per_image", "a square whose side divides the image's patches")

    size = {"height": pixels, "width": pixels}
    processor = read_image_processor(config, inventory, _PROCESSOR, {"size": size})
    asked = {key: value for key, value in processor.section("size").values.items() if value is not None}
    processor.require(asked == size, "size", f"{pixels} high and wide, as in config.json's vision_config")
    if processor.flag("do_pan_and_scan"):
        why = "quantserve shows the model each image whole. Set it to false in a copy, and send crops as images"
        processor.refuse("do_pan_and_scan", why)

    id_key = "image_token_id" if config.has("image_token_id") else "image_token_index"
    return read_images(
        processor,
        token_id=config.size(id_key, 262144, least=0),
        markup=_MARKUP,
        patch_size=patch,
        merge_size=pixels // (side * patch),
        sizing=SquareSpec(side=side),
    )
