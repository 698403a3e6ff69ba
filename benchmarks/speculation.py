"""Time greedy decoding with and without speculation: python -m benchmarks.speculation [MODEL [DRAFT [ROUNDS]]].

The engines answer each prompt together, taking turns every few tokens, so that the machine's drift cancels in their
ratio. The gap between a prompt's rounds shows how far its ratio can be trusted.
"""

from __future__ import annotations

import json
import statistics
import sys
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.timing import start
from quantserve.engine.messages import Output, Request
from quantserve.replica.replica import Replica
from quantserve.sampling import Sampling

PROMPTS = json.loads(Path(__file__).with_name("prompts.json").read_text())
STREAMS = 16
STREAM_TOKENS = 32
TURN_TOKENS = 8  # of one stream; a batch takes turns at every step
WARM_UP = "Count from one to five in words, three times over."


class Run:
    """A batch on one engine, whose thread is held in the outbox between its turns. Timed from the first tokens on."""

    def __init__(self, replica: Replica, texts: list[str], max_tokens: int) -> None:
        assert replica.template is not None
        sampling = Sampling(max_tokens, temperature=0, stop_token_ids=replica.generation.stop_token_ids)
        prompts = [replica.template.encode([{"role": "user", "content": text}]) for text in texts]
        requests = [Request(prompt=prompt, sampling=sampling) for prompt in prompts]
        self.answers: dict[int, list[int]] = {request.id: [] for request in requests}
        self.unfinished = len(requests)
        self.seconds = 0.0
        self._pause_at = 0
        self._error: Exception | None = None
        self._paused, self._resumed = threading.Semaphore(0), threading.Semaphore(0)
        for request in requests:
            replica.engine.submit(request, self._deliver)
        self._wait()
        self._untimed = self.tokens

    @property
    def tokens(self) -> int:
        return sum(map(len, self.answers.values()))

    @property
    def rate(self) -> float:
        return (self.tokens - self._untimed) / self.seconds

    def take_turn(self) -> None:
        self._pause_at = self.tokens + TURN_TOKENS
        began = time.perf_counter()
        self._resumed.release()
        self._wait()
        self.seconds += time.perf_counter() - began

    def _wait(self) -> None:
        self._paused.acquire()
        if self._error:
            raise self._error

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            self.answers[output.request_id] += output.token_ids
            self._error = self._error or output.error
            if output.finish_reason:
                self.unfinished -= 1
        if self._error or not self.unfinished:
            self._paused.release()
        elif all(self.answers.values()) and self.tokens >= self._pause_at:
            self._paused.release()
            self._resumed.acquire()


def race(replicas: dict[str, Replica], texts: list[str], max_tokens: int) -> dict[str, float]:
    """Each setting's tokens a second. The one that is furthest behind goes next."""
    runs = {setting: Run(replica, texts, max_tokens) for setting, replica in replicas.items()}
    while running := [run for run in runs.values() if run.unfinished]:
        min(running, key=lambda run: run.tokens).take_turn()
    for setting, run in runs.items():
        if list(run.answers.values()) != list(runs["none"].answers.values()):
            sys.exit(f"With {setting}, the answer to {texts[0]!r} changed.")
    return {setting: run.rate for setting, run in runs.items()}


def report(rates: dict[str, list[dict[str, float]]], replicas: dict[str, Replica]) -> None:
    """`rates` are by prompt, round and setting."""
    for setting, replica in replicas.items():
        if setting == "none":
            continue
        stats = replica.engine.stats
        print(f"\n{setting}: {stats.accepted_tokens} of {stats.draft_tokens} drafts accepted")
        print(f"{'':12}{'none':>8}{setting:>8}   ratio   worst round  best round")
        means = {}
        for prompt, rounds in rates.items():
            plain, own = (statistics.geometric_mean(each[name] for each in rounds) for name in ("none", setting))
            ratios = [each[setting] / each["none"] for each in rounds]
            means[prompt] = own / plain
            print(f"{prompt:12}{plain:8.1f}{own:8.1f}{own / plain:8.3f}{min(ratios):14.3f}{max(ratios):12.3f}")
        for kind in "chat", "edit":
            mean = statistics.geometric_mean(ratio for prompt, ratio in means.items() if prompt.startswith(kind))
            print(f"All {kind} prompts: {mean:.3f}x")
        worst = min(means, key=means.__getitem__)
        print(f"Worst prompt: {means[worst]:.3f}x, on {worst}")


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: str = "2",
) -> None:
    chat = PROMPTS["chat"]
    workloads = {
        f"{kind} {number}": ([text], PROMPTS["max_tokens"])
        for kind in ("chat", "edit")
        for number, text in enumerate(PROMPTS[kind], 1)
    }
    workloads[f"{STREAMS} streams"] = [f"{n}. {chat[n % len(chat)]}" for n in range(STREAMS)], STREAM_TOKENS
    configs = {"none": None, "draft": {"model": draft}, "ngram": {"method": "ngram"}}
    with ExitStack() as stack:
        replicas = {
            setting: stack.enter_context(
                start(model, quantization="int4", speculative_config=config, kv_cache_memory_bytes="1Gi")
            )
            for setting, config in configs.items()
        }
        race(replicas, [WARM_UP], STREAM_TOKENS)
        rates = defaultdict(list)
        for _ in range(int(rounds)):
            for name, (texts, max_tokens) in workloads.items():
                rates[name].append(race(replicas, texts, max_tokens))
        report(rates, replicas)


if __name__ == "__main__":
    main(*sys.argv[1:])
