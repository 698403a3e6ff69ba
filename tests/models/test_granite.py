"""Granite through `Engine`, against transformers."""

import pytest
import torch

from quantserve import Engine
from tests.support.fixtures import EXACT, QUICK, layout, mean_kl
from tests.support.tiny_models import random_tokens, save_tiny_model, true_logprobs

TOKENS = random_tokens(40)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    return folder, true_logprobs(save_tiny_model(folder, "granite"), TOKENS)


@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 1), (2, 1), (1, 2)])
def test_reference_kernels(granite, tensor, pipeline):
    folder, truth = granite
    with Engine(folder, **EXACT, **QUICK, **layout(tensor, pipeline), max_num_seqs=2) as engine:
        torch.testing.assert_close(engine.score(TOKENS), truth, atol=2e-3, rtol=0)


def test_native_kernels_in_recorded_steps(granite):
    folder, truth = granite
    # Every step has one token, and so is replayed from a recording.
    with Engine(folder, device="cpu", **QUICK, max_num_batched_tokens=1) as engine:
        assert mean_kl(truth, engine.score(TOKENS)) <= 0.01
