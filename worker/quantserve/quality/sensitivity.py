"""Estimate the KL that rounding each matrix would cost, from one backward pass through the reference.

To second order, independent errors of variance v in weights whose Fisher information is F cost a KL of sum(v F) / 2.
F is the squared gradient of the log-probability of tokens that the model itself draws.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from rich.progress import Progress
from torch import Tensor

from quantserve.formats.decoding import finite
from quantserve.models import reference
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.tensors import Matrix
from quantserve.models.reference_weights import Weights, matmul
from quantserve.models.run.reading import row_chunks
from quantserve.quality.allocate import Sensitivity
from quantserve.quality.forward import embed, head_rows
from quantserve.quality.passages import Passage, in_batches
from quantserve.quality.schemes import GROUP_SIZES
from quantserve.quality.source import Source

_MOST_TOKENS = 2048
_BATCH_TOKENS = 512  # the backward pass of a recurrent layer holds a state for each
_CHUNK_ELEMENTS = 1 << 22


def measure_sensitivity(source: Source, passages: Sequence[Passage], progress: Progress) -> Sensitivity:
    device = torch.device(source.plan.options.device)
    short = [Passage(ids=passage.ids[:_BATCH_TOKENS]) for passage in passages]
    batches = list(in_batches(short, _BATCH_TOKENS))
    wanted = _MOST_TOKENS // _BATCH_TOKENS
    batches = batches[:: max(len(batches) // wanted, 1)][:wanted]
    tokens = sum(len(passage.ids) for batch in batches for passage in batch)
    weights = _Measuring(checkpoint=source.plan.checkpoint, device=device, tokens=tokens)
    generator = torch.Generator(device).manual_seed(0)
    task = progress.add_task("Measuring sensitivity", total=len(batches) * len(source.model.uncut_runs))
    for batch in batches:
        _backpropagate(weights, source.model, batch, generator, partial(progress.advance, task))
    return weights.sensitivity


@dataclass(frozen=True, kw_only=True)
class _Measuring(Weights):
    tokens: int
    sensitivity: dict[str, Counter[Any]] = field(default_factory=lambda: defaultdict(Counter))

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        return _StreamedLinear.apply(x, self, matrix)

    def embed(self, table: Matrix, input_ids: Tensor) -> Tensor:
        tokens, places = input_ids.unique(return_inverse=True)
        rows = super().embed(table, tokens).requires_grad_()
        rows.register_hook(partial(self._note, table, rows.detach()))
        return rows[places]

    def backward(self, matrix: Matrix, x: Tensor, output_gradient: Tensor) -> Tensor:
        input_gradient = torch.zeros_like(x)
        chunks = row_chunks(matrix, _CHUNK_ELEMENTS)
        for rows, gradient in zip(chunks, output_gradient.split(list(map(len, chunks)), 1), strict=True):
            weight = self._rows(matrix, rows)
            input_gradient += matmul(gradient, weight.T)
            self._note(matrix, weight, matmul(gradient.T, x.T))
        return input_gradient

    def _note(self, matrix: Matrix, weight: Tensor, gradient: Tensor) -> None:
        """Rounding to steps of s has a variance of s^2 / 12. With one bit, a step is a group's largest weight."""
        fisher = gradient.square() / self.tokens
        magnitudes = weight.abs()
        for size in GROUP_SIZES:
            if weight.shape[1] % size == 0:
                steps = magnitudes.unflatten(1, (-1, size)).amax(2)
                kl = (steps.square() / 12 * fisher.unflatten(1, (-1, size)).sum(2)).sum() / 2
                self.sensitivity[matrix.stored.module][size] += kl.item()


class _StreamedLinear(torch.autograd.Function):
    """It reads the matrix again on the way back, so that no layer's weights are held."""

    @staticmethod
    def forward(context: Any, x: Tensor, weights: _Measuring, matrix: Matrix) -> Tensor:
        context.save_for_backward(x)
        context.step_back = partial(weights.backward, matrix)
        return Weights.linear(weights, matrix, x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.step_back(*context.saved_tensors, gradient), None, None


def _backpropagate(
    weights: _Measuring, model: ModelSpec, batch: list[Passage], generator: torch.Generator, advance: Callable[[], None]
) -> None:
    """Only each layer's input is kept, and the layer is computed again when its turn comes."""
    embeds, context = embed(weights, model, batch)
    per_layer_inputs = context.per_layer_inputs.detach().requires_grad_()

    def run(layers: range, hidden: Tensor) -> Tensor:
        own = replace(context, per_layer_inputs=per_layer_inputs, shared_kv_states={})
        for index in layers:
            hidden = reference.decoder_layer(weights, model.layers[index], hidden, own, reference.block)
        return hidden

    states = [embeds.detach()]
    with torch.no_grad():
        for layers in model.uncut_runs:
            states.append(run(layers, states[-1]))
    parts = states.pop().split(head_rows(model))
    gradient = torch.cat([_head_gradient(weights, model, part, generator) for part in parts])
    for layers in reversed(model.uncut_runs):
        hidden = states.pop().requires_grad_()
        run(layers, hidden).backward(gradient)
        assert hidden.grad is not None
        gradient = hidden.grad
        advance()
    if per_layer_inputs.grad is None:
        embeds.backward(gradient)
    else:
        torch.autograd.backward([embeds, context.per_layer_inputs], [gradient, per_layer_inputs.grad])


def _head_gradient(weights: _Measuring, model: ModelSpec, hidden: Tensor, generator: torch.Generator) -> Tensor:
    hidden = hidden.detach().requires_grad_()
    logits = reference.lm_head(weights, model, reference.rms_norm(weights, model.norm, hidden))
    probabilities = finite(logits.detach().softmax(-1), "The model's output")
    drawn = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
    torch.nn.functional.cross_entropy(logits, drawn, reduction="sum").backward()
    assert hidden.grad is not None
    return hidden.grad
