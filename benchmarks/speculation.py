"""Time greedy decoding with and without speculation: python -m benchmarks.speculation [MODEL [DRAFT]]."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

from quantserve.engine.request import Sampling
from quantserve.options import make_options
from quantserve.replica.offline import Job, run_jobs
from quantserve.replica.replica import Replica

PROMPTS = json.loads(Path(__file__).with_name("prompts.json").read_text())
STREAMS = 16


def tokens_per_second(replica: Replica, batches: list[list[str]]) -> float:
    """Of answers, over the whole time: reading the prompts counts too."""
    assert replica.template is not None
    sampling = Sampling(PROMPTS["max_tokens"], temperature=0, stop_token_ids=replica.generation.stop_token_ids)
    tokens, began = 0, time.perf_counter()
    for batch in batches:
        jobs = [Job(replica.template.encode([{"role": "user", "content": text}]), sampling) for text in batch]
        run_jobs(replica.engine, jobs)
        tokens += sum(len(job.token_ids) for job in jobs)
    return tokens / (time.perf_counter() - began)


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
) -> None:
    workloads = {name: [[text] for text in PROMPTS[name]] for name in ("chat", "edit")}
    workloads[f"{STREAMS} streams"] = [[f"{n}. {PROMPTS['chat'][n % len(PROMPTS['chat'])]}" for n in range(STREAMS)]]
    plain: dict[str, float] = {}
    for method, config in {"none": None, "draft": {"model": draft}, "ngram": {"method": "ngram"}}.items():
        with Replica(make_options(model, quantization="int4", speculative_config=config, verify=False)) as replica:
            for name, batches in workloads.items():
                stats = replica.engine.stats
                accepted, drafted = stats.accepted_tokens, stats.draft_tokens
                rate = tokens_per_second(replica, batches)
                print(
                    f"{method:6}{name:11}{rate:6.1f} tokens/s {rate / plain.setdefault(name, rate):5.2f}x  "
                    f"{stats.accepted_tokens - accepted} of {stats.draft_tokens - drafted} drafts accepted",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
