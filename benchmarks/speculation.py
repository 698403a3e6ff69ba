"""Time greedy decoding with and without speculation: python -m benchmarks.speculation [MODEL [DRAFT]].

The engines take turns on each prompt, so that the machine's drift cancels in their ratio.
"""

from __future__ import annotations

import json
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.timing import Stream, start
from quantserve.replica.replica import Replica

PROMPTS = json.loads(Path(__file__).with_name("prompts.json").read_text())
STREAMS, ROUNDS = 16, 4


def decode(replica: Replica, texts: list[str]) -> Counter[str]:
    """Tokens and time from the batch's first token on."""
    assert replica.template is not None
    stats, ends = replica.engine.stats, replica.generation.stop_token_ids
    accepted, drafted = stats.accepted_tokens, stats.draft_tokens
    prompts = [replica.template.encode([{"role": "user", "content": text}]) for text in texts]
    streams = [Stream(replica.engine, prompt, PROMPTS["max_tokens"], ends) for prompt in prompts]
    times = sorted(moment for stream in streams for moment in stream.wait().times)
    return Counter(
        tokens=len(times) - 1,
        milliseconds=round(1000 * (times[-1] - times[0])),
        accepted=stats.accepted_tokens - accepted,
        drafted=stats.draft_tokens - drafted,
    )


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", draft: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
) -> None:
    chat = PROMPTS["chat"]
    workloads = {
        "chat": [[text] for text in chat],
        "edit": [[text] for text in PROMPTS["edit"]] * ROUNDS,
        f"{STREAMS} streams": [[f"{n}. {chat[n % len(chat)]}" for n in range(STREAMS)]] * ROUNDS,
    }
    configs = {"none": None, "draft": {"model": draft}, "ngram": {"method": "ngram"}}
    with ExitStack() as stack:
        replicas = {
            method: stack.enter_context(
                start(model, quantization="int4", speculative_config=config, kv_cache_memory_bytes="1Gi")
            )
            for method, config in configs.items()
        }
        for name, batches in workloads.items():
            totals: dict[str, Counter[str]] = {method: Counter() for method in replicas}
            for turn, batch in enumerate(batches):
                for method in list(replicas)[:: -1 if turn % 2 else 1]:
                    totals[method] += decode(replicas[method], batch)
            rates = {method: 1000 * total["tokens"] / total["milliseconds"] for method, total in totals.items()}
            for method, total in totals.items():
                print(
                    f"{name:11}{method:6}{rates[method]:6.1f} tokens/s {rates[method] / rates['none']:5.2f}x  "
                    f"{total['tokens']} tokens, {total['accepted']} of {total['drafted']} drafts accepted",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
