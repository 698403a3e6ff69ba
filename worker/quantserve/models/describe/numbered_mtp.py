"""The MTP head as DeepSeek and GLM store it: numbered as one more layer."""

from __future__ import annotations

from collections.abc import Callable

from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.layer import LayerSpec
from quantserve.models.describe.mtp import MtpSpec


def read_numbered_mtp(decoder: Decoder, read_layer: Callable[[int], LayerSpec]) -> MtpSpec | None:
    """Its `eh_proj` tells it from a layer that the config has left out."""
    inventory, hidden = decoder.inventory, decoder.hidden_size
    module = decoder.layer_module(decoder.depth)
    if not inventory.holds(f"{module}.eh_proj"):
        return None
    if not inventory.wants_mtp:
        inventory.skip(module)
        return None
    for copy in ("embed_tokens", "shared_head.head"):  # of the model's own, which the head shares
        inventory.skip(f"{module}.{copy}")
    return MtpSpec(
        embedding_norm=decoder.norm(f"{module}.enorm"),
        hidden_norm=decoder.norm(f"{module}.hnorm"),
        join=inventory.matrix(f"{module}.eh_proj", hidden, 2 * hidden),
        layer=read_layer(decoder.depth),
        norm=decoder.norm(f"{module}.shared_head.norm"),
    )
