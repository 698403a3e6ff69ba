"""How a family says where GGUF's tensors go, and the names that most families share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from quantserve.checkpoint.rearranged import Order, Values


class Shape(Enum):
    """What to make of a tensor's dimensions. No byte moves."""

    KEPT = auto()
    VECTOR = auto()
    ROW = auto()  # [1, n]
    CONVOLUTION = auto()  # [channels, 1, width]
    STACKED = auto()  # the experts' rows, or their biases, one expert after another


@dataclass(frozen=True)
class Target:
    """A tensor's new name, and what the converter did to it."""

    name: str
    shape: Shape = Shape.KEPT
    rows: Order | None = None
    columns: Order | None = None
    values: Values | None = None


Table = Mapping[str, str | Target]
"""By a module's name, for its `.weight` and `.bias`, or by a tensor's whole name, which takes precedence."""

MODEL: Table = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
ATTENTION: Table = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
QK_NORMS: Table = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
FFN_NORM: Table = {"ffn_norm": "post_attention_layernorm"}
# Some architectures have this name for the same norm.
POST_ATTENTION_NORM: Table = {"post_attention_norm": "post_attention_layernorm"}
NUMBERED_MTP: Table = {
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_head": "shared_head.head",
}


@dataclass(frozen=True, kw_only=True)
class Names:
    layer: Table  # under `blk.N.`
    model: Table = field(default_factory=lambda: MODEL)
    mtp_layer: str | None = None  # the module of the first block past the model's layers; without one it is skipped
    gated_queries: bool = False  # then they have twice the rows


def mlp(module: str = "mlp", suffix: str = "") -> Table:
    return {f"ffn_{part}{suffix}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def experts(module: str = "mlp.experts", router: str = "mlp.gate") -> Table:
    parts = ("gate", "up", "gate_up", "down")
    stacked = {f"ffn_{part}_exps": Target(f"{module}.stacked_{part}_proj", Shape.STACKED) for part in parts}
    return {"ffn_gate_inp": router, **stacked}


def paired_queries_and_keys(head_dim: int) -> Table:
    order = Order.of_pairs(head_dim)
    return {"attn_q": Target("self_attn.q_proj", rows=order), "attn_k": Target("self_attn.k_proj", rows=order)}


def plus_one(norms: Mapping[str, str | Target]) -> Table:
    """The same table, with every norm in it stored as 1 + w."""
    return {
        name: Target(target, values=Values.PLUS_ONE) if name.endswith("norm") and isinstance(target, str) else target
        for name, target in norms.items()
    }
