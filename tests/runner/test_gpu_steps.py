"""Whole engines on a pretend CUDA device: what each kind of step launches, and that none waits for the device."""

import contextlib
import math
import threading
from collections import Counter
from typing import NamedTuple

import pytest
import torch
import transformers as tf

from quantserve import Engine
from quantserve.engine import speculation
from quantserve.engine.step import PENDING_TOKEN, Step
from quantserve.replica.backend.mailbox import BlockingMailbox
from quantserve.runner.graph_shapes import GraphShapes
from quantserve.runner.rank import Rank
from quantserve.runner.sampling_inputs import SamplingInputs
from quantserve.text import grammar
from quantserve_kernels.cuda import TritonOps
from quantserve_kernels.reference import ReferenceOps
from tests.support.adapters import save_adapter, save_tuned_llama
from tests.support.fixtures import EXPERTS
from tests.support.logprobs import check_against_reference
from tests.support.pretend_cuda import pretend_cuda
from tests.support.simulated_ranks import as_chunks
from tests.support.tiny_models import HYBRID, save_tiny_model

SMALL = {"device": "cuda", "verify": False, "max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 128}
PROMPTS = [[5, 6, 7] * length for length in (1, 2, 25, 3, 14)]  # the long ones are read while the others decode
GREETING = [{"role": "user", "content": "Hi"}]
DRAWN = {"temperature": 0.8, "top_p": 0.9, "seed": 0}
MOST_LAUNCHES = 40  # copies, the head and the sampler: beside its graphs, however many its layers and requests


class Launched(NamedTuple):
    step: Step
    counts: Counter

    @property
    def rows(self):
        return sorted(chunk.end - chunk.start for chunk in self.step.chunks)


class Watched:
    def __init__(self, engine, device, steps):
        self.engine, self.device, self._steps = engine, device, steps
        self._compiled_at_start = len(device.compiled)

    @contextlib.contextmanager
    def steps(self, *, replays=1, samples_in_a_graph=True):
        """Those that the block ran. Each replayed its graphs, and none synchronized or compiled a kernel."""
        self._steps.clear()
        found = []
        with self._arriving_together():
            yield found
        self.engine._replica.engine.wait_until_idle()
        for step, counts in self._steps:
            assert not counts["sync"] and not counts["wait"], "a step waits for the device"
            graphs = replays + (samples_in_a_graph and any(chunk.samples for chunk in step.chunks))
            assert counts["replay"] == (graphs if step.chunks else 0), "a step is not a graph"
            assert counts["launch"] <= MOST_LAUNCHES, "a step launches too much"
        assert not list(self.device.compiled.values())[self._compiled_at_start :], "a step compiles a kernel"
        found += (each for each in self._steps if each.step.chunks)

    @contextlib.contextmanager
    def _arriving_together(self):
        """The engine is held until the caller has sent all of its requests."""
        sent, wait_for_step = threading.Event(), BlockingMailbox.wait_for_step
        self.engine._replica.engine._inbox.put(sent.wait)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(BlockingMailbox, "wait_for_step", lambda mailbox: sent.set() or wait_for_step(mailbox))
            try:
                yield
            finally:
                sent.set()


@contextlib.contextmanager
def watched(model, *, computes=False, **options):
    steps, prepare = [], Rank.prepare

    def counted_prepare(rank, step):
        steps.append(launched := Launched(as_chunks(step), Counter()))

        def counted(function, *arguments):
            before = device.counts.copy()
            result = function(*arguments)
            launched.counts.update(device.counts - before)
            return result

        launch = counted(prepare, rank, step)
        return lambda: counted(launch)

    with pytest.MonkeyPatch.context() as patch, pretend_cuda(computes=computes) as device:
        patch.setattr(Rank, "prepare", counted_prepare)
        patch.setattr(speculation, "TRIAL_TOKENS", 10**9)  # it drafts, whatever its steps were timed at
        with Engine(model, **SMALL | options) as engine:
            yield Watched(engine, device, steps)


@pytest.fixture(scope="module", autouse=True)
def own_kernel_choices(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tuned_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It has a recurrent layer, experts and an MTP head."""
    folder = tmp_path_factory.mktemp("hybrid")
    save_tiny_model(folder, "qwen3_5_moe", vocab_size=32, **HYBRID)
    return folder


def stays_a_step_ahead(steps):
    decoded = [chunk.new_tokens for each in steps for chunk in each.step.chunks if chunk.new_tokens]
    return decoded and all(tokens == [PENDING_TOKEN] for tokens in decoded)


@pytest.fixture(scope="class")
def gpu(llama):
    with watched(llama, lora_modules={"tuned": str(llama / "tuned")}, enable_prefix_caching=False) as gpu:
        gpu.engine.generate([1], max_tokens=1, adapter="tuned")  # which loads it
        yield gpu


class TestEveryStepIsAGraphWithTheHostAStepAhead:
    @pytest.mark.parametrize(
        "settings",
        [
            {"temperature": 0},
            {"seed": 1},
            DRAWN | {"presence_penalty": 0.5, "repetition_penalty": 1.1},
            DRAWN | {"adapter": "tuned"},
            {"logit_bias": {3: 1.0}, "logprobs": 5},
        ],
        ids=lambda settings: list(settings)[-1],
    )
    def test_with_prompts_beside_streams(self, gpu, settings):
        with gpu.steps(samples_in_a_graph="logprobs" not in settings) as steps:
            outputs = gpu.engine.generate(PROMPTS, max_tokens=12, ignore_eos=True, **settings)
        assert [len(output.token_ids) for output in outputs] == [12] * len(PROMPTS)
        assert any(each.rows[0] == 1 < each.rows[-1] for each in steps)
        assert stays_a_step_ahead(steps)

    def test_and_a_steady_one_launches_only_three_copies_beside_them(self, gpu):
        with gpu.steps() as steps:
            gpu.engine.generate(PROMPTS[:2], max_tokens=40, ignore_eos=True, repetition_penalty=1.1, **DRAWN)
        assert {each.counts["launch"] for each in steps[1:]} == {3}

    def test_but_no_further_while_it_reads_a_long_prompt(self, gpu):
        waits = gpu.device.counts["wait"]
        with gpu.steps() as steps:
            gpu.engine.generate([5] * 100, max_tokens=1)
        assert gpu.device.counts["wait"] - waits == len(steps) == 4

    def test_with_a_grammar(self, gpu, monkeypatch):
        (letter,), sample = gpu.engine._replica.tokenizer.encode("a"), TritonOps.sample
        monkeypatch.setattr(TritonOps, "sample", lambda *given: sample(*given).fill_(letter))
        monkeypatch.setattr(grammar, "_SLOW_SECONDS", math.inf)
        with gpu.steps(samples_in_a_graph=False) as steps:
            outputs = gpu.engine.chat(GREETING, n=8, max_tokens=9, structured_outputs={"choice": ["a" * 20, "b"]})
        assert [output.text for output in outputs] == ["a" * 9] * 8
        assert any(each.step.awaits_masks for each in steps)
        assert stays_a_step_ahead(steps)


def test_a_step_with_experts_is_a_graph():
    with watched(EXPERTS / "qwen3moe-ct-w4a16-mixed") as gpu, gpu.steps() as steps:
        gpu.engine.generate(PROMPTS, max_tokens=4, ignore_eos=True, **DRAWN)
    assert {each.rows[-1] > 1 for each in steps} == {True, False}


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
def test_a_step_that_checks_drafts_on_a_recurrent_model_is_a_graph(hybrid, method):
    config = {"method": method, "num_speculative_tokens": 3}
    config |= {"ngram": {"prompt_lookup_min": 1}, "draft_model": {"model": str(hybrid)}, "mtp": {}}[method]
    with watched(hybrid, speculative_config=config, language_model_only=True) as gpu:
        with gpu.steps(replays=2 if method == "mtp" else 1) as steps:  # the head reads along
            gpu.engine.generate(PROMPTS, max_tokens=12, ignore_eos=True, temperature=0)
        assert any(chunk.samples > 1 for each in steps for chunk in each.step.chunks)


def test_an_mtp_head_needs_no_graphs_of_its_own_for_an_adapter(hybrid, tmp_path):
    model = tf.AutoModelForCausalLM.from_pretrained(hybrid)
    adapters = {"tuned": str(save_adapter(tmp_path, model, r=2, target_modules=["o_proj"]))}
    options = {"speculative_config": {"method": "mtp"}, "lora_modules": adapters, "language_model_only": True}
    with watched(hybrid, **options) as gpu, gpu.steps(replays=2) as steps:
        gpu.engine.generate([5, 6], max_tokens=4, adapter="tuned")
    assert steps


def plant_sync(patch):
    write = SamplingInputs.write
    patch.setattr(SamplingInputs, "write", lambda *given: torch.ones(1, device="cuda").item() and write(*given))


def plant_eager_prompts(patch):
    holding = GraphShapes.holding
    patch.setattr(GraphShapes, "holding", lambda shapes, step: holding(shapes, step) if step.is_decode else None)


def plant_launches(patch):
    write = SamplingInputs.write
    patch.setattr(SamplingInputs, "write", lambda *given: [write(*given) for _ in range(MOST_LAUNCHES)].pop())


def plant_sync_in_a_graph(patch):
    activate = TritonOps.activate
    patch.setattr(TritonOps, "activate", lambda ops, kind, x, times: activate(ops, kind, x, times) * x.sum().item())


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (plant_sync, "waits for the device"),
        (plant_eager_prompts, "is not a graph"),
        (plant_launches, "launches too much"),
        (plant_sync_in_a_graph, "not permitted when stream is capturing"),
    ],
)
def test_a_planted_fault_is_caught(llama, monkeypatch, plant, message):
    plant(monkeypatch)
    with pytest.raises(Exception, match=message), watched(llama / "truth", max_num_seqs=1) as gpu, gpu.steps():
        gpu.engine.generate(PROMPTS[0], max_tokens=2)


@pytest.mark.parametrize("drafts", [None, {"method": "mtp", "num_speculative_tokens": 2}], ids=["ahead", "mtp"])
def test_padding_changes_no_result(hybrid, monkeypatch, drafts):
    """The reference kernels cannot be recorded, so here a graph runs them anew on its padded inputs."""

    def capture(_, step):
        step()
        return step

    monkeypatch.setattr(ReferenceOps, "capture", capture)
    options = {"language_model_only": True, "kernels": "reference", "dtype": "float32", "speculative_config": drafts}
    settings = DRAWN | {"max_tokens": 8, "ignore_eos": True, "frequency_penalty": 1.0}
    with watched(hybrid, computes=True, max_num_seqs=4, **options) as gpu:
        outputs = gpu.engine.generate(PROMPTS, logprobs=0, **settings)
        sampled_in_graphs = gpu.engine.generate(PROMPTS, **settings)
    check_against_reference(hybrid, PROMPTS, outputs, tolerance=1e-3)
    assert [output.token_ids for output in sampled_in_graphs] == [output.token_ids for output in outputs]
