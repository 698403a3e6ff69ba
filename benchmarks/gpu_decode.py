"""Time whole-model decoding through the engine's runner: inputs, graph, output head, sampling and read-back."""

import time

import torch

from quantserve_kernels.cuda import TritonOps
from tests.support.gpu_inputs import SCHEMES
from tests.support.gpu_model import random_llama
from tests.support.streams import Streams


class CountingOps(TritonOps):
    weight_bytes = 0

    def pack(self, weight):
        packed = super().pack(weight)
        self.weight_bytes += packed.nbytes
        return packed


def time_decode(device, name, config, stream_counts, context, steps):
    """The bytes of weights that a step reads, and its seconds for each number of streams."""
    ops = CountingOps(device, torch.bfloat16)
    model = random_llama(config, ops, SCHEMES.get(name))
    ops.prepare(max(stream_counts))
    streams = Streams(model, ops, max(stream_counts), context + steps + 1, vocab_size=config["vocab_size"], graphs=True)
    seconds = []
    for count in stream_counts:
        indexes = range(count)
        streams.launch(indexes, context, tokens=[1])()
        began, waiting = time.perf_counter(), []
        for step in range(1, steps + 1):  # as the engine does, launch a step before waiting for the one before
            waiting.append(streams.launch(indexes, context + step))
            if len(waiting) == 2:
                waiting.pop(0)()
        if min(waiting[0]().tokens) < 0:
            raise RuntimeError("the logits are not finite")
        seconds.append((time.perf_counter() - began) / steps)
    return ops.weight_bytes, seconds
