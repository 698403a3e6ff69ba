"""The accuracy table for SmolLM2-135M against transformers. Its 3 KV heads do not divide by 2."""

import heapq
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as tf

from quantserve import Engine
from quantserve.options import make_options
from quantserve.plan import make_plan
from quantserve.plan.fetch import fetch_weights
from tests.support.fixtures import EXACT, QUICK, SMOL, layout, mean_kl

LAYOUTS = [(1, 1), (2, 1), (3, 1), (1, 2), (2, 2)]
# The whole table at 4,000 tokens takes minutes on two cores. So `make test` gives several ranks a sample of the text,
# and tries each way of splitting once: heads that do not divide, heads that do, and stages.
TOKENS_FOR_EVERY_LAYOUT = int(os.environ.get("QUANTSERVE_TEST_TOKENS", "512"))
WHOLE_TABLE = "QUANTSERVE_TEST_TOKENS" in os.environ


@pytest.fixture(scope="module")
def passages():
    text = (Path(__file__).parents[2] / "LICENSE").read_text() + Path(heapq.__file__).read_text()
    ids = tf.AutoTokenizer.from_pretrained(SMOL)(text).input_ids
    assert len(ids) >= 4096
    return [ids[start : start + 512] for start in range(0, 4096, 512)]


def truths(model, passages):
    with torch.no_grad():
        return [model(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in passages]


def on_onednn(weight, x):
    """Still torch's float32, which its usual library takes far longer over on AMD's processors."""
    return torch.nn.functional.linear(x.to_mkldnn(), weight).to_dense()


@pytest.fixture(scope="module")
def float_truth(passages):
    return truths(tf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), [passages[0][:96]])[0]


@pytest.fixture(scope="module")
def int4_truths(passages):
    model = tf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    plan = make_plan(make_options(SMOL, quantization="int4"))
    fetch_weights(plan)
    for module, stored in plan.weights.items():
        if stored.format == "int4":
            model.get_submodule(module).weight.data = stored.load(*map(range, stored.shape)).dequantize()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and torch.backends.mkldnn.is_available():
            module.forward = partial(on_onednn, module.weight)
    return truths(model, passages)


@pytest.mark.parametrize(("tensor", "pipeline"), LAYOUTS if WHOLE_TABLE else [(1, 1), (2, 2)])
def test_reference_kernels(passages, float_truth, tensor, pipeline):
    with Engine(SMOL, **EXACT, **QUICK, **layout(tensor, pipeline), max_model_len=96, max_num_seqs=1) as engine:
        assert (engine.score(passages[0][:96]) - float_truth).abs().max() < 2e-3


@pytest.mark.parametrize(("tensor", "pipeline"), LAYOUTS if WHOLE_TABLE else [(1, 1), (3, 1), (2, 2)])
def test_native_kernels_at_int4(passages, int4_truths, tensor, pipeline):
    count = len(passages) if tensor == pipeline == 1 else TOKENS_FOR_EVERY_LAYOUT // 512
    options = {**QUICK, **layout(tensor, pipeline), "max_model_len": 512, "max_num_seqs": 1}
    divergence, extra_loss = [], []
    with Engine(SMOL, device="cpu", quantization="int4", **options) as engine:
        for ids, truth in zip(passages[:count], int4_truths, strict=False):
            ours, targets = engine.score(ids), torch.tensor(ids[1:])[:, None]
            divergence += map(mean_kl, truth.split(16), ours.split(16))  # whole, each temporary would be 100 MB
            extra_loss.append((truth[:-1].gather(1, targets) - ours[:-1].gather(1, targets)).mean())
    kl, perplexity = sum(divergence) / len(divergence), torch.stack(extra_loss).mean().exp().item()
    print(f"{512 * count} tokens: mean KL {kl:.4f}, perplexity x{perplexity:.4f}")
    assert kl <= 0.01
    if 512 * count >= 4000:
        assert abs(perplexity - 1) <= 0.01


def test_one_stream_reads_part_of_the_head_and_gets_the_same_tokens(passages):
    """A request for log-probabilities reads all of it."""
    drawn = {"temperature": 1.5, "seed": 3}
    settings = [
        {"temperature": 0},
        drawn | {"top_k": 20, "top_p": 0.95},
        drawn | {"top_k": 3, "presence_penalty": 2.0},
        drawn,
    ]
    with Engine(SMOL, device="cpu", quantization="int4", **QUICK, max_model_len=64, max_num_seqs=1) as engine:
        for each in settings:
            part, whole = (engine.generate(passages[1][:8], max_tokens=24, logprobs=n, **each) for n in (None, 0))
            assert part[0].token_ids == whole[0].token_ids
        graphs = engine._replica.engine._core.ranks._rank._runner._sampling_graphs._graphs
    assert {(kind.top, kind.is_penalized) for kind in graphs} == {(1, False), (20, False), (0, True), (0, False)}
