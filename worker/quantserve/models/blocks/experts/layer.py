"""Compute a mixture of experts. Choices never come to the host, so that a step can be recorded."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.run.block import Block, StepContext
from quantserve.models.run.loader import Loader
from quantserve.models.run.norm import RmsNorm
from quantserve_kernels.grouped import Choices


class Experts(Block):
    def __init__(self, spec: ExpertsSpec, loader: Loader) -> None:
        self.ops = loader.ops
        self.spec = spec
        self.router_norm = RmsNorm(spec.router_norm, loader) if spec.router_norm else None
        self.router = loader.exact_linear(*filter(None, (spec.router, spec.shared_gate)))
        self.choice_bias = loader.vector(spec.choice_bias) if spec.choice_bias else None
        self.expert_scales = loader.vector(spec.expert_scales) if spec.expert_scales else None
        self.input_norm = RmsNorm(spec.input_norm, loader) if spec.input_norm else None
        self.to_latent = loader.linear(spec.to_latent) if spec.to_latent else None
        self.from_latent = loader.linear(spec.from_latent) if spec.from_latent else None
        self.project = loader.grouped_linear(*filter(None, (spec.gate, spec.up)))
        self.down = loader.grouped_linear(spec.down)
        self.shared = spec.shared.build(loader) if spec.shared else None
        self.counts = torch.zeros(spec.count, dtype=torch.int64, device=self.ops.device)  # tokens that chose each

    def __call__(self, x: Tensor, cache: None, step: StepContext) -> Tensor:
        choices, shared_gate = self.route(x, step.live)
        shared = self.shared(x, None, step) if self.shared else None
        if self.input_norm:
            x = self.input_norm(x)
        if not (self.to_latent and self.from_latent):
            return self.ops.combine(self.run_experts(x, choices), choices, self.spec.held, shared, shared_gate)
        total = self.from_latent(
            self.ops.combine(self.run_experts(self.to_latent(x), choices), choices, self.spec.held)
        )
        if shared is not None:
            self.ops.add(total, shared)
        return total

    def route(self, x: Tensor, live: Tensor | None) -> tuple[Choices, Tensor | None]:
        """Also gives the logit of the shared expert's gate, which is the router's last row."""
        spec = self.spec
        if self.router_norm:
            x = self.router_norm(x, out=self.ops.empty(len(x), x.shape[1], torch.float32))
        logits = self.router(x, torch.float32)
        choices = self.ops.route(logits[:, : spec.count], spec.routing, self.choice_bias, live, self.expert_scales)
        return choices, logits[:, spec.count :] if spec.shared_gate else None

    def run_experts(self, x: Tensor, choices: Choices) -> Tensor:
        """[T * k, as wide as x]: each choice's output, if this rank has its expert."""
        grouping = self.ops.group_choices(choices.experts, self.spec.count, self.counts)
        gate_and_up = self.project(x, grouping).split(self.spec.width, 1)
        return self.down(self.ops.activate(self.spec.activation, *gate_and_up), grouping)


def experts_among(blocks: Iterable[tuple[int, Block]]) -> dict[int, Experts]:
    """By layer."""
    return {layer: block for layer, block in blocks if isinstance(block, Experts)}
