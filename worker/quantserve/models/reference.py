"""The truth that verification compares with: a plain float32 forward pass, under transformers' names.

It shares the model's description with the serving path, but no shard, packing, cache or collective.
It computes neither the vision tower nor the MTP head.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve.checkpoint import Checkpoint
from quantserve.models.blocks.attention.spec import AttentionSpec
from quantserve.models.blocks.delta_net.spec import DeltaNetSpec
from quantserve.models.blocks.embedding_gate.spec import EmbeddingGateSpec
from quantserve.models.blocks.experts.spec import ExpertsSpec
from quantserve.models.blocks.latent_attention.spec import LatentAttentionSpec
from quantserve.models.blocks.mamba.spec import MambaSpec
from quantserve.models.blocks.mlp.spec import MlpSpec
from quantserve.models.blocks.shared_attention.spec import SharedAttentionSpec
from quantserve.models.describe.layer import BlockSpec, LayerSpec
from quantserve.models.describe.layer_embeddings import LayerEmbeddingsSpec
from quantserve.models.describe.learned_positions import LearnedPositionsSpec
from quantserve.models.describe.model import ModelSpec
from quantserve.models.describe.rope import RopeSpec
from quantserve.models.describe.tensors import LayerNorm, Norm, Vector
from quantserve.models.pooling.spec import PoolerSpec
from quantserve.models.reference_weights import Weights
from quantserve.models.run.read_ahead import Readers
from quantserve_kernels.activations import ClampedSwiglu
from quantserve_kernels.reference.ops import ACTIVATIONS
from quantserve_kernels.routing import Scoring


@dataclass(frozen=True, kw_only=True)
class Context:
    """What the blocks of one pass share."""

    lengths: list[int]  # of the prompts, whose rows follow one another
    per_layer_inputs: Tensor  # [rows, 0] in a model without per-layer embeddings
    shared_kv_states: dict[int | None, tuple[Tensor, Tensor]] = field(default_factory=dict)  # the latest, by window


Probe = Callable[[int, Weights, BlockSpec, Tensor, Context], Tensor]
"""Stands in for `block`, to learn more of a block while its weights are read. It is first given the layer's index."""


@dataclass(frozen=True, kw_only=True)
class ReferenceOutput:
    """All on the CPU. `hidden` and each residual hold the prompts' rows one after another."""

    hidden: Tensor  # float32, for the next stage; after the final norm if this stage has it
    logprobs: list[Tensor]  # float32 [T, vocabulary] for each prompt; empty unless this stage has the head
    residuals: dict[int, Tensor]  # after each layer, by its index; bfloat16, so that a deep model's fit in memory
    pooled: Tensor | None = None  # float32 [prompts, width], if this stage has the pooler


def run_reference(
    checkpoint: Checkpoint,
    stage: ModelSpec,
    prompts: Sequence[Sequence[int]],
    hidden: Tensor | None = None,
    device: torch.device | str = "cpu",
    probe: Probe | None = None,
    readers: Readers | None = None,
) -> ReferenceOutput:
    """`stage` is a whole model or one of its pipeline stages, unsharded. A later stage takes the `hidden` before it."""
    weights = Weights(checkpoint=checkpoint, device=torch.device(device), readers=readers)
    return run_with_weights(weights, stage, prompts, hidden, probe)


@torch.inference_mode()
def run_with_weights(
    weights: Weights,
    stage: ModelSpec,
    prompts: Sequence[Sequence[int]],
    hidden: Tensor | None = None,
    probe: Probe | None = None,
) -> ReferenceOutput:
    if len(stage.vocab_widths) > 1:
        raise ValueError("The reference computes whole layers, not one rank's shard.")
    lengths = [len(prompt) for prompt in prompts]

    if hidden is not None:
        hidden = hidden.to(weights.device, torch.float32)
    elif stage.embedding and stage.layers[0].index == 0:
        input_ids = torch.tensor([token for prompt in prompts for token in prompt])
        hidden = embed_tokens(weights, stage, input_ids)
        if stage.learned_positions:
            hidden = bert_embeddings(weights, stage.learned_positions, input_ids.split(lengths), hidden)
    else:
        raise ValueError("A later stage needs the hidden states of the stage before.")
    hidden_states, per_layer_inputs = hidden.split([stage.hidden_size, stage.carried_width], 1)
    context = Context(lengths=lengths, per_layer_inputs=per_layer_inputs)

    residuals = {}
    for layer in stage.layers:
        run_block = partial(probe, layer.index) if probe else block
        hidden_states = decoder_layer(weights, layer, hidden_states, context, run_block)
        residuals[layer.index] = hidden_states.to("cpu", torch.bfloat16)
    hidden_states = rms_norm(weights, stage.norm, hidden_states)

    if stage.pooler:
        pooled = pooler(weights, stage.pooler, hidden_states.split(lengths)).cpu()
        return ReferenceOutput(hidden=hidden_states.cpu(), logprobs=[], residuals=residuals, pooled=pooled)
    if stage.head is None:
        hidden = torch.cat([hidden_states, per_layer_inputs], 1)
        return ReferenceOutput(hidden=hidden.cpu(), logprobs=[], residuals=residuals)
    logits = lm_head(weights, stage, hidden_states)
    logits -= logits.logsumexp(-1, keepdim=True)
    return ReferenceOutput(hidden=hidden_states.cpu(), logprobs=list(logits.cpu().split(lengths)), residuals=residuals)


