"""The architectures under the real engine: its ranks, batching, chunked prefill, captured steps and images."""

import queue
from functools import partial

import pytest
import torch
import transformers as tf

from quantserve.engine.messages import Image, Request
from quantserve.options import make_options
from quantserve.replica.replica import Replica
from quantserve.sampling import Sampling
from tests.support.tiny_models import (
    IMAGE_END,
    IMAGE_START,
    IMAGE_TOKEN,
    noise_image,
    random_tokens,
    save_tiny_model,
    true_logprobs,
)

SETTINGS = {"mistral": {"sliding_window": 7}, "qwen3": {}, "qwen2_5_vl": {}, "qwen3_5": {}}
PICTURES = [noise_image(150, 90), noise_image(60, 120)]


@pytest.fixture(scope="module", params=SETTINGS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    patch_size = 16 if request.param == "qwen3_5" else 14
    processor = tf.Qwen2VLImageProcessorPil(patch_size=patch_size)
    processor.save_pretrained(folder)
    return folder, save_tiny_model(folder, request.param, **SETTINGS[request.param]), processor


def illustrated(vision):
    tokens, images = [7], []
    for number, picture in enumerate(PICTURES):
        pixels, grid = vision.images.resize(picture), vision.images.grid(picture.height, picture.width)
        images.append(
            Image(start=len(tokens) + 1, length=grid[0] * grid[1], grid=grid, digest=bytes([number]), pixels=pixels)
        )
        tokens += [IMAGE_START, *[IMAGE_TOKEN] * images[-1].length, IMAGE_END, *random_tokens(3, number)]
    return tokens, images


def run_together(engine, prompts):
    """Each prompt with its answer, and the log-probabilities after every token that was read."""
    sampling = Sampling(max_tokens=6, temperature=0, logit_bias={IMAGE_TOKEN: -100, IMAGE_START: -100})
    inboxes = [queue.SimpleQueue() for _ in prompts]
    for (tokens, images), inbox in zip(prompts, inboxes, strict=True):
        engine.submit(Request(prompt=tokens, sampling=sampling, images=images, wants_distributions=True), inbox.put)
    for (tokens, _), inbox in zip(prompts, inboxes, strict=True):
        for (output,) in iter(partial(inbox.get, timeout=120), None):
            assert output.error is None
            tokens = tokens + output.token_ids
            if output.finish_reason:
                yield tokens[:-1], torch.from_numpy(output.distributions)
                break


@pytest.mark.parametrize(
    ("kernels", "tensor", "pipeline"),
    [("reference", 1, 1), ("reference", 2, 2), ("auto", 1, 1), ("auto", 2, 1), ("auto", 1, 2)],
)
def test_prefill_and_decode(saved, kernels, tensor, pipeline):
    folder, model, processor = saved
    options = make_options(
        folder,
        kernels=kernels,
        tensor_parallel_size=tensor,
        pipeline_parallel_size=pipeline,
        max_num_batched_tokens=12,  # cuts the first image in two
        max_num_seqs=4,
        distributed_executor_backend="mp",
        device="cpu",
        verify=False,
    )
    with Replica(options) as replica:
        prompts = [(random_tokens(20), []), *([illustrated(replica.plan.vision)] if replica.plan.vision else [])]
        answers = list(run_together(replica.engine, prompts))
        assert replica.engine.stats.kernel_fallbacks == 0
    for (_, images), (tokens, found) in zip(prompts, answers, strict=True):
        inputs = {"mm_token_type_ids": (torch.tensor([tokens]) == IMAGE_TOKEN).int()} if images else {}
        truth = true_logprobs(model, tokens, **inputs, **(processor(PICTURES, return_tensors="pt") if images else {}))
        if kernels == "reference":
            torch.testing.assert_close(found, truth, atol=2e-3, rtol=0)
        assert (truth.exp() * (truth - found)).sum(1).mean() < 0.01
