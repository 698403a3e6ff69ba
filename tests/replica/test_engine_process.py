"""The engine in a process of its own, as `serve` has it on a GPU."""

import json
import logging
import pickle
import queue

import psutil
import pytest

from quantserve import Engine, errors
from quantserve.engine.messages import Request
from quantserve.replica import replica
from quantserve.sampling import Sampling
from tests.support import pretend_cuda
from tests.support.adapters import save_tuned_llama
from tests.support.scripted import eventually
from tests.support.serve_process import metric, serve_process

GREETING = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tuned_llama(tmp_path_factory.mktemp("llama"))


def answers(engine):
    settings = {"max_tokens": 8, "seed": 1, "n": 2}
    return [
        engine.generate(["The", [1, 2]], logprobs=2, **settings),
        engine.generate("The", adapter="tuned", **settings),
        engine.chat(GREETING, structured_outputs={"choice": ["yes", "no"]}, **settings),
        engine.score([1, 2, 3]).tolist(),
    ]


def test_it_answers_as_in_the_servers_process_and_its_death_ends_every_request(llama, monkeypatch, caplog):
    # Random weights fail the checks of language. One request at a time is rounded the same way in both.
    options = {"verify_warn_only": True, "lora_modules": {"tuned": str(llama / "tuned")}, "max_num_seqs": 1}
    with Engine(llama, **options) as engine:
        truth, findings = answers(engine), engine._replica.report.findings
    monkeypatch.setattr(replica, "has_own_process", lambda *_: True)
    caplog.clear()
    with caplog.at_level(logging.INFO, "quantserve"), Engine(llama, **options) as engine:
        apart = engine._replica.engine
        assert "The KV cache holds" in caplog.text
        assert [each.outcome for each in engine._replica.report.findings] == [each.outcome for each in findings]
        assert apart.stats.steps == 0
        assert answers(engine) == truth
        assert apart.stats.steps > 0
        with pytest.raises(errors.InvalidRequest, match="maximum context length is 128"):
            engine.generate([1] * 200)

        child, outputs = psutil.Process(apart._process._process.pid), queue.SimpleQueue()
        child.suspend()
        apart.submit(Request(prompt=[1], sampling=Sampling(max_tokens=100)), outputs.put)
        child.kill()
        (output,) = outputs.get(timeout=120)
        assert isinstance(output.error, errors.RankFailure) and "process died" in str(output.error)
        with pytest.raises(errors.RankFailure, match="process died"):
            engine.generate("The")


def test_an_error_at_its_start_is_raised_as_it_is_and_leaves_no_process(llama, monkeypatch):
    monkeypatch.setattr(replica, "has_own_process", lambda *_: True)
    before = set(psutil.Process().children())
    with pytest.raises(errors.QuantServeError, match="--kv-cache-memory-bytes") as raised:
        Engine(llama, verify=False, kv_cache_memory_bytes=1024, max_model_len=128)
    assert not isinstance(raised.value, errors.RankFailure)
    assert set(psutil.Process().children()) <= before


def test_serve_on_a_gpu_has_it_and_it_ends_with_a_server_that_is_killed(llama, tmp_path):
    flags = ["--device", "cuda", "--no-verify", "--max-num-seqs", 2, "--max-num-batched-tokens", 16]
    with serve_process(llama, *flags, "--log-format", "json", env=pretend_cuda.environment(tmp_path)) as server:
        (child,) = (each for each in psutil.Process(server.process.pid).children() if "engine" in str(each.cmdline()))
        body = {"model": str(llama), "prompt": [1] * 20, "max_tokens": 5, "ignore_eos": True}
        assert server.http.post("/v1/completions", json=body).json()["usage"]["completion_tokens"] == 5
        assert metric(server, "quantserve_engine_steps_total") >= 6
        assert any("triton kernels" in json.loads(line)["message"] for line in server.log().splitlines())
        server.process.kill()
        eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 120)


@pytest.mark.parametrize(
    "error",
    [
        errors.AdapterUnavailable("tuned", "It is gone."),
        errors.CheckpointError.of("disk_full", "No room."),
        errors.NonFiniteLogits(),
        errors.VerificationError("Garbage.", 7.5),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_passes_between_processes_whole(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