def embed_tokens(weights: Weights, model: ModelSpec, input_ids: Tensor) -> Tensor:
    """Any per-layer embeddings follow in the same rows."""
    assert model.embedding is not None
    embeds = weights.embed(model.embedding, input_ids) * model.embedding_scale
    if model.layer_embeddings:
        return torch.cat([embeds, per_layer_embeddings(weights, model.layer_embeddings, input_ids, embeds)], 1)
    return embeds


def bert_embeddings(weights: Weights, spec: LearnedPositionsSpec, prompts: Sequence[Tensor], embeds: Tensor) -> Tensor:
    """Every token has the first type."""
    if spec.padding_id is None:
        position_ids = torch.cat([torch.arange(len(prompt)) for prompt in prompts])
    else:
        masks = [prompt.ne(spec.padding_id) for prompt in prompts]
        position_ids = torch.cat([mask.cumsum(0) * mask for mask in masks]) + spec.padding_id
    embeds = embeds + weights.embed(spec.token_types, torch.zeros_like(position_ids))
    return layer_norm(weights, spec.norm, embeds + weights.embed(spec.positions, position_ids))


def pooler(weights: Weights, spec: PoolerSpec, prompts: Sequence[Tensor]) -> Tensor:
    def pool(states: Tensor) -> Tensor:
        places = torch.arange(1, len(states) + 1, device=states.device)[:, None]
        by_mode = {
            "cls": states[0],
            "max": states.max(0).values,
            "mean": states.sum(0) / len(states),
            "mean_sqrt_len_tokens": states.sum(0) * len(states) ** -0.5,
            "weightedmean": (states * places).sum(0) / places.sum(),
            "lasttoken": states[-1],
        }
        return torch.cat([by_mode[mode] for mode in spec.modes])

    pooled_output = torch.stack(list(map(pool, prompts)))
    if spec.dense:
        pooled_output = weights.linear(spec.dense, pooled_output).tanh()
    if spec.score is None:
        return pooled_output
    logits = weights.linear(spec.score, pooled_output)
    return logits - weights.linear(spec.against, pooled_output) if spec.against else logits


def lm_head(weights: Weights, model: ModelSpec, hidden_states: Tensor) -> Tensor:
    assert model.head is not None
    # In place where a backward pass allows, since the logits are by far the largest tensor.
    logits = weights.linear(model.head, hidden_states).mul_(model.logit_scale)
    if model.logit_soft_cap:
        logits = logits.div_(model.logit_soft_cap).tanh_() * model.logit_soft_cap
    return logits


def per_layer_embeddings(weights: Weights, spec: LayerEmbeddingsSpec, input_ids: Tensor, embeds: Tensor) -> Tensor:
    projection = weights.linear(spec.projection, embeds) * embeds.shape[1] ** -0.5
    projection = rms_norm(weights, spec.norm, projection.unflatten(1, (-1, spec.width))).flatten(1)
    return (projection + weights.embed(spec.table, input_ids) * spec.width**0.5) * 2**-0.5


def decoder_layer(
    weights: Weights, layer: LayerSpec, hidden_states: Tensor, context: Context, run_block: Callable[..., Tensor]
) -> Tensor:
    for sublayer in layer.sublayers:
        residual = hidden_states
        hidden_states = rms_norm(weights, sublayer.norm_before, hidden_states)
        hidden_states = run_block(weights, sublayer.block, hidden_states, context)
        hidden_states = rms_norm(weights, sublayer.norm_after, hidden_states)
        if branch := sublayer.branch:
            hidden_states_2 = rms_norm(weights, branch.norm_after, run_block(weights, branch.block, residual, context))
            hidden_states = rms_norm(weights, branch.norm_of_sum, hidden_states + hidden_states_2)
        hidden_states = residual + hidden_states * sublayer.residual_scale
        if sublayer.residual_norm:
            hidden_states = layer_norm(weights, sublayer.residual_norm, hidden_states)
    if layer.output_scale:
        hidden_states = hidden_states * weights.vector(layer.output_scale)
    return hidden_states


