"""What a pass reads on the device, against what the steps said."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from quantserve.engine import step
from quantserve.engine.step import Chunk, Decodes, StateSlots, Step
from quantserve.models.describe.caches import BLOCK_SIZE, FULL
from quantserve.plan.capacity import Capacity
from quantserve.runner.graph_shapes import Shape
from quantserve.runner.inputs import InputBuffers
from quantserve.runner.page_tables import PageTables, StepTables
from quantserve.runner.rows import Rows
from quantserve_kernels import sampling
from tests.support.pretend_cuda import pretend_cuda
from tests.support.simulated_ranks import as_chunks

CAPACITY = Capacity(cache={FULL: 999}, max_requests=4, step_chunks=4, step_tokens=8, max_model_len=40 * BLOCK_SIZE)


def test_the_leader_and_the_kernels_agree_on_no_token():
    assert step.NO_TOKEN == sampling.NO_TOKEN


def test_decodes_are_the_rows_that_a_chunk_each_would_be():
    luck = random.Random(0)

    def columns(given):
        token_ids = [token for chunk in given.chunks for token in chunk.new_tokens]
        rows = Rows.of(given.chunks, token_ids, given.states, given.decodes)
        return {name: np.array(getattr(rows, name)).tolist() for name in Rows.__slots__ if name != "decodes"}

    for _ in range(50):
        decodes = Decodes(*np.array(luck.sample(range(99), 12)).reshape(4, 3)[:, : luck.randint(1, 3)])
        lengths = luck.choices([1, 1, 3], k=luck.randint(0, 3))
        chunks = [Chunk(luck.randrange(9), 5, 5 + each, [7] * each, luck.randint(0, each)) for each in lengths]
        given = Step(decodes=decodes, chunks=chunks, states=[StateSlots(1, {each - 1: 2}) for each in lengths])
        assert columns(given) == columns(as_chunks(given, is_recurrent=True))


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_pass_sees_every_block_whichever_pass_was_sent_it(kind):
    """Two models share the tables, as a draft and its target do. Some edits are too many to travel with a pass."""
    luck, shape, device = random.Random(0), Shape(4, 4, 1), torch.device(kind)
    with pretend_cuda(computes=True) if kind == "cuda" else nullcontext():
        tables, truth = PageTables(CAPACITY, device), {}
        models = [InputBuffers([FULL], {FULL: StepTables(tables, 4)}, None, shape, device) for _ in range(2)]
        for _ in range(60):
            for index in luck.sample(range(4), luck.randint(0 if truth else 1, 3)):
                kept = truth.get(index, []) if luck.random() < 0.8 else []
                blocks = luck.sample(range(999), luck.choice([1, 1, 12]))
                first = len(kept) if len(kept) + len(blocks) <= 40 else 0
                truth[index] = kept[:first] + blocks
                tables.extend(index, first, blocks)
            indexes = luck.sample(sorted(truth), luck.randint(1, len(truth)))
            chunks = [
                Chunk(each, len(truth[each]) * BLOCK_SIZE - 1, len(truth[each]) * BLOCK_SIZE, [], 1) for each in indexes
            ]
            buffers = luck.choice(models)
            buffers.write(Rows.of(chunks, [0] * len(chunks)), shape)
            buffers.complete(shape)
            batch = buffers.view(shape).batches[FULL]
            for index, row in zip(indexes, batch.block_tables.tolist(), strict=False):
                assert row[: len(truth[index])] == truth[index]
            slots = [(truth[index][-1] + 1) * BLOCK_SIZE - 1 for index in indexes]
            assert batch.slots.tolist() == slots + [-1] * (4 - len(slots))
