"""Find latent attention in a checkpoint."""

from __future__ import annotations

from dataclasses import replace

from quantserve.errors import Problem
from quantserve.models.blocks.attention.read import LARGEST_HEAD
from quantserve.models.blocks.latent_attention.spec import LatentAttentionSpec
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.rope import RopeSpec, read_score_sharpening
from quantserve.models.describe.tensors import Matrix, Norm

_NORM_EPS = 1e-6  # of its two norms, whatever rms_norm_eps says


def read_rope_dim(config: Config) -> int:
    return config.size("qk_rope_head_dim", 64, least=2, most=LARGEST_HEAD)


def read_latent_attention(decoder: Decoder, module: str, rope: RopeSpec) -> LatentAttentionSpec:
    config, inventory, hidden = decoder.config, decoder.inventory, decoder.hidden_size
    heads, latent_dim = config.size("num_attention_heads"), config.size("kv_lora_rank")
    config.require(config.size("num_key_value_heads", heads) == heads, "num_key_value_heads", "num_attention_heads")
    plain_dim, value_dim = config.size("qk_nope_head_dim"), config.size("v_head_dim", 128)
    rope_dim = 2 * len(rope.frequencies)
    bias = config.flag("attention_bias")
    inventory.use_kv_scales(module)

    def norm(name: str, width: int) -> Norm:
        return replace(decoder.norm(f"{module}.{name}", width), eps=_NORM_EPS)

    q_down = q_norm = None
    if config.has("q_lora_rank"):
        q_rank = config.size("q_lora_rank")
        q_down = inventory.matrix(f"{module}.q_a_proj", q_rank, hidden, bias=bias)
        q_norm = norm("q_a_layernorm", q_rank)
        q = inventory.matrix(f"{module}.q_b_proj", heads * (plain_dim + rope_dim), q_rank)
    else:
        q = inventory.matrix(f"{module}.q_proj", heads * (plain_dim + rope_dim), hidden)
    return LatentAttentionSpec(
        module=module,
        heads=heads,
        plain_dim=plain_dim,
        q_down=q_down,
        q_norm=q_norm,
        q=q,
        kv_down=inventory.matrix(f"{module}.kv_a_proj_with_mqa", latent_dim + rope_dim, hidden, bias=bias),
        kv_norm=norm("kv_a_layernorm", latent_dim),
        kv_up=_read_kv_up(decoder, f"{module}.kv_b_proj", heads * (plain_dim + value_dim), latent_dim),
        out=inventory.matrix(f"{module}.o_proj", hidden, heads * value_dim, bias=bias),
        scale=read_score_sharpening(config) * (plain_dim + rope_dim) ** -0.5,
        rope=rope,
        adjacent_pairs=config.if_absent(rope_interleave=True).flag("rope_interleave"),
    )


def _read_kv_up(decoder: Decoder, module: str, rows: int, columns: int) -> Matrix:
    """Half of it is used transposed, so it is held dequantized, and `--quantization` leaves it alone."""
    inventory = decoder.inventory
    matrix = inventory.plain_matrix(module, rows, columns, quantize=False)
    if matrix.bias:
        message = f"{module} has a bias, which latent attention has no place for. Use another checkpoint."
        return inventory.unreadable(module, rows, columns, [Problem("unexpected_tensor", message)])
    return replace(matrix, stored=replace(matrix.stored, resident_bits=inventory.float_bits))