def block(weights: Weights, spec: BlockSpec, hidden_states: Tensor, context: Context) -> Tensor:
    match spec:
        case AttentionSpec():
            return attention(weights, spec, hidden_states, context)
        case SharedAttentionSpec():
            return shared_attention(weights, spec, hidden_states, context)
        case LatentAttentionSpec():
            return latent_attention(weights, spec, hidden_states, context.lengths)
        case MambaSpec():
            return mamba2(weights, spec, hidden_states, context.lengths)
        case EmbeddingGateSpec():
            return embedding_gate(weights, spec, hidden_states, context.per_layer_inputs)
        case DeltaNetSpec():
            return gated_delta_net(weights, spec, hidden_states, context.lengths)
        case MlpSpec():
            return mlp(weights, spec, hidden_states)
        case ExpertsSpec():
            return sparse_moe(weights, spec, hidden_states, lambda index, x: mlp(weights, spec.expert(index), x))
    raise TypeError(f"The reference has no function for {type(spec).__name__}.")


def rms_norm(weights: Weights, norm: Norm | None, hidden_states: Tensor) -> Tensor:
    if norm is None:
        return hidden_states
    return normalize(hidden_states, norm.eps) * norm_weight(weights, norm)


def layer_norm(weights: Weights, norm: LayerNorm, hidden_states: Tensor) -> Tensor:
    centered = hidden_states - hidden_states.mean(-1, keepdim=True)
    return normalize(centered, norm.eps) * weights.vector(norm.weight) + weights.vector(norm.bias)


def normalize(states: Tensor, eps: float) -> Tensor:
    return states * torch.rsqrt(states.square().mean(-1, keepdim=True) + eps)


def norm_weight(weights: Weights, norm: Norm) -> Tensor:
    return (weights.vector(norm.weight) + norm.offset) * norm.factor


def mlp(weights: Weights, spec: MlpSpec, hidden_states: Tensor) -> Tensor:
    activation = spec.activation
    up = weights.linear(spec.up, hidden_states)
    gate = weights.linear(spec.gate, hidden_states) if spec.gate else None
    if isinstance(activation, ClampedSwiglu):
        assert gate is not None
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit)
        return weights.linear(spec.down, (up + 1) * gate * torch.sigmoid(gate * activation.alpha))
    act_fn = ACTIVATIONS[activation]
    return weights.linear(spec.down, act_fn(up) if gate is None else act_fn(gate) * up)


def embedding_gate(
    weights: Weights, spec: EmbeddingGateSpec, hidden_states: Tensor, per_layer_inputs: Tensor
) -> Tensor:
    gate = ACTIVATIONS[spec.activation](weights.linear(spec.gate, hidden_states))
    return weights.linear(spec.down, gate * per_layer_inputs[:, spec.columns])


def sparse_moe(
    weights: Weights, spec: ExpertsSpec, hidden_states: Tensor, run_expert: Callable[[int, Tensor], Tensor]
) -> Tensor:
    top_k_index, top_k_weights, _ = top_k_router(weights, spec, hidden_states)
    routed_states = rms_norm(weights, spec.input_norm, hidden_states)
    if spec.to_latent:
        routed_states = weights.linear(spec.to_latent, routed_states)
    output = torch.zeros_like(routed_states)
    for expert_idx in range(spec.count):
        token_idx, top_k_pos = torch.where(top_k_index == expert_idx)
        expert_output = run_expert(expert_idx, routed_states[token_idx])
        output[token_idx] += expert_output * top_k_weights[token_idx, top_k_pos, None]
    if spec.from_latent:
        output = weights.linear(spec.from_latent, output)
    if spec.shared is None:
        return output
    shared_output = mlp(weights, spec.shared, hidden_states)
    if spec.shared_gate:
        shared_output *= weights.linear(spec.shared_gate, hidden_states).sigmoid()
    return output + shared_output


