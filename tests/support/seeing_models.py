"""Tiny random models that see, with their image processors. transformers builds them and gives their truth."""

import hashlib
import queue
import shutil
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers as tf

from quantserve.engine.messages import Image, Request
from quantserve.models.interface import ImageSpan
from quantserve.sampling import Sampling
from tests.support.checkpoints import editing_json, write_checkpoint
from tests.support.encoders import ct_packed
from tests.support.tiny_models import (
    IMAGE_END,
    IMAGE_START,
    IMAGE_TOKEN,
    PATCH_SIZES,
    TEXT_FAMILIES,
    random_tokens,
    save_tiny_model,
    true_logprobs,
)

_TEXT = {
    "vocab_size": 259,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_LAYERS = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
_SIGLIP = _LAYERS | {"patch_size": 4, "image_size": 48, "vision_use_head": False}
_GEMMA4_PATCHES = {"patch_size": 4, "pooling_kernel_size": 2}
_GEMMA4_TOWER = _LAYERS | _GEMMA4_PATCHES | {"num_key_value_heads": 4, "head_dim": 24, "position_embedding_size": 140}
_EMBEDDER = _GEMMA4_PATCHES | {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 70}
_TWO_WAY = {"use_bidirectional_attention": "vision"}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [1, 0],
}
_QWEN = {
    "num_hidden_layers": 3,  # two take deep features, which leaves one for a second stage
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 5, 3]},
}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [1]}


def _text_of(family):
    return TEXT_FAMILIES[family][1]


# Each has a model_type, and the settings of its text and of its tower. `tiny_models.py` has the older Qwens.
SEEING_FAMILIES = {
    "gemma3": ("gemma3", _text_of("gemma3_text"), _SIGLIP),
    "gemma4": ("gemma4", _text_of("gemma4_moe") | _TWO_WAY, _GEMMA4_TOWER | {"standardize": True}),
    "gemma4_edge": ("gemma4", _text_of("gemma4_edge"), _GEMMA4_TOWER | {"use_clipped_linears": True}),
    "gemma4_unified": ("gemma4_unified", _text_of("gemma4_text") | {"sliding_window": 70}, _EMBEDDER),
    "qwen3_vl": ("qwen3_vl", _QWEN, _QWEN_TOWER),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN | _QWEN_EXPERTS, _QWEN_TOWER),
}


@dataclass(frozen=True)
class Seeing:
    folder: Path
    model: torch.nn.Module

    @classmethod
    def load(cls, folder):
        model = tf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        return cls(folder, model.requires_grad_(False))

    @property
    def processor(self):
        return _processor_class(self.model.config.model_type).from_pretrained(self.folder)

    def pixels(self, pictures):
        """What the model takes of the pictures, and the number of tokens of each."""
        config, processor = self.model.config, self.processor
        if config.model_type == "gemma4_unified":
            # Its own processor needs torchvision. It differs from Gemma 4's only in joining each token's patches.
            processor.patch_size *= processor.pooling_kernel_size
            processor.pooling_kernel_size = 1
        inputs = dict(processor(pictures, return_tensors="pt"))
        if config.model_type == "gemma3":
            return inputs, [config.mm_tokens_per_image] * len(inputs.pop("num_crops"))
        if "image_grid_thw" in inputs:
            return inputs, (inputs["image_grid_thw"].prod(1) // config.vision_config.spatial_merge_size**2).tolist()
        return inputs, inputs.pop("num_soft_tokens_per_image").tolist()

    def prompt(self, pictures):
        return prompt_with_images(self.pixels(pictures)[1])

    def logprobs(self, tokens, pictures):
        if not pictures:
            return true_logprobs(self.model, tokens)
        key = "token_type_ids" if self.model.config.model_type == "gemma3" else "mm_token_type_ids"
        is_image = (torch.tensor([tokens]) == IMAGE_TOKEN).int()
        return true_logprobs(self.model, tokens, **{key: is_image}, **self.pixels(pictures)[0])


def save_seeing_model(folder, kind, *, tower=None, **overrides):
    """`overrides` go in the text config, and `tower` in the tower's."""
    if kind in PATCH_SIZES:
        model = save_tiny_model(folder, kind, **overrides)
    else:
        model = _randomized(_build(kind, overrides, tower or {}))
        model.save_pretrained(folder)
    _processor(model.config).save_pretrained(folder)
    if kind == "gemma4_unified":
        with editing_json(folder, "preprocessor_config.json") as processor:
            processor["image_processor_type"] = "Gemma4UnifiedImageProcessor"
    return Seeing(folder, model)


def quantized(seeing, folder):
    """A copy in int4, its tower included."""
    linears = r"(_proj|_projection|_dense|\.linear|fc\d|qkv)$"
    # A small tower's patches have fewer values than a group.
    written = write_checkpoint(folder, seeing.model, ct_packed(group=32), only=linears, per_module={"input_proj": None})
    shutil.copy(seeing.folder / "preprocessor_config.json", folder)
    return Seeing(folder, written.model)


def _build(kind, overrides, tower_overrides):
    model_type, text, tower = deepcopy(SEEING_FAMILIES[kind])
    tokens = {"image_token_id": IMAGE_TOKEN, "video_token_id": 251, "vision_start_token_id": IMAGE_START}
    if model_type == "gemma3":
        tokens = {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 16}
    text, tower = _TEXT | text | overrides, tower | tower_overrides
    config = tf.AutoConfig.for_model(model_type, text_config=text, vision_config=tower, **tokens)
    return tf.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)


