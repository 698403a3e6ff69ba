"""Published checkpoints as sparse files: transformers gives the shapes, and the releases the names and formats."""

import functools
import json
import re
import string
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

import transformers as tf

from tests.support import published_configs as configs
from tests.support.checkpoints import save, shapes_of
from tests.support.published_formats import BFLOAT16, Quantization
from tests.support.real_experts import singly

_LAYER = re.compile(r"(?<!mtp\.)layers\.(\d+)\.")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a family's tensors lie."""

    prefix: str = "model."
    head: str = "lm_head."
    towers: tuple[str, ...] = ()  # a tensor of each module beside the language model
    fused: bool = False  # whether experts are, unless a quantizer takes them apart
    files: dict = field(default_factory=dict)  # other JSON files, by name
    add: Callable | None = None  # given the shapes and the text's config, the tensors that transformers does not keep


@dataclass(frozen=True, kw_only=True)
class PublishedModel:
    config: dict
    layers: str  # a letter for each, the same for those with the same tensors
    one_of_each: dict = field(default_factory=dict)  # settings that leave one layer of each letter, in order
    layout: Layout = Layout()
    context: int
    billions: float  # of weights in the language model, with no MTP head
    active_billions: float | None = None

    @property
    def kinds(self):
        return "".join(dict.fromkeys(self.layers))

    def write(self, folder, quantization: Quantization = BFLOAT16, *, every_layer=False):
        """Without `every_layer` it has one layer of each kind, which plans much sooner."""
        config = deepcopy(self.config)
        text = config.get("text_config", config)
        fewer = self.one_of_each | {"num_hidden_layers": len(self.kinds)}
        shapes = _text_shapes(json.dumps(text | fewer))
        if every_layer:
            shapes = self._with_every_layer(shapes)
        else:
            text |= fewer
        layout = self.layout
        shapes = shapes | (layout.add(shapes, text) if layout.add else {})
        if not layout.fused or quantization.takes_experts_apart:
            shapes = singly(shapes)
        shapes = {self._published_name(name): shape for name, shape in shapes.items()}
        shapes |= dict.fromkeys(layout.towers, (16,))
        tensors = quantization.encode(shapes)
        if quantization.settings:
            (text if quantization.in_text_config else config)["quantization_config"] = quantization.settings
        save(folder, config, tensors, shards=4)
        if quantization.side_file:
            Path(folder, "hf_quant_config.json").write_text(json.dumps({"quantization": quantization.side_file}))
        for file, content in layout.files.items():
            Path(folder, file).write_text(json.dumps(content))
        for reference in config.get("auto_map", {}).values():
            Path(folder, reference.partition(".")[0] + ".py").touch()
        return str(folder)

    def layers_like(self, name):
        """How many tensors of the whole model this one stands for, where there is one layer of each kind."""
        found = _LAYER.search(name)
        if not found:
            return 1
        index = int(found[1])
        return self.layers.count(self.kinds[index]) if index < len(self.kinds) else 1

    def _with_every_layer(self, shapes):
        every = {name: shape for name, shape in shapes.items() if not _LAYER.search(name)}
        for index, kind in enumerate(self.layers):
            every |= _copy_of_layer(shapes, self.kinds.index(kind), f"model.layers.{index}.")
        return every

    def _published_name(self, name):
        if name.startswith("lm_head."):
            return name.replace("lm_head.", self.layout.head)
        return re.sub(r"^model\.", self.layout.prefix, name)


@functools.cache
def _text_shapes(settings):
    text = json.loads(settings)
    model_type = text.pop("model_type").replace("kimi_k2", "deepseek_v3")
    config = tf.AutoConfig.for_model(model_type, **text)
    model_class = tf.Mistral4ForCausalLM if model_type == "mistral4" else tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    shapes = shapes_of(model_class, config)
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    return shapes


def _copy_of_layer(shapes, index, prefix):
    layer = f"model.layers.{index}."
    return {name.replace(layer, prefix): shape for name, shape in shapes.items() if name.startswith(layer)}


