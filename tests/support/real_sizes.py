"""Published models at their real dimensions, as sparse files whose tensor names and shapes come from transformers."""

import transformers as tf

from tests.support.checkpoints import shapes_of, write_sparse
from tests.support.encoders import bnb_nf4, gptq, nvfp4


def text_sizes(layers, hidden, mlp, heads, kv_heads, vocabulary):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
    }


def _write(folder, model_class, config, format=None, extra=None, **choices):
    shapes = shapes_of(model_class, config)
    shapes |= extra(shapes) if extra else {}
    settings = config.to_diff_dict() | {"architectures": [model_class.__name__], "dtype": "bfloat16"}
    return write_sparse(folder, settings, shapes, format, shards=8, **choices)


def qwen1_5_14b_gptq(folder):
    def zero_biases(shapes):
        return {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items() if "_proj.weight" in name}

    config = tf.Qwen2Config(**text_sizes(40, 5120, 13696, 40, 40, 152064))
    return _write(folder, tf.Qwen2ForCausalLM, config, gptq(), zero_biases)


def llama_3_8b(folder):
    return _write(folder, tf.LlamaForCausalLM, tf.LlamaConfig(**text_sizes(32, 4096, 14336, 32, 8, 128256)))


def one_layer_of_70b(folder):
    return _write(folder, tf.LlamaForCausalLM, tf.LlamaConfig(**text_sizes(1, 8192, 28672, 64, 8, 1024)), nvfp4())


def llama_3_70b_gptq(folder):
    return _write(folder, tf.LlamaForCausalLM, tf.LlamaConfig(**text_sizes(80, 8192, 28672, 64, 8, 128256)), gptq())


def qwen2_5_vl_72b_bnb(folder):
    config = tf.Qwen2_5_VLConfig(
        text_config=text_sizes(80, 8192, 29568, 64, 8, 152064),
        vision_config={"hidden_size": 1280, "intermediate_size": 3456, "out_hidden_size": 8192},
    )
    left_alone = {r"layers\.[01]\.mlp\.up_proj": None, r"layers\.60\.self_attn\.k_proj": None}
    model_class = tf.Qwen2_5_VLForConditionalGeneration
    return _write(folder, model_class, config, bnb_nf4(double=True), only=r"(_proj|qkv)$", per_module=left_alone)


def qwen_mtp_shapes(shapes):
    layer = next(name for name in shapes if name.endswith("self_attn.q_norm.weight")).split("self_attn")[0]
    [hidden] = shapes[f"{layer}input_layernorm.weight"]
    head = {name.replace(layer, "mtp.layers.0."): shape for name, shape in shapes.items() if name.startswith(layer)}
    norms = {f"mtp.{name}.weight": (hidden,) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    return head | norms | {"mtp.fc.weight": (hidden, 2 * hidden)}


def qwen3_5_27b_nvfp4(folder):
    config = tf.Qwen3_5Config(
        text_config=text_sizes(64, 5120, 17408, 24, 4, 248320) | {"linear_num_value_heads": 48},
        vision_config={"out_hidden_size": 5120},
    )
    linears = r"(_proj(_qkv|_z|_a|_b)?|linear_fc\d)$"
    return _write(folder, tf.Qwen3_5ForConditionalGeneration, config, nvfp4(), qwen_mtp_shapes, only=linears)
