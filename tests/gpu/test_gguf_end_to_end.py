"""Files that llama.cpp quantized, on the Triton kernels, against transformers' logits."""

import pytest
import torch

from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.cuda.gpu import INTERPRETED
from tests.support.fixtures import GGUF, expected, mean_kl, median_kl
from tests.support.threaded_ranks import ThreadedRanks, plan_for

STEPS = [8] if INTERPRETED else [23, 24]  # the interpreter takes a second for each


@pytest.mark.parametrize(
    ("name", "kl"),
    [
        ("llama-q4_k_m", mean_kl),
        ("llama-every-type", mean_kl),
        ("qwen35-q4_k_m", mean_kl),
        ("qwen3moe-q4_k_m-split", median_kl),
    ],
)
def test_every_fixture(device, poisoned, name, kl):
    ids, truth = expected(name, GGUF)
    ranks = ThreadedRanks(plan_for(min((GGUF / name).glob("*.gguf"))), TritonOps(device, torch.float16))
    assert not any(model.fallbacks for model in ranks.models)
    with device:
        logprobs = ranks.head(ranks.hidden(ids, STEPS)).cpu()
    assert kl(truth[: STEPS[-1]], logprobs) <= 0.01
