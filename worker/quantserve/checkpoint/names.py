"""Tensors' names as trainers leave them: with every wrapper that was around the model when it was saved."""

from __future__ import annotations

import re
from collections.abc import Collection

from quantserve.checkpoint.tensors import TensorInfo
from quantserve.errors import CheckpointError

# Of torch.compile, FSDP, activation checkpointing and PEFT, which wrap at any depth.
_WRAPPERS = ("_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "base_layer.")
# Some releases of transformers add this prefix again at every save, to the vision tower too.
_REPEATED = re.compile(r"^model\.(language_model\.)+(?=language_model\.|visual\.)")
# Of DDP, DeepSpeed, Lightning, PEFT or a trainer's own class, before the names that transformers gives.
_OUTER = re.compile(r"(.+?\.)model\.(language_model\.)?layers\.0\.")
_STATE_OF_TRANSFORMER_ENGINE = "._extra_state"


def plain_names(names: Collection[str]) -> dict[str, str]:
    """Each stored name's plain one. Tensors that are no part of the model are left out."""
    plain = {name: name for name in names if not name.endswith(_STATE_OF_TRANSFORMER_ENGINE)}
    all_names = " ".join(plain)  # one search spares most checkpoints a pass over 100,000 names
    for wrapper in _WRAPPERS:
        if wrapper in all_names:
            plain = {name: re.sub(rf"(?<![^.]){re.escape(wrapper)}", "", each) for name, each in plain.items()}
    if outer := _outer_prefix(plain.values()):
        plain = {name: each.removeprefix(outer) for name, each in plain.items()}
    if "language_model." in all_names:
        plain = {name: _REPEATED.sub("model.", each) for name, each in plain.items()}
    if any(name.startswith("layers.0.") for name in plain.values()):  # saved without the head's class around it
        plain = {name: each if each.startswith("lm_head.") else f"model.{each}" for name, each in plain.items()}
    if len(set(plain.values())) < len(plain):  # two copies, and nothing says which is meant
        return {name: name for name in names}
    return plain


def _outer_prefix(names: Collection[str]) -> str:
    """Only one that every name has. Any other is a part of the model, as a language model is beside its tower."""
    telling = (name for name in names if "model.layers.0." in name)
    match = next(filter(None, map(_OUTER.match, telling)), None)
    if match and all(name.startswith(match[1]) for name in names):
        return match[1]
    return ""


def check_gathered(tensors: dict[str, TensorInfo]) -> None:
    """A trainer that shards its parameters can save one process's view of them."""
    for name, info in tensors.items():
        if name.endswith("_flat_param") or (name.endswith(".weight") and info.shape == (0,)):
            message = (
                f"{name} is {info}: the model was saved while FSDP or DeepSpeed ZeRO-3 had it sharded. "
                "Gather it first, with `accelerate merge-weights` or zero_to_fp32.py, and save it again."
            )
            raise CheckpointError.of("sharded_state", message)


def check_prefix(names: Collection[str], embedding: str) -> None:
    """One problem in place of two for every tensor. `embedding` is the module where the architecture has it."""
    prefix, _, module = embedding.rpartition(".")
    is_the_head = not prefix  # a tied model may store only that
    if is_the_head or any(name.startswith((f"{prefix}.layers.", f"{embedding}.")) for name in names):
        return
    for name in names:
        found, is_embedding, _ = name.partition(f"{module}.")
        if is_embedding and found != f"{prefix}.":
            message = (
                f"The language model's tensors begin with {found!r:.100}, but this architecture has them under "
                f"'{prefix}.'. They were saved as part of another model. Use its config.json, or save them alone."
            )
            raise CheckpointError.of("unexpected_prefix", message)
