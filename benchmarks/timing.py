"""Time requests on an engine in this process, with no server in between."""

import gc
import random
import statistics
import threading
import time
from itertools import pairwise

from quantserve.engine.messages import Output, Request, TokenEngine
from quantserve.options import make_options
from quantserve.replica.replica import Replica
from quantserve.sampling import Sampling


def start(model: str, **options: object) -> Replica:
    replica = Replica(make_options(model, device="cpu", verify=False, **options))
    gc.freeze()  # as `serve` does, or a full collection of the imports would land in some timed step
    return replica


def random_prompt(length: int) -> list[int]:
    return [random.randrange(300, 30000) for _ in range(length)]


class Stream:
    """A greedy request, submitted at once, and the times at which its tokens came."""

    def __init__(self, engine: TokenEngine, prompt: list[int], tokens: int, ends: frozenset[int] = frozenset()) -> None:
        self.times: list[float] = []
        self.request = Request(prompt=prompt, sampling=Sampling(tokens, temperature=0, stop_token_ids=ends))
        self.started, self._ended = threading.Event(), threading.Event()
        self._error: Exception | None = None
        self.sent = time.perf_counter()
        engine.submit(self.request, self._deliver)

    def _deliver(self, outputs: list[Output]) -> None:
        (output,) = outputs
        self.times += [time.perf_counter()] * len(output.token_ids)
        self._error = output.error
        if not self.started.is_set():  # this runs inside the step that is being timed
            self.started.set()
        if output.finish_reason or output.error:
            self._ended.set()

    def wait(self) -> "Stream":
        self._ended.wait()
        if self._error:
            raise self._error
        return self

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.sent

    @property
    def step_seconds(self) -> float:
        return statistics.median(later - earlier for earlier, later in pairwise(self.times))
