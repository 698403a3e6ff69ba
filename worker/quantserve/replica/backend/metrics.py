"""A replica's metrics, under vLLM's names where they mean the same. A request with n choices counts n times."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from quantserve.engine.messages import TokenEngine

_STEPS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SPANS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))  # as vLLM's
_ENDINGS = ("stop", "length", "abort", "error")

# By the attribute of EngineStats.
_GAUGES = {
    "running": ("vllm:num_requests_running", "Requests in the running batch."),
    "used_blocks": ("quantserve_kv_blocks_used", "KV cache blocks that requests hold."),
}
_COUNTERS = {
    "preemptions": ("vllm:num_preemptions", "Requests that gave up their cache, to be computed again."),
    "adapter_loads": ("quantserve_adapter_loads", "Times that an adapter was read into a slot."),
    "prefix_queries": ("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache."),
    "prefix_hits": ("vllm:prefix_cache_hits", "Tokens found in the prefix cache."),
    "drafts": ("vllm:spec_decode_num_drafts", "Drafts that were checked."),
    "draft_tokens": ("vllm:spec_decode_num_draft_tokens", "Draft tokens that were checked."),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Draft tokens that were accepted."),
    "steps": ("quantserve_engine_steps", "Steps that the engine has run."),
    "step_seconds": ("quantserve_engine_step_seconds", "Time from scheduling steps to taking in their results."),
    "kernel_seconds": ("quantserve_engine_kernel_seconds", "Time in the forward pass and in sampling."),
    "nonfinite_logits": ("quantserve_nonfinite_logits", "Requests that failed on a logit that was not finite."),
    "kernel_fallbacks": ("quantserve_kernel_fallbacks", "Weights that the fast kernels left to the reference."),
}


def replica_labels(model_name: str) -> dict[str, str]:
    return {"model_name": model_name, "engine": "0"}


class ReplicaMetrics:
    def __init__(self, registry: CollectorRegistry, engine: TokenEngine, model_name: str) -> None:
        self.preparing = 0  # choices that are admitted, and that the engine has not seen yet
        self._engine = engine
        self._labels = replica_labels(model_name)
        registry.register(self)

        def counter(name: str, help: str) -> Counter:
            return Counter(f"vllm:{name}", help, self._labels, registry=registry).labels(**self._labels)

        def histogram(name: str, help: str, buckets: tuple[float, ...]) -> Any:
            family = Histogram(f"vllm:{name}", help, self._labels, buckets=buckets, registry=registry)
            return family.labels(**self._labels)

        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens read.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.", _SPANS)
        self.between_tokens = histogram("inter_token_latency_seconds", "Between a request's outputs.", _STEPS)
        self.per_token = histogram("request_time_per_output_token_seconds", "A request's mean time a token.", _STEPS)
        self.total = histogram("e2e_request_latency_seconds", "From arrival to the last token.", _SPANS)
        self.queue = histogram("request_queue_time_seconds", "From arrival to the first step.", _SPANS)
        self.prefill = histogram("request_prefill_time_seconds", "From the first step to the first token.", _SPANS)
        self.decode = histogram("request_decode_time_seconds", "From the first token to the last.", _SPANS)
        self.prompt_size = histogram("request_prompt_tokens", "A request's prompt tokens.", _TOKENS)
        self.answer_size = histogram("request_generation_tokens", "A request's generated tokens.", _TOKENS)
        success = Counter(
            "vllm:request_success", "Requests that finished.", [*self._labels, "finished_reason"], registry=registry
        )
        self.success = {reason: success.labels(*self._labels.values(), reason) for reason in _ENDINGS}

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for attribute, (name, help) in table.items():
                yield self._sample(family, name, help, getattr(stats, attribute))
        waiting = stats.waiting + self.preparing
        yield self._sample(
            GaugeMetricFamily, "vllm:num_requests_waiting", "Requests that wait for their turn.", waiting
        )
        usage = stats.used_blocks / max(stats.total_blocks, 1)
        yield self._sample(GaugeMetricFamily, "vllm:kv_cache_usage_perc", "The KV cache in use, from 0 to 1.", usage)
        geometry = {"block_size": str(stats.block_size), "num_gpu_blocks": str(stats.total_blocks)}
        yield self._sample(GaugeMetricFamily, "vllm:cache_config_info", "The KV cache's geometry.", 1, **geometry)

    def _sample(self, family: Any, name: str, help: str, value: float, **more: str) -> Metric:
        labels = self._labels | more
        metric = family(name, help, labels=list(labels))
        metric.add_metric(list(labels.values()), value)
        return metric


@dataclass(slots=True)
class _Times:
    first: float
    latest: float
    tokens: int = 0


class Stopwatch:
    """Times one completion's choices."""

    def __init__(self, metrics: ReplicaMetrics) -> None:
        self._metrics = metrics
        self._arrived = time.monotonic()
        self._times: dict[int, _Times] = {}

    def step(self, choice: int, scheduled_at: float, prompt_tokens: int, new_tokens: int) -> None:
        metrics, now = self._metrics, time.monotonic()
        if times := self._times.get(choice):
            metrics.between_tokens.observe(now - times.latest)
        else:
            times = self._times[choice] = _Times(now, now)
            scheduled_at = max(scheduled_at, self._arrived)
            metrics.prompt_tokens.inc(prompt_tokens)
            metrics.first_token.observe(now - self._arrived)
            metrics.queue.observe(scheduled_at - self._arrived)
            metrics.prefill.observe(now - scheduled_at)
        times.latest = now
        times.tokens += new_tokens
        metrics.generation_tokens.inc(new_tokens)

    def break_off(self, reason: str, choices: int) -> None:
        self._metrics.success[reason].inc(choices)

    def finish(self, choice: int, reason: str, prompt_tokens: int) -> None:
        metrics, times = self._metrics, self._times[choice]
        metrics.success["length" if reason == "length" else "stop"].inc()
        metrics.total.observe(times.latest - self._arrived)
        metrics.decode.observe(times.latest - times.first)
        metrics.prompt_size.observe(prompt_tokens)
        metrics.answer_size.observe(times.tokens)
        if times.tokens > 1:
            metrics.per_token.observe((times.latest - times.first) / (times.tokens - 1))
