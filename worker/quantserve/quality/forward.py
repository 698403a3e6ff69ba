"""The reference's forward pass over a batch of passages, a layer at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantserve.models import reference
from quantserve.models.describe.model import ModelSpec
from quantserve.models.reference_weights import Weights
from quantserve.quality.passages import Passage

_LOGITS_AT_ONCE = 1 << 25


def embed(weights: Weights, model: ModelSpec, passages: Sequence[Passage]) -> tuple[Tensor, reference.Context]:
    input_ids = torch.tensor([token for passage in passages for token in passage.ids])
    embeds = reference.embed_tokens(weights, model, input_ids)
    hidden, per_layer_inputs = embeds.split([model.hidden_size, model.carried_width], 1)
    lengths = [len(passage.ids) for passage in passages]
    return hidden, reference.Context(lengths=lengths, per_layer_inputs=per_layer_inputs)


def final_states(
    weights: Weights, model: ModelSpec, passages: Sequence[Passage], after_layer: Callable[[], None]
) -> Tensor:
    """What the head is given, for every token."""
    hidden, context = embed(weights, model, passages)
    for layer in model.layers:
        hidden = reference.decoder_layer(weights, layer, hidden, context, reference.block)
        after_layer()
    return reference.rms_norm(weights, model.norm, hidden)


def head_rows(model: ModelSpec) -> int:
    """How many tokens to give the head at once. The logits of a whole batch would take gigabytes."""
    return _LOGITS_AT_ONCE // model.vocab_size
