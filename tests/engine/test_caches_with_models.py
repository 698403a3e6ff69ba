"""Windows, checkpoints and images under real ranks, against transformers."""

import queue

import pytest
import torch

from quantserve import Engine
from quantserve.engine.messages import Image, Request
from quantserve.ranks.channel import Channel
from quantserve.sampling import Sampling
from tests.support.fixtures import EXACT, QUICK, layout
from tests.support.tiny_models import IMAGE_TOKEN, noise_image, random_tokens, save_tiny_model, true_logprobs

LONG = {"max_position_embeddings": 4096}


def run(engine, prompt, **fields):
    """A greedy request's tokens, and how many of its prompt's were cached."""
    outbox, tokens = queue.SimpleQueue(), []
    request = Request(prompt=prompt, sampling=Sampling(max_tokens=12, temperature=0), **fields)
    engine._replica.engine.submit(request, outbox.put)
    while True:
        (output,) = outbox.get(timeout=120)
        assert output.error is None
        tokens += output.token_ids
        if output.finish_reason:
            return tokens, output.cached_tokens


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_a_window_of_100_scores_3000_tokens_in_a_cache_of_1024(tmp_path, kernels):
    model, tokens = save_tiny_model(tmp_path, "mistral", sliding_window=100, **LONG), random_tokens(3000)
    token_bytes = 2 * 2 * 2 * 32 * 4  # layers, keys and values, heads, their size, float32
    options = {"dtype": "float32", "kv_cache_memory_bytes": 1024 * token_bytes, "max_num_batched_tokens": 2048}
    with Engine(tmp_path, kernels=kernels, device="cpu", **options) as engine:
        assert engine._replica.engine.stats.total_blocks == 64
        torch.testing.assert_close(engine.score(tokens), true_logprobs(model, tokens), atol=2e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"speculative_config": {"method": "mtp"}}, layout(1, 2)], ids=str)
def test_qwen3_5_goes_on_from_a_checkpoint_as_it_would_from_the_start(tmp_path, options):
    model, shared = save_tiny_model(tmp_path, "qwen3_5", **LONG), random_tokens(1500)
    prompts = [shared + random_tokens(300, 1), shared + random_tokens(40, 2), shared + random_tokens(40, 2)]
    with Engine(tmp_path, device="cpu", dtype="float32", verify=False, max_num_seqs=1, **options) as engine:
        answers, cached = zip(*(run(engine, prompt) for prompt in prompts), strict=True)
    assert cached == (0, 1280, 1536)
    assert answers[1] == answers[2]
    assert true_logprobs(model, prompts[1] + answers[1])[1539:-1].argmax(-1).tolist() == answers[1]


def test_an_image_goes_to_the_first_stage_once(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "qwen2_5_vl")
    with Engine(tmp_path, **EXACT, **QUICK, **layout(1, 2), max_num_batched_tokens=16) as engine:
        pixels = engine._replica.plan.vision.images.resize(noise_image(280, 280))
        image = Image(start=1, length=100, grid=(10, 10), digest=b"noise", pixels=pixels)
        sent, send = {}, Channel.send_encoded

        def counting(channel, frame):
            sent[channel] = sent.get(channel, 0) + len(frame)
            send(channel, frame)

        monkeypatch.setattr(Channel, "send_encoded", counting)
        run(engine, [7, *[IMAGE_TOKEN] * 100, 8], images=[image])
        first, second = (sent[peer.channel] for peer in engine._replica.engine._core.ranks._peers)
    assert pixels.nbytes < first < 1.1 * pixels.nbytes
    assert second < 0.1 * pixels.nbytes
