"""Published mixtures of experts at their real dimensions, as sparse files, with tensors named as they are published."""

import re
from dataclasses import dataclass, field

import transformers as tf

from tests.support.checkpoints import shapes_of, write_sparse
from tests.support.real_sizes import qwen_mtp_shapes, text_sizes

EXPERTS = r"\.experts\.\d+\."
LINEARS = r"(_proj(_qkvz?|_z)?|\.w\d)$"
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2", ".mlp.": ".block_sparse_moe."}
_GRANITE_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}


@dataclass(frozen=True)
class RealModel:
    kind: str
    text: dict
    names: dict = field(default_factory=dict)  # published parts of names, by transformers'
    fused: bool = False  # in the unquantized release

    def write(self, folder, format=None, only=LINEARS, *, every_layer=True):
        """Without `every_layer` it has one layer of each kind, which plans much sooner."""
        text = self.text if every_layer else self.text | self._one_layer_of_each_kind()
        if self.kind == "qwen3_5_moe":
            config = tf.Qwen3_5MoeConfig(text_config=text, vision_config={"out_hidden_size": text["hidden_size"]})
            model_class = tf.Qwen3_5MoeForConditionalGeneration
        else:
            config = tf.AutoConfig.for_model(self.kind, **text)
            model_class = tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        shapes = shapes_of(model_class, config)
        shapes |= self._mtp_shapes(shapes, text["num_hidden_layers"], text["hidden_size"])
        if config.tie_word_embeddings:
            del shapes["lm_head.weight"]
        if format or not self.fused:
            shapes = singly(shapes)
        for theirs, published in self.names.items():
            shapes = {name.replace(theirs, published): shape for name, shape in shapes.items()}
        settings = config.to_diff_dict() | {"architectures": [model_class.__name__], "dtype": "bfloat16"}
        return write_sparse(folder, settings, shapes, format, shards=8, only=only)

    def _one_layer_of_each_kind(self):
        if self.kind == "glm4_moe":
            return {"num_hidden_layers": 2, "first_k_dense_replace": 1}
        if self.kind in ("qwen3_5_moe", "qwen3_next"):
            return {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        return {"num_hidden_layers": 1}

    def _mtp_shapes(self, shapes, depth, hidden):
        if self.kind in ("qwen3_5_moe", "qwen3_next"):
            return qwen_mtp_shapes(shapes)
        if self.kind != "glm4_moe":
            return {}
        last, head = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
        layer = {name.replace(last, head): shape for name, shape in shapes.items() if name.startswith(last)}
        norms = {f"{head}{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
        return layer | norms | {f"{head}eh_proj.weight": (hidden, 2 * hidden)}


def singly(shapes):
    apart = {}
    for name, shape in shapes.items():
        if not re.search(r"experts\.(gate_up|up|down)_proj$", name):
            apart[name] = shape
            continue
        experts, _, fused = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if fused == "gate_up_proj" else (fused,)
        count, rows, columns = shape
        for index in range(count):
            apart |= {f"{experts}.{index}.{part}.weight": (rows // len(parts), columns) for part in parts}
    return apart


def _experts(count, chosen, key="num_local_experts"):
    return {key: count, "num_experts_per_tok": chosen}


def _qwen3(layers, hidden, heads, width):
    text = text_sizes(layers, hidden, 8 * width, heads, 4, 151936) | _experts(128, 8, "num_experts")
    return RealModel("qwen3_moe", text | {"head_dim": 128, "moe_intermediate_size": width, "norm_topk_prob": True})


def _hybrid(kind, layers, hidden, heads, value_heads, count, chosen, width, vocabulary):
    text = text_sizes(layers, hidden, width, heads, 2, vocabulary) | _experts(count, chosen, "num_experts")
    widths = {"moe_intermediate_size": width, "shared_expert_intermediate_size": width}
    return RealModel(kind, text | widths | {"linear_num_value_heads": value_heads}, fused=kind == "qwen3_5_moe")


def _glm(layers, dense_layers, hidden, mlp, count, width, **settings):
    text = text_sizes(layers, hidden, mlp, 96, 8, 151552) | _experts(count, 8, "n_routed_experts")
    text |= {"head_dim": 128, "attention_bias": True, "moe_intermediate_size": width}
    return RealModel("glm4_moe", text | {"first_k_dense_replace": dense_layers} | settings)


_GRANITE = text_sizes(24, 1024, 512, 16, 8, 49155) | _experts(32, 8) | {"tie_word_embeddings": True}
_MINIMAX = text_sizes(62, 3072, 1536, 48, 8, 200064) | _experts(256, 8) | {"rotary_dim": 64}
_MIXTRAL = text_sizes(32, 4096, 14336, 32, 8, 32000) | _experts(8, 2)
MODELS = {
    "Granite-3.1-1B-A400M": RealModel("granitemoe", _GRANITE, _GRANITE_NAMES, fused=True),
    "Mixtral-8x7B": RealModel("mixtral", _MIXTRAL, _MIXTRAL_NAMES),
    "MiniMax-M2": RealModel("minimax_m2", _MINIMAX, _MIXTRAL_NAMES),
    "Qwen3-30B-A3B": _qwen3(48, 2048, 32, 768),
    "Qwen3-235B-A22B": _qwen3(94, 4096, 64, 1536),
    "Qwen3-Next-80B-A3B": _hybrid("qwen3_next", 48, 2048, 16, 32, 512, 10, 512, 151936),
    "Qwen3.5-35B-A3B": _hybrid("qwen3_5_moe", 40, 2048, 16, 32, 256, 8, 512, 248320),
    "Qwen3.5-397B-A17B": _hybrid("qwen3_5_moe", 60, 4096, 32, 64, 512, 10, 1024, 248320),
    "GLM-4.5": _glm(92, 3, 5120, 12288, 160, 1536, use_qk_norm=True, routed_scaling_factor=2.5),
    "GLM-4.5-Air": _glm(46, 1, 4096, 10944, 128, 1408),
}
