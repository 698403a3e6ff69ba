"""The truth that verification compares with: a plain float32 forward pass, under transformers' names.

It shares the model's description with the serving path, but no shard, packing, cache or collective. Weights are
streamed from the checkpoint a few rows at a time. It computes neither the vision tower nor the MTP head.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve.checkpoint import Checkpoint
from quantserve.models.blocks.attention.spec import AttentionSpec
from quantserve.models.blocks.delta_net.spec import DeltaNetSpec
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.blocks.mlp.spec import MlpSpec
from quantserve.models.describe.layer import BlockSpec, LayerSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.tensors import Matrix, Norm, Vector
from quantserve.models.run.loader import read_vector, row_chunks, to_dense
from quantserve_kernels.reference.ops import ACTIVATIONS, ReferenceOps
from quantserve_kernels.routing import Scoring

_CHUNK_ELEMENTS = 1 << 22

Probe = Callable[[int, "Weights", BlockSpec, Tensor, list[int]], Tensor]
"""Stands in for `block`, to learn more of a block while its weights are read. It is first given the layer's index."""


@dataclass(frozen=True, kw_only=True)
class ReferenceOutput:
    """All on the CPU. `hidden` and each residual hold the prompts' rows one after another."""

    hidden: Tensor  # float32, for the next stage; after the final norm if this stage has it
    logprobs: list[Tensor]  # float32 [T, vocabulary] for each prompt; empty unless this stage has the head
    residuals: dict[int, Tensor]  # after each layer, by its index; bfloat16, so that a deep model's fit in memory


@torch.inference_mode()
def run_reference(
    checkpoint: Checkpoint,
    stage: ModelSpec,
    prompts: Sequence[Sequence[int]],
    hidden: Tensor | None = None,
    device: torch.device | str = "cpu",
    probe: Probe | None = None,
) -> ReferenceOutput:
    """`stage` is a whole model or one of its pipeline stages, unsharded. A later stage takes the `hidden` before it."""
    if len(stage.vocab_widths) > 1:
        raise ValueError("The reference computes whole layers, not one rank's shard.")
    weights = Weights(checkpoint=checkpoint, device=torch.device(device))
    lengths = [len(prompt) for prompt in prompts]

    if hidden is not None:
        hidden_states = hidden.to(device, torch.float32)
    elif stage.embedding and stage.layers[0].index == 0:
        input_ids = torch.tensor([token for prompt in prompts for token in prompt])
        hidden_states = weights.embed(stage.embedding, input_ids) * stage.embedding_scale
    else:
        raise ValueError("A later stage needs the hidden states of the stage before.")

    residuals = {}
    for layer in stage.layers:
        run_block = partial(probe, layer.index) if probe else block
        hidden_states = decoder_layer(weights, layer, hidden_states, lengths, run_block)
        residuals[layer.index] = hidden_states.to("cpu", torch.bfloat16)
    hidden_states = rms_norm(weights, stage.norm, hidden_states)

    logprobs = []
    if stage.head:
        # In place, since the logits are by far the largest tensor.
        logits = weights.linear(stage.head, hidden_states).mul_(stage.logit_scale)
        if stage.logit_soft_cap:
            logits.div_(stage.logit_soft_cap).tanh_().mul_(stage.logit_soft_cap)
        logits -= logits.logsumexp(-1, keepdim=True)
        logprobs = list(logits.cpu().split(lengths))
    return ReferenceOutput(hidden=hidden_states.cpu(), logprobs=logprobs, residuals=residuals)


def decoder_layer(
    weights: Weights, layer: LayerSpec, hidden_states: Tensor, lengths: list[int], run_block: Callable[..., Tensor]
) -> Tensor:
    for sublayer in layer.sublayers:
        residual = hidden_states
        hidden_states = rms_norm(weights, sublayer.norm_before, hidden_states)
        hidden_states = run_block(weights, sublayer.block, hidden_states, lengths)
        hidden_states = rms_norm(weights, sublayer.norm_after, hidden_states)
        hidden_states = residual + hidden_states * sublayer.residual_scale
    return hidden_states


def block(weights: Weights, spec: BlockSpec, hidden_states: Tensor, lengths: list[int]) -> Tensor:
    match spec:
        case AttentionSpec():
            return attention(weights, spec, hidden_states, lengths)
        case DeltaNetSpec():
            return gated_delta_net(weights, spec, hidden_states, lengths)
        case MlpSpec():
            return mlp(weights, spec, hidden_states)
        case ExpertsSpec():
            return sparse_moe(weights, spec, hidden_states, lambda index, x: mlp(weights, spec.expert(index), x))
    raise TypeError(f"The reference has no function for {type(spec).__name__}.")


def rms_norm(weights: Weights, norm: Norm | None, hidden_states: Tensor) -> Tensor:
    if norm is None:
        return hidden_states
    variance = hidden_states.square().mean(-1, keepdim=True)
    return hidden_states * torch.rsqrt(variance + norm.eps) * (weights.vector(norm.weight) + norm.offset)


