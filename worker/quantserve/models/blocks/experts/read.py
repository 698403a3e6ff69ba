"""Read a mixture of experts from a config and a checkpoint."""

from __future__ import annotations

from dataclasses import replace

from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.blocks.experts.stored import Storage, StoredExperts
from quantserve.models.blocks.mlp.spec import read_mlp
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.tensors import Matrix, Vector
from quantserve_kernels.routing import Routing, Scoring

_MOST_EXPERTS = 1024
_USUAL_STORAGE = Storage()


def read_expert_count(config: Config, *keys: str) -> int:
    """Of a family's keys for it, the first that is set. If none is, the last is reported as missing."""
    return config.size(next(filter(config.has, keys), keys[-1]), most=_MOST_EXPERTS)


def read_routing(
    config: Config, count: int, scoring: Scoring, *, normalize: bool, key: str = "num_experts_per_tok"
) -> Routing:
    top_k = config.size(key, most=_MOST_EXPERTS)
    config.require(top_k <= count, key, f"at most the number of experts, {count}")
    return Routing(scoring=scoring, top_k=top_k, normalize=normalize)


def read_grouped_routing(config: Config, count: int) -> Routing:
    """DeepSeek-V3's router, which GLM shares: sigmoid scores, groups of experts and a scaling factor."""
    normalize = config.if_absent(norm_topk_prob=True).flag("norm_topk_prob")
    routing = read_routing(config, count, Scoring.SIGMOID, normalize=normalize)
    groups, top_groups = config.size("n_group", 1), config.size("topk_group", 1)
    size = count // groups
    config.require(count % groups == 0 and size > 1, "n_group", f"a divisor of {count}, and less than that")
    config.require(top_groups <= groups, "topk_group", "at most n_group")
    config.require(top_groups * size >= routing.top_k, "topk_group", "enough groups to hold num_experts_per_tok")
    return replace(routing, groups=groups, top_groups=top_groups, scale=config.number("routed_scaling_factor", 1))


def read_experts(
    decoder: Decoder,
    module: str,
    *,
    count: int,
    width: int,
    routing: Routing,
    router: str | None = None,
    storage: Storage = _USUAL_STORAGE,
    input_width: int | None = None,
) -> ExpertsSpec:
    """The router and the routed experts. A family adds the rest, such as a shared expert, with `replace`."""
    inventory, inputs = decoder.inventory, input_width or decoder.hidden_size
    stored = StoredExperts(inventory=inventory, module=module, storage=storage, count=count, width=width, inputs=inputs)
    gate, up, down = stored.read()
    return ExpertsSpec(
        router=read_router(decoder, router or f"{module}.gate", count, bias=storage.bias),
        routing=routing,
        gate=gate,
        up=up,
        down=down,
        activation=decoder.activation,
        expert_parallel=inventory.expert_parallel,
    )


def read_deepseek_experts(decoder: Decoder, module: str, scoring: Scoring = Scoring.SIGMOID) -> ExpertsSpec:
    """Routed experts in groups, and a shared one. A sigmoid router has a choice bias."""
    config = decoder.config
    count = read_expert_count(config, "num_local_experts", "n_routed_experts")
    width = config.size("moe_intermediate_size")
    routing = replace(read_grouped_routing(config, count), scoring=scoring)
    experts = read_experts(decoder, module, count=count, width=width, routing=routing)
    if scoring is Scoring.SIGMOID:
        experts = replace(experts, choice_bias=read_choice_bias(decoder, module, count))
    shared_width = width * config.size("n_shared_experts", 1)
    return replace(experts, shared=read_mlp(decoder, f"{module}.shared_experts", width=shared_width))


def read_choice_bias(decoder: Decoder, module: str, count: int) -> Vector:
    return decoder.inventory.vector(f"{module}.gate.e_score_correction_bias", count)


def read_router(decoder: Decoder, module: str, outputs: int, *, bias: bool = False) -> Matrix:
    """`--quantization` leaves it alone, and it is held in float32 even if it is stored quantized."""
    matrix = decoder.inventory.matrix(module, outputs, decoder.hidden_size, bias=bias, quantize=False)
    return replace(matrix, stored=replace(matrix.stored, resident_bits=32))
