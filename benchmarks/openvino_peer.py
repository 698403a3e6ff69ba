"""OpenVINO GenAI's side of peers.py: `openvino_peer.py GGUF THREADS`.

Each line of input is prompt tokens, output tokens and streams. It answers with the seconds to the end of the first
step, and to the last token.
"""

import itertools
import json
import sys
import time

import numpy as np
import openvino
import openvino_genai


def main(gguf: str, threads: str) -> None:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 512
    scheduler.enable_prefix_caching = False
    scheduler.cache_size = 2  # GB
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = openvino_genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", properties)
    request_ids, random = itertools.count(), np.random.default_rng()
    for line in sys.stdin:
        prompt_tokens, output_tokens, streams = map(int, line.split())
        config = openvino_genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True)
        prompts = [openvino.Tensor(random.integers(300, 30000, (1, prompt_tokens))) for _ in range(streams)]
        start = time.perf_counter()
        handles = [pipeline.add_request(next(request_ids), prompt, config) for prompt in prompts]
        pipeline.step()
        first = time.perf_counter()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        seconds = [first - start, time.perf_counter() - start]
        assert all(len(handle.read_all()[0].generated_ids) == output_tokens for handle in handles)
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
