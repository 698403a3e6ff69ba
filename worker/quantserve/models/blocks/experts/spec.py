"""Describe a mixture of experts, and share it among ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from quantserve.models.blocks.mlp.spec import MlpSpec
from quantserve.models.describe.layer import BlockSpec
from quantserve.models.describe.split import split_evenly, split_width
from quantserve.models.describe.tensors import Matrices, Matrix, Norm, Vector
from quantserve_kernels.activations import Activation, ClampedSwiglu
from quantserve_kernels.routing import Routing

if TYPE_CHECKING:
    from quantserve.models.describe.model import ModelSpec
    from quantserve.models.run.block import Block
    from quantserve.models.run.loader import Loader


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(BlockSpec):
    """The weighted sum of the chosen experts' outputs, plus `sigmoid(shared_gate(x)) * shared(x)`.

    Every rank has the whole router, and sees every token. It has either a slice of each expert (tensor parallelism)
    or some experts whole (expert parallelism). Both end in the one all-reduce that every block has.
    """

    router_norm: Norm | None = None  # of the router's input alone
    router: Matrix
    choice_bias: Vector | None = None  # sways which experts are chosen, but not their weights
    routing: Routing
    expert_scales: Vector | None = None  # multiply the weights
    input_norm: Norm | None = None  # of the routed experts' input alone
    to_latent: Matrix | None = None  # with `from_latent`, takes that input to a narrower width and their sum back
    from_latent: Matrix | None = None
    gate: Matrices | None
    up: Matrices
    down: Matrices
    activation: Activation | ClampedSwiglu
    shared: MlpSpec | None = None
    shared_gate: Matrix | None = None
    expert_parallel: bool | None = None  # None leaves it to `shard`

    def __post_init__(self) -> None:
        if self.shared_gate and not self.shared:
            raise ValueError(f"{self.shared_gate.stored.module} has no shared expert to gate.")
        if self.shared_gate and (self.router_norm or self.to_latent):
            raise ValueError(f"{self.shared_gate.stored.module} cannot go with a router's norm, or a latent.")
        if (self.to_latent is None) != (self.from_latent is None):
            raise ValueError(f"The experts of {self.router.stored.module} need a way to their latent and one back.")

    @property
    def count(self) -> int:
        """Of all ranks' experts."""
        return len(self.router.rows)

    @property
    def held(self) -> range:
        return self.up.held

    @property
    def width(self) -> int:
        return len(self.up.rows)

    @property
    def input_width(self) -> int:
        """Of what an expert takes and gives."""
        return self.up.shape[1]

    def expert(self, index: int) -> MlpSpec:
        gate = self.gate[index] if self.gate else None
        return MlpSpec(gate=gate, up=self.up[index], down=self.down[index], activation=self.activation)

    @property
    def most_ranks(self) -> int:
        most = self.count if self.expert_parallel else self.width
        return min(most, self.shared.most_ranks) if self.shared else most

    @property
    def shared_units(self) -> str:
        return "experts" if self.expert_parallel and self.most_ranks == self.count else "rows of an expert"

    def shard(self, rank: int, ranks: int) -> ExpertsSpec:
        shared = self.shared and self.shared.shard(rank, ranks)
        experts = split_evenly(self.count, ranks)
        widths = split_width(self.width, ranks, self.down.group_size)
        if self._is_split_by_expert(experts, widths):
            held = experts[rank]
            gate, up, down = self.gate and self.gate.only(held), self.up.only(held), self.down.only(held)
        else:
            gate, up = self.gate and self.gate.take(widths[rank]), self.up.take(widths[rank])
            down = self.down.take_inputs(widths, rank)
        from_latent = self.from_latent
        if from_latent and rank:  # every rank applies it to its own term of the sum
            from_latent = replace(from_latent, bias=None)
        return replace(self, gate=gate, up=up, down=down, shared=shared, from_latent=from_latent)

    def _is_split_by_expert(self, experts: list[range], widths: list[range]) -> bool:
        """Slices give all ranks the same work for any token, so they are preferred while they are even and whole."""
        if self.expert_parallel is not None:
            return self.expert_parallel
        if len(experts) > self.count:
            return False
        if self.down.act_order:  # a slice has a few inputs of every group, and kernels pad each to 32
            return True
        largest_by_expert = len(experts[0]) * self.width
        largest_by_slice = self.count * max(map(len, widths))
        if any(share.start % self.down.group_size for share in widths):
            return largest_by_expert <= largest_by_slice
        return largest_by_expert < largest_by_slice

    @property
    def workspace_elements(self) -> int:
        hidden = len(self.router.columns)
        routed = self.routing.top_k * (3 * self.width + 2 * self.input_width)  # act-order needs a copy of the inputs
        return 2 * self.count + routed + (self.shared.workspace_elements + hidden if self.shared else 0)

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"Experts": len(self.held), "Expert width": self.width}

    @property
    def idle_parameters(self) -> int:
        matrices = 3 if self.gate else 2
        return (self.count - self.routing.top_k) * matrices * self.width * self.input_width

    def build(self, loader: Loader) -> Block:
        from quantserve.models.blocks.experts.layer import Experts

        return Experts(self, loader)


def experts_by_layer(model: ModelSpec) -> dict[int, ExpertsSpec]:
    """Without an MTP head's, which cannot change the output."""
    blocks = ((layer.index, block) for layer in model.layers for block in layer.blocks)
    return {layer: block for layer, block in blocks if isinstance(block, ExpertsSpec)}
