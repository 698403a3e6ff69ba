"""The architectures under the real engine: its ranks, batching, chunked prefill, captured steps and images."""

import queue
from functools import partial

import pytest
import torch
import transformers as tf

from quantserve import Engine
from quantserve.engine.messages import Request
from quantserve.options import make_options
from quantserve.replica.replica import Replica
from quantserve.sampling import Sampling
from tests.support.fixtures import mean_kl, median_kl
from tests.support.seeing_models import with_images
from tests.support.tiny_models import (
    IMAGE_START,
    IMAGE_TOKEN,
    PATCH_SIZES,
    noise_image,
    random_tokens,
    save_tiny_model,
    true_logprobs,
)

SETTINGS = {"mistral": {"sliding_window": 7}, "qwen3": {}, "qwen2_5_vl": {}, "qwen3_5": {}}
PICTURES = [noise_image(150, 90), noise_image(60, 120)]


def save(folder, kind, **settings):
    processor = tf.Qwen2VLImageProcessorPil(patch_size=PATCH_SIZES.get(kind, 14))
    processor.save_pretrained(folder)
    return folder, save_tiny_model(folder, kind, **settings), processor


@pytest.fixture(scope="module", params=SETTINGS)
def saved(request, tmp_path_factory):
    return save(tmp_path_factory.mktemp(request.param), request.param, **SETTINGS[request.param])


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


def answers_and_truths(saved, tensor, pipeline, **options):
    folder, model, processor = saved
    options = make_options(
        folder,
        tensor_parallel_size=tensor,
        pipeline_parallel_size=pipeline,
        max_num_batched_tokens=12,  # cuts the first image in two
        max_num_seqs=4,
        distributed_executor_backend="mp",
        device="cpu",
        verify=False,
        **options,
    )
    with Replica(options) as replica:
        prompts = [(random_tokens(20), [])]
        if vision := replica.plan.vision:
            prompts.append(with_images(vision.images, PICTURES))
        answers = list(run_together(replica.engine, prompts))
        assert replica.engine.stats.kernel_fallbacks == 0
    for (_, images), (tokens, found) in zip(prompts, answers, strict=True):
        inputs = {"mm_token_type_ids": (torch.tensor([tokens]) == IMAGE_TOKEN).int()} if images else {}
        truth = true_logprobs(model, tokens, **inputs, **(processor(PICTURES, return_tensors="pt") if images else {}))
        yield found, truth


@pytest.mark.parametrize(
    ("kernels", "tensor", "pipeline"),
    [("reference", 1, 1), ("reference", 2, 2), ("auto", 1, 1), ("auto", 2, 1), ("auto", 1, 2)],
)
def test_prefill_and_decode(saved, kernels, tensor, pipeline):
    for found, truth in answers_and_truths(saved, tensor, pipeline, kernels=kernels):
        if kernels == "reference":
            torch.testing.assert_close(found, truth, atol=2e-3, rtol=0)
        assert mean_kl(truth, found) < 0.01


@pytest.mark.parametrize(
    ("kind", "tensor", "pipeline", "options"),
    [
        ("qwen3_5_moe", 1, 1, {}),
        ("qwen3_next", 1, 2, {}),
        ("minimax_m2", 3, 1, {"enable_expert_parallel": False}),
        ("glm4_moe", 2, 1, {"enable_expert_parallel": True}),
    ],
)
def test_experts_on_the_native_kernels(tmp_path, kind, tensor, pipeline, options):
    for found, truth in answers_and_truths(save(tmp_path, kind), tensor, pipeline, **options):
        assert median_kl(truth, found) < 0.01


@pytest.mark.parametrize(("kind", "method"), [("qwen3_5_moe", "mtp"), ("glm4_moe", "glm4_moe_mtp")])
def test_an_mtp_head_with_experts_changes_no_answer(tmp_path, kind, method):
    model, prompt = save_tiny_model(tmp_path, kind), random_tokens(20)
    speculation = {"method": method, "num_speculative_tokens": 2}
    with Engine(
        str(tmp_path), device="cpu", dtype="float32", verify=False, speculative_config=speculation, max_num_seqs=2
    ) as engine:
        [answer] = engine.generate([prompt], max_tokens=8, temperature=0, ignore_eos=True)
        assert engine._replica.engine.stats.draft_tokens > 0
    assert answer.token_ids == true_logprobs(model, prompt + answer.token_ids)[19:-1].argmax(1).tolist()
