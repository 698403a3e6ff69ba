"""A Llama of any size with random weights made on the device."""

import tempfile

import torch

from quantserve.collectives import Group
from quantserve.models.run.loader import Loader
from quantserve.models.run.model import LanguageModel
from quantserve.options import make_options
from quantserve.plan import make_plan
from tests.support.checkpoints import write_sparse
from tests.support.gpu_inputs import random_weight


def llama_config(layers, hidden, mlp, heads, kv_heads, vocabulary):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": False,
    }


LLAMA_3_8B = llama_config(32, 4096, 14336, 32, 8, 128256)
TOY = llama_config(1, 128, 128, 2, 1, 64)


def layer_shapes(config):
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    attention = {"q": (hidden, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, hidden)}
    return (
        {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
        | {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
        | {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    )


class RandomLoader(Loader):
    """Decoder matrices follow `scheme`, or are unquantized if it is None."""

    def __init__(self, checkpoint, ops, scheme, positions):
        super().__init__(checkpoint, ops, Group(), positions=positions)
        self._scheme = scheme

    def norm_weight(self, norm):
        return torch.ones_like(super().norm_weight(norm))

    def _read(self, matrix):
        rows, columns, device = len(matrix.rows), len(matrix.columns), self.ops.device
        if self._scheme and matrix.stored.module.endswith("_proj"):
            # The meta device has no values to pack.
            yield random_weight(self._scheme, rows, columns, "cpu" if device.type == "meta" else device)
        else:
            yield torch.empty(rows, columns, dtype=self.ops.dtype, device=device).normal_(std=columns**-0.5)


def random_llama(config, ops, scheme):
    table = config["vocab_size"], config["hidden_size"]
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": table[1:]}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in layer_shapes(config).items()}
    with tempfile.TemporaryDirectory() as folder:
        write_sparse(folder, config, {f"{name}.weight": shape for name, shape in shapes.items()})
        plan = make_plan(make_options(folder))
        plan.raise_problems()
        loader = RandomLoader(plan.checkpoint, ops, scheme, plan.max_model_len)
        return LanguageModel(plan.ranks[0].spec, loader, may_round_head=False)
