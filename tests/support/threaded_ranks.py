"""Run every rank of a plan in this process, a thread each, so that a layout costs milliseconds to try."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from quantserve.collectives import Group
from quantserve.models.interface import ModelInputs
from quantserve.models.reference import run_reference
from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve.plan.load import load_model
from quantserve_kernels.ops import Batch
from quantserve_kernels.reference import ReferenceOps

BLOCK_SIZE = 16


class ThreadGroup:
    def __init__(self, index, barrier, board):
        self.index, self.barrier, self.board = index, barrier, board

    def _exchange(self, x):
        self.board[self.index] = x.clone()
        self.barrier.wait()
        parts = list(self.board)
        self.barrier.wait()
        return parts

    def all_reduce(self, x):
        assert x.is_contiguous()
        return x.copy_(sum(self._exchange(x)))

    def all_gather(self, x, widths):
        parts = self._exchange(x)
        assert [part.shape[1] for part in parts] == list(widths)
        return torch.cat(parts, 1)


def plan_for(folder, tensor=1, pipeline=1, **options):
    return make_plan(make_options(str(folder), tensor_parallel_size=tensor, pipeline_parallel_size=pipeline, **options))


def reference_logprobs(plan, tokens):
    plan.raise_problems()
    return run_reference(plan.checkpoint, plan.model, [tokens]).logprobs[0]


def step_inputs(tokens, start, stop):
    """Tokens `start` to `stop` of a lone sequence, whose blocks are in order."""

    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32)

    count, positions = stop - start, ints(range(start, stop))
    blocks = ints(range(len(tokens) // BLOCK_SIZE + 1))[None]
    reads, writes = ints([0 if start else -1]), ints([-1] * (count - 1) + [0])
    batch = Batch(
        slots=positions,
        query_starts=ints([0, count]),
        context_lengths=ints([stop]),
        block_tables=blocks,
        state_reads=reads,
        state_writes=writes,
        longest_query=count,
    )
    return ModelInputs(token_ids=ints(tokens[start:stop]), positions=positions, batches=defaultdict(lambda: batch))


class ThreadedRanks:
    def __init__(self, plan, ops=None):
        self.plan = plan
        self.ops = ops or ReferenceOps(torch.device("cpu"), torch.float32)
        self.barrier, board = threading.Barrier(plan.tensor), [None] * plan.tensor
        self.models = []
        for number, rank in enumerate(plan.ranks):
            group = ThreadGroup(rank.tensor_index, self.barrier, board) if plan.tensor > 1 else Group()
            self.models.append(load_model(plan, number, self.ops, group))

    def on_stage(self, stage, work):
        """`work(model)` on all of a stage's ranks, which must agree."""

        def run(model):
            try:
                return work(model)
            except Exception:
                self.barrier.abort()
                raise

        tensor = self.plan.tensor
        with ThreadPoolExecutor(tensor) as pool:
            futures = [pool.submit(run, model) for model in self.models[stage * tensor :][:tensor]]
        futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
        first, *others = (future.result() for future in futures)
        assert all(torch.equal(first, other) for other in others)
        return first

    def hidden(self, tokens, steps, first_step=None):
        """The last stage's output, fed in steps that end at `steps`. `first_step` overrides that one's inputs."""
        size = len(tokens) // BLOCK_SIZE + 1
        caches = {model: model.new_cache(dict.fromkeys(model.cache_kinds, size)) for model in self.models}
        outputs = []
        for start, stop in zip([0, *steps], steps, strict=False):
            inputs, hidden = step_inputs(tokens, start, stop), None
            inputs = replace(inputs, positions=inputs.positions + self.models[0].position_offset(len(tokens)))
            inputs = replace(inputs, **first_step) if first_step and not start else inputs
            for stage in range(self.plan.pipeline):
                hidden = self.on_stage(stage, lambda m, i=inputs, h=hidden: m.forward(i, caches[m], h))
            outputs.append(hidden)
        return torch.cat(outputs)

    def logprobs(self, tokens):
        """Two chunks of prefill, and then two steps of decoding."""
        count = len(tokens)
        return self.head(self.hidden(tokens, [count // 2, count - 2, count - 1, count]))

    def drafts(self, tokens):
        """The MTP head's logits, given each token and the model's output for it."""
        hidden = self.hidden(tokens, [len(tokens)])

        def predict(model):
            cache = model.mtp.new_cache(dict.fromkeys(model.mtp.cache_kinds, len(tokens) // BLOCK_SIZE + 1))
            return model.mtp.logits(model.mtp.forward(step_inputs(tokens, 0, len(tokens)), cache, hidden))

        return self.on_stage(self.plan.pipeline - 1, predict)

    def head(self, hidden):
        return self.on_stage(self.plan.pipeline - 1, lambda model: model.logits(hidden)).log_softmax(-1)