def _unused_keys_and_values(shapes, text):
    """The layers that borrow a cache still have these."""
    unused = {}
    depth = text["num_hidden_layers"]
    for index in range(depth - text["num_kv_shared_layers"], depth):
        attention = f"model.layers.{index}.self_attn"
        [head_dim] = shapes[f"{attention}.q_norm.weight"]
        shape = text["num_key_value_heads"] * head_dim, text["hidden_size"]
        unused |= {f"{attention}.{name}.weight": shape for name in ("k_proj", "v_proj")}
        unused[f"{attention}.k_norm.weight"] = (head_dim,)
    return unused


def _numbered_mtp(shapes, text):
    depth, hidden = text["num_hidden_layers"], text["hidden_size"]
    own = dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (hidden,))
    own |= dict.fromkeys(["embed_tokens", "shared_head.head"], (text["vocab_size"], hidden))
    own["eh_proj"] = hidden, 2 * hidden
    head = f"model.layers.{depth}."
    return _copy_of_layer(shapes, depth - 1, head) | {f"{head}{name}.weight": shape for name, shape in own.items()}


def _rotary_frequencies(shapes, text):
    return {f"model.layers.{index}.self_attn.rotary_emb.inv_freq": (56,) for index in range(text["num_hidden_layers"])}


def _nemotron_mtp(shapes, text):
    """Of its two layers, the first."""
    hidden = text["hidden_size"]
    layer = _copy_of_layer(shapes, text["hybrid_override_pattern"].index("*"), "mtp.layers.0.")
    return layer | {"mtp.layers.0.eh_proj.weight": (hidden, 2 * hidden), "mtp.layers.0.enorm.weight": (hidden,)}


def _under_language_model(*towers, **more):
    return Layout(prefix="language_model.model.", head="language_model.lm_head.", towers=towers, **more)


def _gemma4_layout(*towers, add=None):
    towers = tuple(f"model.{name}" for name in ("embed_vision.embedding_projection.weight", *towers))
    return Layout(prefix="model.language_model.", towers=towers, fused=True, add=add)


_SIGLIP = _under_language_model(
    "vision_tower.vision_model.post_layernorm.weight", "multi_modal_projector.mm_input_projection_weight"
)
_PIXTRAL = _under_language_model("vision_tower.ln_pre.weight", "multi_modal_projector.norm.weight", fused=True)
_PIXTRAL_WITH_PARAMS = replace(_PIXTRAL, files={"params.json": {"yarn": {"factor": 128, "apply_scale": False}}})
_MOONVIT = _under_language_model("vision_tower.encoder.final_layernorm.weight", "mm_projector.pre_norm.weight")
_GEMMA4 = _gemma4_layout("vision_tower.std_scale")
_GEMMA4_UNIFIED = _gemma4_layout("vision_embedder.pos_embedding", "embed_audio.embedding_projection.weight")
_GEMMA4_SMALL = _gemma4_layout(
    "vision_tower.patch_embedder.position_embedding_table",
    "audio_tower.output_proj.bias",
    "embed_audio.embedding_projection.weight",
    add=_unused_keys_and_values,
)
_TWO_KINDS = {"layer_types": [configs.SLIDING, configs.FULL]}


def _model(config, context, billions, active=None, layout=None, layers=None, **one_of_each):
    """`layers` may be too long. Where all are alike they count as two kinds, so that there are two for a pipeline."""
    depth = config.get("text_config", config)["num_hidden_layers"]
    return PublishedModel(
        config=config,
        layers=(layers or "ab" * depth)[:depth],
        one_of_each=one_of_each,
        layout=layout or Layout(),
        context=context,
        billions=billions,
        active_billions=active,
    )


def _gemma3(config, context, billions, layout=None):
    return _model(config, context, billions, layout=layout, layers="sssssf" * 11, sliding_window_pattern=2)


