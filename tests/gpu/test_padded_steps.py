"""A graph's launches are fixed by its bucket, and must serve every step that fits the bucket."""

from dataclasses import dataclass, field, replace
from math import prod

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.cuda.attention_work import find_piece, find_tile
from quantserve_kernels.cuda.gpu import Gpu
from tests.support.gpu_checks import assert_near, strided
from tests.support.gpu_inputs import PAGE, make_batch

OPS = ["attention", "latent_attention", "causal_conv", "gated_delta", "selective_scan"]


def bucket(sequences, tokens, device):
    """Sequence s reads state s, and its last token writes it."""
    writes = [s if row == count - 1 else -1 for s, (count, _) in enumerate(sequences) for row in range(count)]
    batch = make_batch(sequences, device, list(range(len(sequences))), writes)
    slots, writes = (F.pad(rows, (0, tokens - len(rows)), value=-1) for rows in (batch.slots, batch.state_writes))
    return replace(batch, slots=slots, state_writes=writes, longest_query=tokens)


def operands(ops, op, batch, heads=1, dim=16):
    """Those before the batch, of which the last is the cache or the states, and those after it."""
    tokens, blocks, sequences = len(batch.slots), batch.block_tables.numel(), len(batch.state_reads)

    def floats(*shape):
        return torch.randn(shape, device=ops.device)

    gates, each_head = strided(ops, tokens, heads), floats(heads)
    x, states = strided(ops, tokens, 3 * heads * dim), floats(sequences, heads, dim, dim)
    if op == "attention":
        cache = ops.new_cache(blocks, PAGE, heads, dim)
        cache.keys.normal_(), cache.values.normal_()
        return (x.unflatten(1, (-1, dim)), cache), (0.3,)
    if op == "latent_attention":
        cache = ops.new_latent_cache(blocks, PAGE, 3 * dim, 2 * dim)
        cache.pages.normal_()
        return (x.unflatten(1, (heads, -1)), cache), (0.3,)
    if op == "causal_conv":
        return (x, floats(x.shape[1], 4), floats(sequences, 3, x.shape[1])), (floats(x.shape[1]),)
    if op == "gated_delta":
        return (x, gates, gates, each_head, each_head, states), ()
    return (x, gates, each_head, each_head, each_head, states), ()


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("sequences", [[(9, 9), (0, 0), (2, 30), (0, 0), (10, 20)], [(2, 5)]], ids=["mixed", "short"])
def test_empty_sequences_and_rows_of_none(ops, reference, op, sequences):
    """With one processor, the two long queries take turns in one lane."""
    ops = TritonOps(ops.device, ops.dtype, replace(ops.gpu, processors=1))
    rows = sum(count for count, _ in sequences)
    batch = bucket(sequences, rows + 8, ops.device)
    (*inputs, held), extras = operands(ops, op, batch)
    expected_held = held.clone() if isinstance(held, torch.Tensor) else held
    expected = getattr(reference, op)(*inputs, expected_held, batch, *extras)
    found = getattr(ops, op)(*inputs, held, batch, *extras)
    assert_near(found, expected)
    assert not found[rows:].any()
    if isinstance(held, torch.Tensor):
        assert_near(held, expected_held, 5e-3)


@dataclass(frozen=True)
class Recorder(Gpu):
    launches: list = field(default_factory=list)

    def launch(self, kernel, grid, *args, **constants):
        self.launches.append((prod(grid), [arg for arg in args if not isinstance(arg, torch.Tensor)], constants))


def launches(op, sequences):
    """On the meta device, where reading a tensor fails."""
    gpu = Recorder(torch.device("meta"), "H100", 90, 132, 227 * 1024)
    ops, batch = TritonOps(gpu.device, torch.bfloat16, gpu), bucket(sequences, 2304, gpu.device)
    before, after = operands(ops, op, batch, heads=8, dim=128)
    getattr(ops, op)(*before, batch, *after)
    return gpu.launches


@pytest.mark.parametrize("op", OPS)
def test_a_chunk_among_many_streams_launches_little(op):
    among = launches(op, [*[(1, 2000)] * 255, (2000, 2000)])
    assert among == launches(op, [(9, 2000), *[(0, 0)] * 255])
    wide_programs, alone = among[0][0], launches(op, [(2000, 2000)])[0][0]
    assert wide_programs <= max(6 * alone, 5 * 132)


@triton.jit
def _find_work(found, starts, lengths, sequences, window, pieces, indexes):
    index = tl.load(indexes + tl.program_id(0))
    found += 5 * tl.program_id(0)
    sequence, split, splits = find_piece(index, starts, lengths, sequences, window, pieces)
    long_sequence, tile = find_tile(index, starts, sequences, 4, 16)
    tl.store(found, sequence)
    tl.store(found + 1, split)
    tl.store(found + 2, splits)
    tl.store(found + 3, long_sequence)
    tl.store(found + 4, tile)


def test_one_long_context_among_many_is_split(ops):
    """It has 4/5 of the short queries' keys, so it gets 8 of 10 pieces. Prompts get none, however long."""
    counts, lengths = torch.tensor([(9, 10**6), *[(1, 128)] * 298, (1, 4 * 298 * 128 + 1024), (13, 13)]).int().t()
    starts, indexes = F.pad(counts.cumsum(0), (1, 0)).int(), torch.tensor([*range(10), 10 + 5, 10 + 299]).int()
    found = ops.gpu.empty(len(indexes), 5, dtype=torch.int32)
    starts, lengths, indexes = (each.contiguous().to(ops.device) for each in (starts, lengths, indexes))
    ops.gpu.launch(_find_work, (len(indexes),), found, starts, lengths, 301, 2**30, 10, indexes)
    assert found[:8, :3].tolist() == [[299, split, 8] for split in range(8)]
    assert found[10, :3].tolist() == [5, 0, 1]
    assert (found[[8, 9, 11], 0] >= 301).all()
    assert found[:7, 3:].tolist() == [[0, 0], [0, 1], [0, 2], [300, 0], [300, 1], [300, 2], [300, 3]]
    assert (found[7:, 3] >= 301).all()
