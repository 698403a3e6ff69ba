"""The truth that verification compares with: a float32 forward pass that streams the checkpoint.

It shares the model's description with the serving path, but no shard, packing, cache or collective.
"""

from __future__ import annotations

from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from quantserve.models.describe.blocks import AttentionSpec, DeltaNetSpec, MlpSpec
from quantserve.models.describe.tensors import Matrix, Norm, Vector
from quantserve.models.run.loader import read_vector, row_chunks, to_dense
from quantserve.models.run.rope import rotary_angles
from quantserve.plan.plan import Plan
from quantserve_kernels.ops import Batch
from quantserve_kernels.reference.ops import ReferenceOps, rotate

_CHUNK_ELEMENTS = 1 << 22


@torch.inference_mode()
def reference_logprobs(
    plan: Plan, prompts: list[list[int]], device: torch.device | str = "cpu"
) -> tuple[list[Tensor], list[Tensor]]:
    """Each prompt's float32 [T, vocabulary] log-probabilities, and the residual stream after each layer.

    A layer's stream holds the prompts' rows one after another, in bfloat16 so that a deep model's fit in
    memory. All of it is on the CPU.
    """
    plan.raise_problems()
    model, lengths = plan.model, [len(prompt) for prompt in prompts]
    assert model.embedding and model.norm and model.head
    reference = _Reference(plan, lengths, torch.device(device))
    stream = reference.embed(model.embedding, torch.tensor([token for prompt in prompts for token in prompt]))
    streams = []
    for layer in model.layers:
        x, mixer = reference.norm(layer.mixer_norm, stream), layer.mixer
        stream += reference.attend(mixer, x) if isinstance(mixer, AttentionSpec) else reference.recur(mixer, x)
        stream += reference.mlp(layer.mlp, reference.norm(layer.mlp_norm, stream))
        streams.append(stream.to("cpu", torch.bfloat16))
    logits = reference.linear(model.head, reference.norm(model.norm, stream))
    logits -= logits.logsumexp(1, keepdim=True)
    return list(logits.cpu().split(lengths)), streams


class _Reference:
    def __init__(self, plan: Plan, lengths: list[int], device: torch.device) -> None:
        self.checkpoint, self.device = plan.checkpoint, device
        self.starts = [0, *accumulate(lengths)]
        self.ops = ReferenceOps(device, torch.float32)
        angles = rotary_angles(plan.model.rope, max(lengths), device)
        self.angles = torch.cat([angles[:length] for length in lengths])

    def vector(self, vector: Vector) -> Tensor:
        return read_vector(self.checkpoint, vector, self.device)

    def rows(self, matrix: Matrix, rows: range) -> Tensor:
        return to_dense(matrix.stored.load(rows, matrix.columns), self.device).float()

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        embedded = torch.zeros(len(ids), len(table.columns), device=self.device)
        for rows in row_chunks(table, _CHUNK_ELEMENTS):
            wanted = (ids >= rows.start) & (ids < rows.stop)
            if wanted.any():
                embedded[wanted] = self.rows(table, rows)[ids[wanted] - rows.start]
        return embedded

    def linear(self, matrix: Matrix, x: Tensor) -> Tensor:
        stored = matrix.stored
        inputs = self.ops.hadamard(x, stored.hadamard_size) if stored.hadamard_size else x
        out = x.new_empty(len(x), len(matrix.rows))
        chunks = row_chunks(matrix, _CHUNK_ELEMENTS)
        for rows, columns in zip(chunks, out.split([len(rows) for rows in chunks], 1), strict=True):
            columns.copy_(inputs @ self.rows(matrix, rows).T)
        if stored.has_low_rank:
            down, up = (factor.to(x) for factor in stored.load_low_rank(matrix.rows, matrix.columns))
            out += x @ down.T @ up.T
        return out.add_(self.vector(matrix.bias)) if matrix.bias else out

    def norm(self, norm: Norm | None, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.vector(norm.weight) + norm.offset, norm.eps) if norm else x

    def mlp(self, mlp: MlpSpec, x: Tensor) -> Tensor:
        assert mlp.gate
        return self.linear(mlp.down, F.silu(self.linear(mlp.gate, x)) * self.linear(mlp.up, x))

    def attend(self, spec: AttentionSpec, x: Tensor) -> Tensor:
        q, gate = self.linear(spec.q, x).view(len(x), spec.heads, -1).tensor_split([spec.head_dim], 2)
        k, v = (self.linear(matrix, x).view(len(x), spec.kv_heads, -1) for matrix in (spec.k, spec.v))
        q, k = rotate(self.norm(spec.q_norm, q), self.angles), rotate(self.norm(spec.k_norm, k), self.angles)
        mixed = []
        for start, stop in pairwise(self.starts):
            queries, keys, values = (part[None, start:stop].transpose(1, 2) for part in (q, k, v))
            visible = x.new_ones(stop - start, stop - start, dtype=torch.bool).tril().triu(1 - (spec.window or stop))
            mixed.append(F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)[0])
        heads = torch.cat(mixed, 1).transpose(0, 1)
        return self.linear(spec.out, (heads * gate.sigmoid() if spec.gated else heads).flatten(1))

    def recur(self, spec: DeltaNetSpec, x: Tensor) -> Tensor:
        starts, nowhere = torch.tensor(self.starts), torch.full([len(x)], -1)
        batch = Batch(
            slots=nowhere,
            query_starts=starts,
            context_lengths=starts.diff(),
            block_tables=nowhere,
            state_reads=nowhere,
            state_writes=nowhere,
            longest_query=len(x),
        )
        qkv = torch.cat([self.linear(part, x) for part in spec.qkv], 1)
        kernel = torch.cat([self.vector(part) for part in spec.convolution]).flatten(1)
        qkv = self.ops.causal_conv(qkv, kernel, x.new_zeros(1, *spec.history_shape), batch)
        a, b = self.linear(spec.a, x), self.linear(spec.b, x)
        states = x.new_zeros(1, *spec.state_shape)
        mixed = self.ops.gated_delta(qkv, a, b, self.vector(spec.a_log), self.vector(spec.dt_bias), states, batch)
        return self.linear(spec.out, self.norm(spec.norm, mixed).flatten(1) * F.silu(self.linear(spec.z, x)))
