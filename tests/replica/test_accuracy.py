"""The accuracy table on every fixture, through the whole engine."""

import pytest
import torch

from quantserve import Engine
from tests.support.fixtures import EXACT, QUICK, TINY, expected, layout, mean_kl
from tests.support.tiny_models import random_tokens

FIXTURES = sorted(folder.name for folder in TINY.iterdir() if (folder / "expected.safetensors").exists())
FAMILIES = [
    "base",
    "awq-gemm",
    "bnb-int8",
    "bnb-nf4-straddle",
    "ct-mxfp4",
    "ct-nvfp4",
    "ct-w4a16",
    "ct-w4a16-asym",
    "ct-w8a8",
    "fp8-block",
    "gptq-4bit",
    "gptq-4bit-actorder",
    "modelopt-mixed",
]
CASES = [(name, 1, 1) for name in FIXTURES] + [(name, 2, 1) for name in FIXTURES]
CASES += [(name, *shape) for name in FAMILIES for shape in [(3, 1), (1, 2), (2, 2)]]


@pytest.mark.parametrize(("name", "tensor", "pipeline"), CASES)
def test_reference_kernels(name, tensor, pipeline):
    ids, truth = expected(name)
    with Engine(TINY / name, **EXACT, **QUICK, **layout(tensor, pipeline), max_num_seqs=2) as engine:
        assert (engine.score(ids) - truth).abs().max() < 2e-3


@pytest.mark.parametrize(("name", "tensor", "pipeline"), CASES)
def test_native_kernels(name, tensor, pipeline, caplog):
    ids, truth = expected(name)
    caplog.set_level("INFO")
    with Engine(TINY / name, device="cpu", **QUICK, **layout(tensor, pipeline), max_num_seqs=2) as engine:
        assert mean_kl(truth, engine.score(ids)) <= 0.01
        assert engine._replica.engine.stats.kernel_fallbacks == 0
    assert "native kernels" in caplog.text


@pytest.mark.parametrize("name", ["base", "ct-w4a16", "gptq-4bit-actorder", "ct-nvfp4"])
def test_recorded_decode_steps(name):
    ids, truth = expected(name)
    with Engine(TINY / name, device="cpu", **QUICK, max_num_batched_tokens=1) as engine:
        assert mean_kl(truth, engine.score(ids)) <= 0.01


@pytest.mark.parametrize("name", ["ct-fp8-static-kv", "modelopt-fp8-kv", "base"])
def test_an_fp8_cache_costs_at_most_twice_what_it_costs_the_reference(name):
    # Such rounding is chaotic: one prompt's KL varies twofold, so the mean is taken over many.
    prompts = [random_tokens(24, seed) for seed in range(16)]

    def scores(**options):
        with Engine(TINY / name, **options, **QUICK, max_num_seqs=1) as engine:
            return torch.cat([engine.score(prompt) for prompt in prompts])

    truth = scores(**EXACT)
    rounding = mean_kl(truth, scores(**EXACT, kv_cache_dtype="fp8"))
    assert 0 < mean_kl(truth, scores(device="cpu", kv_cache_dtype="fp8_e4m3")) <= 2 * rounding
