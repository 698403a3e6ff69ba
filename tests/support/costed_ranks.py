"""The real leader over ranks that recite a script, and add up what their steps would have cost."""

from dataclasses import dataclass

from quantserve.engine.cache.manager import CacheManager
from quantserve.engine.core import EngineCore
from quantserve.engine.messages import EngineStats, Request
from quantserve.engine.scheduler import Scheduler
from quantserve.engine.speculation import Speculator
from quantserve.engine.step import StepResult
from quantserve.engine.work import Work
from quantserve.models.describe.caches import BLOCK_SIZE, FULL
from quantserve.options import Speculation
from quantserve.plan.capacity import Capacity
from quantserve.sampling import Sampling

NO_ATTENTION = Work(row=1, sample=0, report=0, attending={}, reading={})


@dataclass(frozen=True)
class Script:
    prompt: list[int]
    answer: list[int]
    guess: list[int]  # a drafter's, for each token of the answer


class CostedRanks:
    """Only decoding is charged for, as in the benchmark. That includes a draft model's reading of the prompt."""

    def __init__(self, costs, method):
        self.costs, self.method = costs, method
        self.seconds = 0.0
        self.scripts = {}  # by request id
        self._running, self._read = {}, {}

    def submit(self, step):
        self._admit(step)
        tokens = []
        for chunk in step.chunks:
            script = self._running[chunk.request_index]
            end = chunk.end + 1 - len(script.prompt)
            tokens += [script.answer[min(at, len(script.answer) - 1)] for at in range(end - chunk.samples, end)]
        if step.chunks and all(chunk.new_tokens for chunk in step.chunks):
            self.seconds += self.costs.seconds(self.costs.target, len(tokens))
        self._result = StepResult(tokens=tokens)

    def result(self):
        return self._result

    def call(self, method, step, length):
        self._admit(step)
        costs, drafts, rows = self.costs, [], 0
        for chunk in step.chunks:
            script = self._running[chunk.request_index]
            drafts.append([*script.guess[chunk.end - len(script.prompt) :], *[0] * length][:length])
            rows += 1 if self.method == "mtp" else chunk.end - self._read[chunk.request_index]
            self._read[chunk.request_index] = chunk.end
        self.seconds += costs.seconds(costs.draft, rows) + (length - 1) * costs.seconds(costs.draft, len(drafts))
        return [drafts]

    def _admit(self, step):
        for index, request_id in step.admitted.items():
            self._running[index], self._read[index] = self.scripts[request_id], 0


class Reciter:
    """`method` is None for no speculation. `believed` are the costs that the leader was told, if they are not true."""

    def __init__(self, method, costs, *, believed=None, work=NO_ATTENTION):
        capacity = Capacity(
            cache={FULL: 1024}, max_requests=16, step_chunks=512, step_tokens=512, max_model_len=4096, draft_tokens=4
        )
        self.stats = EngineStats(BLOCK_SIZE, 1024)
        self._ranks = CostedRanks(costs, method)
        scheduler = Scheduler(capacity, CacheManager(capacity, prefix_caching=False), self.stats, work)
        speculator = method and Speculator(Speculation(method), self._ranks, scheduler, self.stats, believed or costs)
        self._core = EngineCore(self._ranks, scheduler, self.stats, speculator=speculator)

    def seconds(self, *scripts):
        """To answer them all at once."""
        began, answers, outputs = self._ranks.seconds, {}, []
        for script in scripts:
            request = Request(prompt=script.prompt, sampling=Sampling(max_tokens=len(script.answer)))
            self._ranks.scripts[request.id], answers[request.id] = script, []
            self._core.add(request)
        while self._core.busy:
            self._core.turn(outputs.extend)
        for output in outputs:
            answers[output.request_id] += output.token_ids
        assert list(answers.values()) == [script.answer for script in scripts]
        return self._ranks.seconds - began
