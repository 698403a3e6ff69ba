"""Mixtures of experts on the Triton kernels, against the logits of each format's own library."""

import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quantserve import Engine
from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.cuda.gpu import INTERPRETED, Gpu
from quantserve_kernels.reference import ReferenceOps
from tests.support.fixtures import mean_kl, median_kl
from tests.support.threaded_ranks import ThreadedRanks, plan_for

FIXTURES = Path(__file__).parents[1] / "fixtures" / "experts"
NAMES = sorted(path.name for path in FIXTURES.glob("qwen3moe-*"))
SLICED = {"enable_expert_parallel": False}
LAYOUTS = {
    "qwen3moe-gptq-4bit-actorder": {"tensor": 2, **SLICED},
    "qwen3moe-fp8-block": {"tensor": 3, **SLICED},
    "qwen3moe-ct-w4a16-mixed": {"tensor": 2, "enable_expert_parallel": True},
    "qwen3moe-awq": {"pipeline": 2},
}
# The others have a near tie between experts at an early token. bfloat16 can flip it, on the reference kernels too,
# and attention then carries the difference to most later positions. They run in float16.
CLEAR_CHOICES = ("qwen3moe-ct-w4a16", "qwen3moe-gptq-4bit-actorder")
NEAR_TIE = 0.005  # bfloat16 moves these fixtures' router logits by about so much
TOKENS = 8 if INTERPRETED else None  # the interpreter takes 0.2 s for each


def truth_of(name):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    return expected["input_ids"][0, :TOKENS].tolist(), expected["logits"][0, :TOKENS].log_softmax(-1)


@pytest.fixture
def one_launch_at_a_time(monkeypatch):
    """The ranks are threads, and the interpreter keeps its state in globals."""
    launch, lock = Gpu.launch, threading.Lock()

    def locked(*args, **constants):
        with lock:
            launch(*args, **constants)

    monkeypatch.setattr(Gpu, "launch", locked)


@pytest.mark.parametrize("name", NAMES)
def test_every_format_and_layout(device, poisoned, one_launch_at_a_time, name):
    ids, truth = truth_of(name)
    ops = TritonOps(device, torch.bfloat16 if name in CLEAR_CHOICES else torch.float16)
    ranks = ThreadedRanks(plan_for(FIXTURES / name, **LAYOUTS.get(name, {})), ops)
    assert not any(model.fallbacks for model in ranks.models)
    with device:
        logprobs = ranks.head(ranks.hidden(ids, [len(ids)])).cpu()
    assert logprobs.isfinite().all()
    assert median_kl(truth, logprobs) <= 0.01


def test_in_bfloat16_only_near_ties_spoil_the_logits(device, poisoned, monkeypatch):
    """With those settled as in float32, the mean holds the bound too. At token 4, two logits are 0.001 apart."""
    name = "qwen3moe-ct-w4a16-mixed"
    (ids, truth), plan = truth_of(name), plan_for(FIXTURES / name)
    exact, ops = ReferenceOps(torch.device("cpu"), torch.float32), TritonOps(device, torch.bfloat16)
    exact_logits, settled = [], []

    def record(logits, *rest):
        exact_logits.append(logits.to(device))
        return ReferenceOps.route(exact, logits, *rest)

    def settle(logits, routing, *rest):
        true_logits = exact_logits.pop(0)
        ranked = true_logits.topk(routing.top_k + 1).values
        is_tie = ranked[:, -2] - ranked[:, -1] < NEAR_TIE
        settled.append(is_tie.nonzero().flatten().tolist())
        return TritonOps.route(ops, torch.where(is_tie[:, None], true_logits, logits), routing, *rest)

    monkeypatch.setattr(exact, "route", record)
    monkeypatch.setattr(ops, "route", settle)
    ThreadedRanks(plan, exact).hidden(ids, [len(ids)])
    ranks = ThreadedRanks(plan, ops)
    with device:
        logprobs = ranks.head(ranks.hidden(ids, [len(ids)])).cpu()
    assert settled == [[token for token in (4, 23) if token < len(ids)], []]
    assert mean_kl(truth, logprobs) <= 0.01


def test_one_rounding_to_bfloat16_flips_that_tie(monkeypatch):
    """It is of the first matmul's input, which no kernel in bfloat16 can avoid. All else is float32."""
    name = "qwen3moe-ct-w4a16-mixed"
    (ids, _), plan = truth_of(name), plan_for(FIXTURES / name)

    def first_choices(dtype):
        ops, types, chosen = ReferenceOps(torch.device("cpu"), torch.float32), [dtype], []

        def linear(x, *rest):
            return ReferenceOps.linear(ops, x.to(types.pop()).float() if types else x, *rest)

        def route(*given):
            chosen.append(ReferenceOps.route(ops, *given))
            return chosen[-1]

        monkeypatch.setattr(ops, "linear", linear)
        monkeypatch.setattr(ops, "route", route)
        ThreadedRanks(plan, ops).hidden(ids, [len(ids)])
        return set(chosen[0].experts[4].tolist())

    assert first_choices(torch.float32) == first_choices(torch.float16) != first_choices(torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3moe-gptq-4bit-actorder", "qwen3moe-ct-w4a16-mixed"])
def test_graphs_decode_exactly_as_eager_steps_do(name):
    """Three streams, so that a graph has a row of padding."""
    (ids, truth), answers = truth_of(name), []
    for eager in False, True:
        options = {"device": "cuda", "dtype": "float16", "enforce_eager": eager, "kv_cache_memory_bytes": 2**22}
        with Engine(str(FIXTURES / name), **options) as engine:
            assert median_kl(truth, engine.score(ids)) <= 0.01
            found = engine.generate([ids, ids[:5], ids[9:]], max_tokens=8, temperature=0, ignore_eos=True)
        answers.append([answer.token_ids for answer in found])
    assert answers[0] == answers[1]