def _randomized(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter += 0.2 * torch.randn_like(parameter)
        elif "position_embedding" in name or "pos_embed" in name:
            parameter.normal_(std=0.5)
        else:
            inputs = parameter.shape[-1] if parameter.dim() == 3 else parameter[0].numel()
            parameter.normal_(std=inputs**-0.5)
        if name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            parameter /= len(parameter) ** 0.5  # Gemma 4 does not scale its scores, so its norms must
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "std_scale", "put_max")):  # bounds as tight as these clip much
            buffer.uniform_(0.5, 1.5)
        elif name.endswith(("std_bias", "put_min")):
            buffer.uniform_(-1.5, -0.5)
    return model


def _processor_class(model_type):
    if model_type.startswith("qwen"):
        return tf.Qwen2VLImageProcessorPil
    return tf.Gemma3ImageProcessorPil if model_type == "gemma3" else tf.Gemma4ImageProcessorPil


def _processor(config):
    tower = config.vision_config
    if config.model_type == "gemma3":
        settings = {"size": {"height": tower.image_size, "width": tower.image_size}}
    elif config.model_type.startswith("gemma4"):
        settings = _GEMMA4_PATCHES | {"max_soft_tokens": 70}  # the smallest budget that transformers takes
    else:
        settings = {"patch_size": tower.patch_size, "size": {"shortest_edge": 3000, "longest_edge": 40000}}
    return _processor_class(config.model_type)(image_mean=[0.4, 0.5, 0.6], **settings)


def prompt_with_images(lengths):
    tokens = [7]
    for number, length in enumerate(lengths):
        tokens += [IMAGE_START, *[IMAGE_TOKEN] * length, IMAGE_END, *random_tokens(4, number)]
    return tokens


def illustrated(images, pictures):
    """A prompt with the pictures as we size them, and their spans in it."""
    grids = [images.grid(picture.height, picture.width) for picture in pictures]
    tokens = prompt_with_images([rows * columns for rows, columns in grids])
    starts = [place + 1 for place, token in enumerate(tokens) if token == IMAGE_START]
    return tokens, [ImageSpan(start, grid[0] * grid[1], grid) for start, grid in zip(starts, grids, strict=True)]


def served_logprobs(ranks, pictures):
    """Of the `illustrated` prompt on `ThreadedRanks`, in one step."""
    images = ranks.plan.vision.images
    tokens, spans = illustrated(images, pictures)
    ahead = torch.zeros(len(tokens), dtype=torch.int32)
    for start, length, _ in spans:
        ahead[start : start + length] = torch.arange(length).flip(0)
    pixels = [images.resize(picture) for picture in pictures]
    step = {
        "positions": torch.tensor(ranks.models[-1].positions(spans, len(tokens)), dtype=torch.int32),
        "image_rows": (torch.tensor(tokens) == images.token_id).nonzero()[:, 0],
        "image_embeddings": ranks.on_stage(0, lambda rank: torch.cat(list(map(rank.encode_image, pixels)))),
        "ahead": ahead,
    }
    return ranks.head(ranks.hidden(tokens, [len(tokens)], step))


def with_images(images, pictures):
    """The `illustrated` prompt, and its images as the engine takes them."""
    tokens, spans = illustrated(images, pictures)
    placed = []
    for picture, (start, length, grid) in zip(pictures, spans, strict=True):
        pixels = images.resize(picture)
        digest = hashlib.sha256(pixels.tobytes()).digest()
        placed.append(Image(start=start, length=length, grid=grid, digest=digest, pixels=pixels))
    return tokens, placed


def answer(engine, tokens, images, *, max_tokens, **fields):
    """The outputs of a greedy request."""
    inbox = queue.SimpleQueue()
    marks = dict.fromkeys(range(IMAGE_TOKEN, 259), -100)  # transformers would take them for another picture
    sampling = Sampling(max_tokens=max_tokens, temperature=0, logit_bias=marks, logprobs=5)
    engine.submit(Request(prompt=tokens, sampling=sampling, images=images, **fields), inbox.put)
    outputs = []
    while not (outputs and outputs[-1].finish_reason):
        outputs += inbox.get(timeout=120)
        assert outputs[-1].error is None
    return outputs
