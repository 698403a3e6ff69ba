"""Hold an engine's answers against the reference kernels."""

import pytest

from quantserve import Engine
from tests.support.fixtures import EXACT


def check_against_reference(model, prompts, outputs, tolerance):
    with Engine(model, language_model_only=True, verify=False, **EXACT) as exact:
        for prompt, output in zip(prompts, outputs, strict=True):
            truth = exact.score(prompt + output.token_ids)[len(prompt) - 1 :]
            expected = [row[token].item() for row, token in zip(truth, output.token_ids, strict=False)]
            assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected, abs=tolerance)