def mlp(weights: Weights, spec: MlpSpec, hidden_states: Tensor) -> Tensor:
    act_fn = ACTIVATIONS[spec.activation]
    up = weights.linear(spec.up, hidden_states)
    if spec.gate is None:
        return weights.linear(spec.down, act_fn(up))
    return weights.linear(spec.down, act_fn(weights.linear(spec.gate, hidden_states)) * up)


def sparse_moe(
    weights: Weights, spec: ExpertsSpec, hidden_states: Tensor, run_expert: Callable[[int, Tensor], Tensor]
) -> Tensor:
    top_k_index, top_k_weights, _ = top_k_router(weights, spec, hidden_states)
    output = torch.zeros_like(hidden_states)
    for expert_idx in range(spec.count):
        token_idx, top_k_pos = torch.where(top_k_index == expert_idx)
        expert_output = run_expert(expert_idx, hidden_states[token_idx])
        output[token_idx] += expert_output * top_k_weights[token_idx, top_k_pos, None]
    if spec.shared is None:
        return output
    shared_output = mlp(weights, spec.shared, hidden_states)
    if spec.shared_gate:
        shared_output *= weights.linear(spec.shared_gate, hidden_states).sigmoid()
    return output + shared_output


def top_k_router(weights: Weights, spec: ExpertsSpec, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives each token's margin: how near it came to choosing other experts, as a share of its best score."""
    routing = spec.routing
    router_logits = weights.linear(spec.router, hidden_states)
    scores = router_logits.softmax(-1) if routing.scoring is Scoring.SOFTMAX else router_logits.sigmoid()
    scores_for_choice = scores + weights.vector(spec.choice_bias) if spec.choice_bias else scores.clone()
    best = scores_for_choice.maximum(scores).amax(-1)
    margin = torch.full_like(best, torch.inf)
    if routing.top_groups < routing.groups:
        by_group = scores_for_choice.unflatten(1, (routing.groups, -1))
        group_scores = by_group.topk(2).values.sum(-1)
        group_idx, margin = _rank(group_scores, routing.top_groups)
        dropped = group_idx[:, routing.top_groups :]
        by_group[torch.arange(len(dropped))[:, None], dropped] = -torch.inf
    expert_idx, lead = _rank(scores_for_choice, routing.top_k)
    top_k_index = expert_idx[:, : routing.top_k]
    top_k_weights = scores.gather(1, top_k_index)
    if routing.normalize:
        top_k_weights /= top_k_weights.sum(-1, keepdim=True) + 1e-20
    return top_k_index, top_k_weights * routing.scale, margin.minimum(lead) / best


def _rank(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The indices from best to worst, the lower first in a tie, and the k-th score's lead over the next."""
    ordered, indices = scores.sort(descending=True, stable=True)
    ordered = F.pad(ordered, (0, 1), value=-torch.inf)
    return indices, ordered[:, k - 1] - ordered[:, k]


def attention(weights: Weights, spec: AttentionSpec, hidden_states: Tensor, lengths: list[int]) -> Tensor:
    query_states = weights.linear(spec.q, hidden_states).unflatten(1, (spec.heads, -1))
    key_states = weights.linear(spec.k, hidden_states).unflatten(1, (spec.kv_heads, -1))
    value_states = weights.linear(spec.v, hidden_states).unflatten(1, (spec.kv_heads, -1))
    if spec.gated:
        query_states, gate = query_states.chunk(2, -1)
    if spec.norms_span_heads:
        query_states = rms_norm(weights, spec.q_norm, query_states.flatten(1)).view_as(query_states)
        key_states = rms_norm(weights, spec.k_norm, key_states.flatten(1)).view_as(key_states)
    else:
        query_states = rms_norm(weights, spec.q_norm, query_states)
        key_states = rms_norm(weights, spec.k_norm, key_states)

    outputs = []
    for query, key, value in _by_prompt(lengths, query_states, key_states, value_states):
        position_ids = torch.arange(len(query), device=query.device)
        if spec.rope:
            query = apply_rotary_pos_emb(spec.rope, query, position_ids)
            key = apply_rotary_pos_emb(spec.rope, key, position_ids)
        attention_mask = position_ids <= position_ids[:, None]
        if spec.window:
            attention_mask &= position_ids > position_ids[:, None] - spec.window
        query, key, value = (states.transpose(0, 1)[None] for states in (query, key, value))
        output = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=spec.scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))

    attn_output = torch.cat(outputs)
    if spec.gated:
        attn_output = attn_output * gate.sigmoid()
    return weights.linear(spec.out, attn_output.flatten(1))