def _gemma4(config, billions, active=None, layout=_GEMMA4):
    return _model(config, 262144, billions, active, layout, "sssssf" * 10, **_TWO_KINDS)


def _small_gemma4(config, billions):
    """Its per-layer embeddings are as wide as it is deep, so no layer is left out."""
    return _model(config, 131072, billions, layout=_GEMMA4_SMALL, layers=string.ascii_letters)


def _gpt_oss(config, billions, active):
    return _model(config, 131072, billions, active, Layout(fused=True), "sf" * 18, **_TWO_KINDS)


def _deepseek(config, context, billions, active, layout):
    dense = config.get("text_config", config)["first_k_dense_replace"]
    return _model(config, context, billions, active, layout, "d" * dense + "e" * 61, first_k_dense_replace=1)


def _nemotron(config, context, billions, active=None, add=None):
    pattern = config["hybrid_override_pattern"]
    layout, kinds = Layout(prefix="backbone.", add=add), "".join(dict.fromkeys(pattern))
    return _model(config, context, billions, active, layout, pattern, hybrid_override_pattern=kinds)


MODELS = {
    "Gemma-3-1B": _gemma3(configs.GEMMA_3_1B, 32768, 1.0),
    "Gemma-3-27B": _gemma3(configs.GEMMA_3_27B, 131072, 27.0, _SIGLIP),
    "Gemma-4-E2B": _small_gemma4(configs.GEMMA_4_E2B, 4.63),
    "Gemma-4-E4B": _small_gemma4(configs.GEMMA_4_E4B, 7.46),
    "Gemma-4-12B": _gemma4(configs.GEMMA_4_12B, 11.9, layout=_GEMMA4_UNIFIED),
    "Gemma-4-26B-A4B": _gemma4(configs.GEMMA_4_26B, 25.2, 3.8),
    "Gemma-4-31B": _gemma4(configs.GEMMA_4_31B, 30.7),
    "Phi-3-mini-4k": _model(configs.PHI_3_MINI, 4096, 3.82),
    "Phi-3.5-mini": _model(configs.PHI_3_5_MINI, 131072, 3.82),
    "Phi-4-mini": _model(configs.PHI_4_MINI, 131072, 3.84),
    "Phi-4": _model(configs.PHI_4, 16384, 14.66),
    "Ministral-3-8B": _model(configs.MINISTRAL_3_8B, 262144, 8.49, layout=_PIXTRAL),
    "Mistral-Small-3.2": _model(configs.MISTRAL_SMALL_3_2, 131072, 23.6, layout=_PIXTRAL),
    "Mistral-Small-4": _model(configs.MISTRAL_SMALL_4, 1048576, 119, 6.5, _PIXTRAL_WITH_PARAMS),
    "gpt-oss-20b": _gpt_oss(configs.GPT_OSS_20B, 20.91, 3.61),
    "gpt-oss-120b": _gpt_oss(configs.GPT_OSS_120B, 116.83, 5.13),
    "DeepSeek-V3": _deepseek(configs.DEEPSEEK_V3, 163840, 671, 37, Layout(add=_numbered_mtp)),
    "Kimi-K2": _deepseek(configs.KIMI_K2, 131072, 1026, 32, Layout(add=_rotary_frequencies)),
    "Kimi-K2.5": _deepseek(configs.KIMI_K2_5, 262144, 1026, 32, _MOONVIT),
    "Nemotron-H-8B": _nemotron(configs.NEMOTRON_H_8B, 8192, 8.1),
    "Nemotron-Nano-9B-v2": _nemotron(configs.NEMOTRON_NANO_9B, 131072, 8.89),
    "Nemotron-3-Nano": _nemotron(configs.NEMOTRON_3_NANO, 262144, 31.6, 3.6),
    "Nemotron-3-Super": _nemotron(configs.NEMOTRON_3_SUPER, 262144, 120.6, 12.7, _nemotron_mtp),
}
