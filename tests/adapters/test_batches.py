"""Requests for different adapters, together."""

import random
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch

from quantserve import Engine
from quantserve.engine.adapters import AdapterQueue
from quantserve.engine.messages import EngineStats, Request
from quantserve.errors import CheckpointError, InvalidRequest
from quantserve.replica.offline import run_requests
from quantserve.runner.adapter_loader import AdapterLoader
from quantserve.sampling import Sampling
from tests.support.adapters import BASE
from tests.support.checkpoints import editing_tensors
from tests.support.fixtures import QUICK, TINY, layout
from tests.support.tiny_models import random_tokens

PROMPT = random_tokens(40)


def answers(engine, names):
    greedy = Sampling(max_tokens=12, temperature=0)
    requests = [Request(prompt=PROMPT, sampling=greedy, adapter=name) for name in names]
    return [output.token_ids for output in run_requests(engine._replica.engine, requests)]


@pytest.mark.parametrize(
    "options",
    [{}, {"max_loras": 2, **layout(1, 2)}, {"max_loras": 3, "speculative_config": {"model": str(BASE)}}],
    ids=["resident", "swapped in a pipeline", "drafted"],
)
def test_a_mixed_batch_gives_each_request_what_it_gets_alone(adapters, options):
    names = [None, *adapters]
    with Engine(TINY / "ct-w4a16", **QUICK, lora_modules=adapters, enable_prefix_caching=False) as engine:
        alone = [answers(engine, [name])[0] for name in names]
    assert len(set(map(tuple, alone))) == len(names)
    with Engine(TINY / "ct-w4a16", **QUICK, lora_modules=adapters, max_num_seqs=16, **options) as engine:
        assert answers(engine, names * 2) == alone * 2


def test_a_prefix_is_cached_for_its_own_adapter_only(adapters):
    with Engine(BASE, **QUICK, lora_modules=adapters, max_loras=1) as engine:
        stats, hits = engine._replica.engine.stats, []
        for name in None, "plain", "dora", "plain", None:
            engine.generate(PROMPT, adapter=name, max_tokens=1)
            hits.append(stats.prefix_hits)
        assert hits == [0, 0, 0, 32, 64]
        assert stats.adapter_loads == 3


def test_the_least_recently_used_is_dropped(adapters):
    with Engine(BASE, **QUICK, lora_modules=adapters, max_loras=2) as engine:
        for name in "plain", "dora", "plain", "patterns", "plain":
            engine.generate([1], adapter=name, max_tokens=1)
        assert engine._replica.engine.stats.adapter_loads == 3


@pytest.mark.parametrize("tensor", [1, 2])
def test_one_that_changes_on_disk_fails_alone(adapters, tmp_path, tensor):
    own = shutil.copytree(adapters["plain"], tmp_path / "own")
    modules = {"own": own, "dora": adapters["dora"]}
    with Engine(BASE, **QUICK, **layout(tensor, 1), lora_modules=modules, max_loras=1, max_num_seqs=2) as engine:
        before = [engine.score(PROMPT, adapter=name) for name in ("own", "dora", None)]
        with editing_tensors(own, "adapter_model.safetensors") as tensors:
            next(tensor for name, tensor in tensors.items() if "lora_A" in name)[0, 0] += 1
        with pytest.raises(InvalidRequest, match=r"The adapter own is not served.*differ"):
            engine.score(PROMPT, adapter="own")
        shutil.copytree(adapters["plain"], own, dirs_exist_ok=True)
        assert all(map(torch.equal, before, [engine.score(PROMPT, adapter=name) for name in ("own", "dora", None)]))


class SlowRanks:
    """Loads take a few calls, and some fail."""

    def __init__(self, noise):
        self.noise, self.held = noise, {}

    def call(self, _, __, name, slot, ___):
        if self.noise.random() < 0.05:
            self.held[slot] = None
            return [True, CheckpointError.of("missing_file", "Gone.")]
        is_done = self.noise.random() < 0.4
        self.held[slot] = name if is_done else None
        return [True, is_done]


class Waiter:
    def __init__(self, name, step):
        self.request, self.adapter_slot, self.arrival = SimpleNamespace(adapter=name), -1, step


def test_a_request_takes_whichever_slot_is_idle_first():
    queue = AdapterQueue(SimpleNamespace(call=lambda *_: [True]), 2, EngineStats(16, 1))
    long, short, third, again = (Waiter(name, 0) for name in "abca")
    for each in long, short, third:
        queue.add(each)
        queue.load(may_wait=False)
    assert not queue.add(again)
    queue.remove(short)
    assert set(queue.load(may_wait=False)[0]) == {third, again}


def test_reads_that_nobody_waits_for_are_dropped():
    may_read, read = threading.Event(), []
    readers = [SimpleNamespace(read=lambda: may_read.wait() and read.append(1)) for _ in range(5)]
    loader = AdapterLoader(SimpleNamespace(fill=lambda *_: None))
    assert not any(loader.load(reader, 0, 0) for reader in readers * 5)
    may_read.set()
    assert loader.load(readers[-1], 0, None) is True
    assert len(read) <= 2


@pytest.mark.parametrize("seed", range(30))
def test_no_request_starves_or_runs_on_another_adapter(seed):
    noise = random.Random(seed)
    ranks = SlowRanks(noise)
    queue = AdapterQueue(ranks, 1 + seed % 3, EngineStats(16, 1))
    waiting, ends = [], {}
    for step in range(900):
        # One adapter is never idle, so that the others get its slot only if it is drained.
        names = ["hot", *noise.sample("abcde", noise.random() < 0.2)] if step < 600 else []
        started = []
        for each in (Waiter(name, step) for name in names):
            (started if queue.add(each) else waiting).append(each)
        if queue.has_work:
            ready, failed = queue.load(may_wait=False)
            started += ready
            assert not any(map(queue.remove, failed))
            waiting = [each for each in waiting if each not in ready and each not in failed]
        ends |= {each: step + noise.randrange(2, 8) for each in started}
        assert all(ranks.held[each.adapter_slot] == each.request.adapter for each in ends)
        for each in [each for each, end in ends.items() if end == step]:
            assert queue.remove(each)
            del ends[each]
        if waiting and noise.random() < 0.1:
            assert not queue.remove(waiting.pop(noise.randrange(len(waiting))))
        assert queue.waiting == len(waiting)
        assert all(step - each.arrival < 120 for each in waiting)
    assert not waiting and not ends