def top_k_router(weights: Weights, spec: ExpertsSpec, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives each token's margin: how near it came to choosing other experts, as a share of its best score."""
    routing = spec.routing
    router_logits = weights.linear(spec.router, rms_norm(weights, spec.router_norm, hidden_states))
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
    if spec.expert_scales:
        top_k_weights *= weights.vector(spec.expert_scales)[top_k_index]
    return top_k_index, top_k_weights * routing.scale, margin.minimum(lead) / best


def _rank(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The indices from best to worst, the lower first in a tie, and the k-th score's lead over the next."""
    ordered, indices = scores.sort(descending=True, stable=True)
    ordered = F.pad(ordered, (0, 1), value=-torch.inf)
    return indices, ordered[:, k - 1] - ordered[:, k]


def attention(weights: Weights, spec: AttentionSpec, hidden_states: Tensor, context: Context) -> Tensor:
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
    if spec.v_norm_eps:
        value_states = normalize(value_states, spec.v_norm_eps)
    lengths = context.lengths
    if spec.rope:
        query_states = scale_queries(spec.rope, apply_rotary_pos_emb(spec.rope, query_states, lengths), lengths)
        key_states = apply_rotary_pos_emb(spec.rope, key_states, lengths)
    context.shared_kv_states[spec.window] = key_states, value_states

    sinks = weights.vector(spec.sinks) if spec.sinks else None
    attn_output = attend(query_states, key_states, value_states, lengths, spec.scale, spec.window, sinks, spec.two_way)
    if spec.gated:
        attn_output = attn_output * gate.sigmoid()
    return weights.linear(spec.out, attn_output.flatten(1))


def shared_attention(weights: Weights, spec: SharedAttentionSpec, hidden_states: Tensor, context: Context) -> Tensor:
    query_states = rms_norm(weights, spec.q_norm, weights.linear(spec.q, hidden_states).unflatten(1, (spec.heads, -1)))
    query_states = apply_rotary_pos_emb(spec.rope, query_states, context.lengths)
    key_states, value_states = context.shared_kv_states[spec.window]
    attn_output = attend(query_states, key_states, value_states, context.lengths, spec.scale, spec.window)
    return weights.linear(spec.out, attn_output.flatten(1))


def latent_attention(weights: Weights, spec: LatentAttentionSpec, hidden_states: Tensor, lengths: list[int]) -> Tensor:
    """It expands the latent to every head's keys and values, which the serving path never does."""
    q_states = hidden_states
    if spec.q_down:
        q_states = rms_norm(weights, spec.q_norm, weights.linear(spec.q_down, hidden_states))
    q_states = weights.linear(spec.q, q_states).unflatten(1, (spec.heads, -1))
    q_pass, q_rot = q_states.split([spec.plain_dim, spec.rope_dim], -1)
    latent, k_rot = weights.linear(spec.kv_down, hidden_states).split([spec.latent_dim, spec.rope_dim], -1)
    expanded = weights.linear(spec.kv_up, rms_norm(weights, spec.kv_norm, latent)).unflatten(1, (spec.heads, -1))
    k_pass, value_states = expanded.split([spec.plain_dim, spec.value_dim], -1)

    k_rot = k_rot[:, None].expand_as(q_rot)
    if spec.adjacent_pairs:
        q_rot, k_rot = (torch.cat([states[..., 0::2], states[..., 1::2]], -1) for states in (q_rot, k_rot))
    query_states = torch.cat([q_pass, apply_rotary_pos_emb(spec.rope, q_rot, lengths)], -1)
    key_states = torch.cat([k_pass, apply_rotary_pos_emb(spec.rope, k_rot, lengths)], -1)
    attn_output = attend(scale_queries(spec.rope, query_states, lengths), key_states, value_states, lengths, spec.scale)
    return weights.linear(spec.out, attn_output.flatten(1))


def attend(
    query_states: Tensor,
    key_states: Tensor,
    value_states: Tensor,
    lengths: list[int],
    scaling: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    two_way: bool = False,
) -> Tensor:
    """All are [T, heads, D]. It takes a head at a time, since the scores of a long text are large."""
    heads = query_states.shape[1]
    readers = heads // key_states.shape[1]
    outputs = []
    for query, key, value in _by_prompt(lengths, query_states, key_states, value_states):
        output = query.new_empty(len(query), heads, value.shape[2])
        position_ids = torch.arange(len(query), device=query.device)
        hidden = (position_ids > position_ids[:, None]) & (not two_way)
        if window:
            hidden |= position_ids <= position_ids[:, None] - window
        for head in range(heads):
            scores = (query[:, head] * scaling @ key[:, head // readers].T).masked_fill_(hidden, -torch.inf)
            output[:, head] = scores.softmax(-1) @ value[:, head // readers]
            if sinks is not None:  # the share of the softmax that the sink leaves
                output[:, head] *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks[head])
        outputs.append(output)
    return torch.cat(outputs)


def apply_rotary_pos_emb(rope: RopeSpec, states: Tensor, lengths: list[int]) -> Tensor:
    """`states` is [T, heads, D]. In text every M-RoPE axis has the same position, so `rope.axes` changes nothing."""
    by_prompt = []
    for length in lengths:
        inv_freq = rope.short_frequencies if length <= rope.short_context else rope.frequencies
        by_prompt.append(torch.arange(length)[:, None, None] * torch.tensor(inv_freq))
    freqs = torch.cat(by_prompt).to(states.device)
    cos = freqs.cos() * rope.magnitude
    sin = freqs.sin() * rope.magnitude
    pairs = len(rope.frequencies)
    x1, x2, unrotated = states.tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin, unrotated], -1)


def scale_queries(rope: RopeSpec, query_states: Tensor, lengths: list[int]) -> Tensor:
    if rope.query_scale is None:
        return query_states
    position_ids = torch.cat([torch.arange(length, device=query_states.device) for length in lengths])
    scaling = 1 + rope.query_scale.beta * torch.log(1 + position_ids // rope.query_scale.period)
    return query_states * scaling[:, None, None]


def mamba2(weights: Weights, spec: MambaSpec, hidden_states: Tensor, lengths: list[int]) -> Tensor:
    biases: Sequence[Vector | None] = spec.convolution_bias or [None] * 3
    x, B, C = (
        causal_conv1d(weights, kernel, weights.linear(in_proj, hidden_states), lengths, bias)
        for in_proj, kernel, bias in zip(spec.xbc, spec.convolution, biases, strict=True)
    )
    x = x.unflatten(1, (spec.heads, -1))
    B, C = (states.unflatten(1, (spec.groups, -1)).repeat_interleave(spec.heads // spec.groups, 1) for states in (B, C))
    dt = F.softplus(weights.linear(spec.dt, hidden_states) + weights.vector(spec.dt_bias))[..., None]
    decays = torch.exp(-weights.vector(spec.a_log).exp()[:, None] * dt)

    outputs = []
    for prompt in _by_prompt(lengths, x * dt, B, C, decays):
        state = hidden_states.new_zeros(spec.state_shape)
        for value, b, c, decay in zip(*prompt, strict=True):
            state = state * decay[:, None] + b[:, :, None] * value[:, None, :]
            outputs.append((c[:, None, :] @ state)[:, 0])

    scan_output = (torch.stack(outputs) + x * weights.vector(spec.skip)[:, None]).flatten(1)
    gated = (scan_output * F.silu(weights.linear(spec.z, hidden_states))).unflatten(1, (spec.groups, -1))
    return weights.linear(spec.out, normalize(gated, spec.norm.eps).flatten(1) * norm_weight(weights, spec.norm))


def gated_delta_net(weights: Weights, spec: DeltaNetSpec, hidden_states: Tensor, lengths: list[int]) -> Tensor:
    query_states, key_states, value_states = (
        causal_conv1d(weights, kernel, weights.joined(in_proj, hidden_states), lengths)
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
            state = state * decay[:, None, None]
            remembered = (key[:, None, :] @ state)[:, 0]
            delta = (value - remembered) * beta[:, None]
            state = state.addcmul(key[:, :, None], delta[:, None, :])
            outputs.append((query[:, None, :] @ state)[:, 0] * spec.key_dim**-0.5)

    core_attn_out = rms_norm(weights, spec.norm, torch.stack(outputs)).flatten(1)
    return weights.linear(spec.out, core_attn_out * F.silu(weights.joined(spec.z, hidden_states)))


def causal_conv1d(
    weights: Weights, kernel: Vector, states: Tensor, lengths: list[int], bias: Vector | None = None
) -> Tensor:
    """SiLU of each channel's own convolution over a prompt's earlier tokens. `kernel` is [channels, 1, width]."""
    taps, width = weights.vector(kernel)[:, 0], kernel.shape[-1]
    outputs = []
    for prompt in states.split(lengths):
        windows = F.pad(prompt, (0, 0, width - 1, 0)).unfold(0, width, 1)
        outputs.append((windows * taps).sum(-1))
    return F.silu(torch.cat(outputs) + (weights.vector(bias) if bias else 0))


def l2norm(states: Tensor) -> Tensor:
    return states * torch.rsqrt(states.square().sum(-1, keepdim=True) + 1e-6)


def _by_prompt(lengths: list[int], *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(lengths) for tensor in tensors), strict=True))
