#!/usr/bin/env python3
"""How long 3-token requests take while a server on this machine reads one long prompt; print JSON.

passing.py PORT [PROMPT_TOKENS]
"""

import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from load import OPENER, stream

ANSWER_TOKENS = 3


def measure(port: int, prompt_tokens: int) -> dict[str, float]:
    base = f"http://127.0.0.1:{port}"
    with OPENER.open(f"{base}/v1/models", timeout=30) as reply:
        model = json.load(reply)["data"][0]["id"]
    short = []
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(stream, base, model, prompt_tokens, 1)
        time.sleep(0.5)
        while not long.done():
            short.append(stream(base, model, 3, ANSWER_TOKENS)[1])
    return {
        "prefill_s": round(long.result()[0], 2),
        "short_requests": len(short),
        "short_median_s": round(statistics.median(short), 2),
        "short_longest_s": round(max(short), 2),
    }


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 30000)))