def apply_rotary_pos_emb(rope: RopeSpec, states: Tensor, position_ids: Tensor) -> Tensor:
    """`states` is [T, heads, D]. In text every M-RoPE axis has the same position, so `rope.axes` changes nothing."""
    inv_freq = torch.tensor(rope.frequencies, device=states.device)
    freqs = position_ids[:, None, None] * inv_freq
    cos = freqs.cos() * rope.magnitude
    sin = freqs.sin() * rope.magnitude
    x1, x2, unrotated = states.tensor_split([len(inv_freq), 2 * len(inv_freq)], -1)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, unrotated], -1)


def gated_delta_net(weights: Weights, spec: DeltaNetSpec, hidden_states: Tensor, lengths: list[int]) -> Tensor:
    query_states, key_states, value_states = (
        causal_conv1d(weights.vector(kernel), weights.joined(in_proj, hidden_states), lengths)
        for in_proj, kernel in zip(spec.qkv, spec.convolution, strict=True)
    )
    repeats = spec.heads // spec.key_heads
    query_states = l2norm(query_states.unflatten(1, (spec.key_heads, -1))).repeat_interleave(repeats, 1)
    key_states = l2norm(key_states.unflatten(1, (spec.key_heads, -1))).repeat_interleave(repeats, 1)
    value_states = value_states.unflatten(1, (spec.heads, -1))
    betas = weights.joined(spec.b, hidden_states).sigmoid()
    dt = F.softplus(weights.joined(spec.a, hidden_states) + weights.vector(spec.dt_bias))
    decays = torch.exp(-weights.vector(spec.a_log).exp() * dt)

    outputs = []
    for prompt in _by_prompt(lengths, query_states, key_states, value_states, betas, decays):
        state = hidden_states.new_zeros(spec.state_shape)
        for query, key, value, beta, decay in zip(*prompt, strict=True):
            state *= decay[:, None, None]
            remembered = (key[:, None, :] @ state)[:, 0]
            delta = (value - remembered) * beta[:, None]
            state += key[:, :, None] * delta[:, None, :]
            outputs.append((query[:, None, :] @ state)[:, 0] * spec.key_dim**-0.5)

    core_attn_out = rms_norm(weights, spec.norm, torch.stack(outputs)).flatten(1)
    return weights.linear(spec.out, core_attn_out * F.silu(weights.joined(spec.z, hidden_states)))


def causal_conv1d(kernel: Tensor, states: Tensor, lengths: list[int]) -> Tensor:
    """SiLU of each channel's own convolution over a prompt's earlier tokens. `kernel` is [channels, 1, width]."""
    width = kernel.shape[-1]
    outputs = []
    for prompt in states.split(lengths):
        windows = F.pad(prompt, (0, 0, width - 1, 0)).unfold(0, width, 1)
        outputs.append((windows * kernel[:, 0]).sum(-1))
    return F.silu(torch.cat(outputs))


def l2norm(states: Tensor) -> Tensor:
    return states * torch.rsqrt(states.square().sum(-1, keepdim=True) + 1e-6)


def _by_prompt(lengths: list[int], *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(lengths) for tensor in tensors), strict=True))


@dataclass(frozen=True, kw_only=True)
class Weights:
    """Reads a weight when it is used, and keeps none."""

    checkpoint: Checkpoint
    device: torch.device

    def vector(self, vector: Vector) -> Tensor:
        return read_vector(self.checkpoint, vector, self.device)

    def embed(self, table: Matrix, input_ids: Tensor) -> Tensor:
        embedded = torch.zeros(len(input_ids), len(table.columns), device=self.device)
        for rows in row_chunks(table, _CHUNK_ELEMENTS):
            wanted = (input_ids >= rows.start) & (input_ids < rows.stop)
            if wanted.any():
                embedded[wanted] = self._rows(table, rows)[input_ids[wanted] - rows.start]
        return embedded

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        stored = matrix.stored
        if len(matrix.column_widths) > 1:
            raise ValueError(f"The reference computes all of {stored.module}, not one rank's shard.")
        rotated = x
        if stored.hadamard_size:
            rotated = ReferenceOps(self.device, torch.float32).hadamard(x, stored.hadamard_size)
        out = x.new_empty(len(x), len(matrix.rows))
        chunks = row_chunks(matrix, _CHUNK_ELEMENTS)
        for rows, outputs in zip(chunks, out.split([len(rows) for rows in chunks], 1), strict=True):
            outputs.copy_(rotated @ self._rows(matrix, rows).T)
        if stored.has_low_rank:
            down, up = stored.load_low_rank(matrix.rows, matrix.columns)
            out += x @ down.to(x).T @ up.to(x).T
        if matrix.bias:
            out += self.vector(matrix.bias)
        return out

    def joined(self, matrices: Sequence[Matrix], x: Tensor) -> Tensor:
        """As `linear`, for a matrix that is stored in pieces."""
        return torch.cat([self.linear(matrix, x) for matrix in matrices], 1)

    def _rows(self, matrix: Matrix, rows: range) -> Tensor:
        return to_dense(matrix.stored.load(rows, matrix.columns), self.device).float()
