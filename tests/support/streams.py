"""The engine's own runner over a model, with no scheduler."""

from quantserve.collectives import Group
from quantserve.engine.step import PENDING_TOKEN, Chunk, NewBlocks, NewRequest, Step
from quantserve.models.describe.caches import FULL, blocks_for
from quantserve.plan.capacity import Capacity
from quantserve.runner.runner import Runner
from quantserve.sampling import Sampling


class Streams:
    """Greedy sequences that decode side by side, each in its own blocks."""

    def __init__(self, model, ops, count, longest, *, vocab_size, graphs):
        each, greedy = blocks_for(longest), Sampling(max_tokens=1, temperature=0)
        capacity = Capacity(
            cache={FULL: count * each},
            max_requests=count,
            step_chunks=count,
            step_tokens=max(count, longest),
            max_model_len=longest,
        )
        self._runner = Runner(model, ops, Group(), capacity, vocab_size=vocab_size, graphs=graphs, runs_ahead=True)
        indexes = range(count)
        news = Step(
            new_requests=[NewRequest(id=i, tokens=[0] * longest, prompt_length=1, sampling=greedy) for i in indexes],
            admitted={index: index for index in indexes},
            new_blocks=[NewBlocks(FULL, index, 0, range(index * each, (index + 1) * each)) for index in indexes],
        )
        self._runner.prepare(news)

    def launch(self, indexes, position, tokens=(PENDING_TOKEN,)):
        """Without tokens, each goes on from its last sample. Returns a function that waits for the step."""
        chunks = [Chunk(index, position, position + len(tokens), tokens, 1) for index in indexes]
        return self._runner.prepare(Step(chunks=chunks))()
