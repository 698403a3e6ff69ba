"""What happens to requests and processes when a rank, or the leader, is lost."""

import os
import signal
import threading
import time
from types import SimpleNamespace

import openai
import psutil
import pytest

from quantserve import Engine
from quantserve.errors import RankFailure
from quantserve.replica import lifecycle
from tests.support.fixtures import QUICK, TINY, layout
from tests.support.scripted import eventually
from tests.support.serve_process import serve_process
from tests.support.tiny_models import save_tiny_model


def still_alive(processes):
    deadline = time.monotonic() + 15
    while time.monotonic() < deadline and (processes := [p for p in processes if is_running(p)]):
        time.sleep(0.1)
    return processes


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def endless_stream(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    stream = client.completions.create(
        model="m", prompt=[1], max_tokens=30_000, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    return stream


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    save_tiny_model(folder, "llama", max_position_embeddings=32768)
    return [folder, "--served-model-name=m", "--max-num-seqs=2", "--device=cpu", "--no-verify"]


@pytest.mark.parametrize(("blow", "message"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "has been silent")])
def test_a_lost_rank_fails_requests_within_ten_seconds(blow, message):
    with Engine(TINY / "base", device="cpu", **QUICK, **layout(2, 1)) as engine:
        if blow == signal.SIGKILL:  # the other is frozen before its first step
            engine.score([1, 2])
        victim = psutil.Process(engine._replica.engine._core.ranks._peers[1].hello.process)
        victim.send_signal(blow)
        began = time.monotonic()
        try:
            with pytest.raises(RankFailure, match=f"Rank 1 .* {message}"):
                engine.generate([[1, 2]], max_tokens=100)
            assert time.monotonic() - began < 10
            with pytest.raises(RankFailure, match=message):
                engine.score([1])
        finally:
            if is_running(victim):
                victim.kill()


def test_a_dead_ray_actor_ends_streams_in_an_error_and_leaves_nothing(flags, tmp_path, monkeypatch):
    report = tmp_path / "termination"
    monkeypatch.setenv("QUANTSERVE_TERMINATION_LOG", str(report))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")  # which CPU ranks ignore
    with serve_process(*flags, "-tp", 2) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        actors = [child for child in children if is_running(child) and "RankActor" in " ".join(child.cmdline())]
        assert len(actors) == 2
        stream = endless_stream(server)
        actors[0].kill()
        began = time.monotonic()
        with pytest.raises(openai.APIError, match="Rank"):
            list(stream)
        assert time.monotonic() - began < 10
        assert server.process.wait(30) == 1
        assert '"RankFailed"' in report.read_text()
        assert not still_alive(children)


@pytest.mark.parametrize(("blow", "backend"), [(signal.SIGKILL, "ray"), (signal.SIGINT, "mp")])
def test_no_process_outlives_the_leader(flags, blow, backend):
    with serve_process(*flags, "-pp", 2, "--distributed-executor-backend", backend) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        assert len(children) >= 3
        with endless_stream(server):
            server.process.send_signal(blow)
            assert server.process.wait(30) == (0 if blow == signal.SIGINT else -blow)
        assert not still_alive(children)
        assert "Traceback" not in server.log()


def test_sigterm_lets_running_streams_finish(flags):
    with serve_process(*flags, env=os.environ) as server:  # not forked, so that the interpreter's own exit counts
        request = {"model": "m", "prompt": [1], "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=request) as reply:
            lines = reply.iter_lines()
            next(lines)
            for _ in range(2):
                os.kill(server.process.pid, signal.SIGTERM)
            *_, last, done = filter(None, lines)
        assert '"length"' in last
        assert done == "data: [DONE]"
        assert server.process.wait(30) == 0


def test_ctrl_c_cuts_a_drain_short(flags):
    with serve_process(*flags, "--drain-seconds=600") as server, endless_stream(server) as stream:
        server.process.terminate()
        while "Stopping, with 1 requests" not in server.log():
            next(stream)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)
        assert server.process.wait(30) == 0


def test_the_liveness_probe_fails_only_while_a_step_is_stuck(monkeypatch):
    monkeypatch.setattr(lifecycle, "_STUCK_SECONDS", 1)
    with Engine(TINY / "base", device="cpu", **QUICK) as engine:
        leader = SimpleNamespace(_replica=None)

        def answers(status):
            eventually(lambda: lifecycle._LeaderPod._live(leader)[0] == status)

        answers(200)  # still loading
        leader._replica, freed = engine._replica, threading.Event()
        monkeypatch.setattr(engine._replica.engine._core, "turn", lambda _: freed.wait(30))
        answers(500)
        freed.set()
        answers(200)
