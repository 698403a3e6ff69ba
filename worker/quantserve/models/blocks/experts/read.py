"""Find a layer's experts in a checkpoint, whether they are stored fused or singly."""

from __future__ import annotations

from dataclasses import replace

from quantserve.errors import Problem
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.describe.activation import read_activation
from quantserve.models.describe.config import Config
from quantserve.models.describe.decoder import Decoder
from quantserve.models.describe.inventory import Inventory
from quantserve.models.describe.tensors import Matrices, Matrix
from quantserve_kernels.routing import Routing, Scoring

_MOST_EXPERTS = 1024
_FUSED_NAMES = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear", "output_linear"))

Expert = tuple[Matrix, Matrix, Matrix]  # gate, up, down


def read_expert_count(config: Config, *keys: str) -> int:
    """Of a family's keys for it, the first that is set. If none is, the last is reported as missing."""
    return config.size(next(filter(config.has, keys), keys[-1]), most=_MOST_EXPERTS)


def read_routing(config: Config, count: int, scoring: Scoring, *, normalize: bool) -> Routing:
    top_k = config.size("num_experts_per_tok", most=_MOST_EXPERTS)
    config.require(top_k <= count, "num_experts_per_tok", f"at most the number of experts, {count}")
    return Routing(scoring=scoring, top_k=top_k, normalize=normalize)


def read_grouped_routing(config: Config, count: int) -> Routing:
    """DeepSeek-V3's router, which GLM shares: sigmoid scores, groups of experts and a scaling factor."""
    routing = read_routing(config, count, Scoring.SIGMOID, normalize=config.flag("norm_topk_prob", True))
    groups, top_groups = config.size("n_group", 1), config.size("topk_group", 1)
    size = count // groups
    config.require(count % groups == 0 and size > 1, "n_group", f"a divisor of {count}, and less than that")
    config.require(top_groups <= groups, "topk_group", "at most n_group")
    config.require(top_groups * size >= routing.top_k, "topk_group", "enough groups to hold num_experts_per_tok")
    return replace(routing, groups=groups, top_groups=top_groups, scale=config.number("routed_scaling_factor", 1))


def read_experts(
    decoder: Decoder, module: str, *, count: int, width: int, routing: Routing, router: str | None = None
) -> ExpertsSpec:
    """The router and the routed experts. A family adds a choice bias or a shared expert with `replace`."""
    inventory, hidden = decoder.inventory, decoder.hidden_size
    experts = _read_fused(inventory, module, count, width, hidden)
    experts = experts or _read_singly(inventory, f"{module}.experts", count, width, hidden)
    gate, up, down = map(Matrices.of, zip(*experts, strict=True))
    return ExpertsSpec(
        router=read_router(decoder, router or f"{module}.gate", count),
        routing=routing,
        gate=gate,
        up=up,
        down=down,
        activation=read_activation(decoder.config),
        expert_parallel=inventory.expert_parallel,
    )


def read_router(decoder: Decoder, module: str, outputs: int) -> Matrix:
    """`--quantization` leaves it alone, and it is held in float32 even if it is stored quantized."""
    matrix = decoder.inventory.matrix(module, outputs, decoder.hidden_size, quantize=False)
    return replace(matrix, stored=replace(matrix.stored, resident_bits=32))


def _read_fused(inventory: Inventory, module: str, count: int, width: int, hidden: int) -> list[Expert] | None:
    for names in _FUSED_NAMES:
        gate_up_name, down_name = (f"{module}.{name}" for name in names)
        if inventory.holds_fused(gate_up_name) or inventory.holds_fused(down_name):
            gate_ups = inventory.fused(gate_up_name, count, 2 * width, hidden)
            downs = inventory.fused(down_name, count, hidden, width)
            return [
                (gate_up.take(range(width)), gate_up.take(range(width, 2 * width)), down)
                for gate_up, down in zip(gate_ups, downs, strict=True)
            ]
    return None


def _read_singly(inventory: Inventory, module: str, count: int, width: int, hidden: int) -> list[Expert]:
    experts = [_read_expert(inventory, f"{module}.{index}", width, hidden) for index in range(count)]
    missing = [index for index, expert in enumerate(experts) if expert is None]
    if not missing:
        return list(filter(None, experts))
    which = f"Expert {missing[0]} is" if len(missing) == 1 else f"Expert {missing[0]} and {len(missing) - 1} more are"
    message = (
        f"{which} missing, of the {count} that config.json implies: no tensor is under {module}.{missing[0]}. "
        "Download or export the checkpoint again, or use the config that was saved with these weights."
    )
    gate = inventory.unreadable(f"{module}.{missing[0]}", width, hidden, [Problem("missing_tensor", message)])
    down = inventory.unreadable(f"{module}.{missing[0]}", hidden, width, [])
    return [expert or (gate, gate, down) for expert in experts]


def _read_expert(inventory: Inventory, module: str, width: int, hidden: int) -> Expert | None:
    if not inventory.holds(module):
        return None
    gate = inventory.first_held(f"{module}.gate_proj", f"{module}.w1")
    up = inventory.first_held(f"{module}.up_proj", f"{module}.w3")
    down = inventory.first_held(f"{module}.down_proj", f"{module}.w2")
    return (
        _read_plain(inventory, gate, width, hidden),
        _read_plain(inventory, up, width, hidden),
        _read_plain(inventory, down, hidden, width),
    )


def _read_plain(inventory: Inventory, module: str, rows: int, columns: int) -> Matrix:
    matrix = inventory.matrix(module, rows, columns)
    if matrix.stored.hadamard_size or matrix.stored.has_low_rank:
        message = f"{module} has a rotation or an adaptor, which an expert cannot have. Use another checkpoint."
        return inventory.unreadable(module, rows, columns, [Problem("unsupported_format", message)])
    return matrix
