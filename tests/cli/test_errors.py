"""A failure exits non-zero, with its cause and no traceback."""

import socket
import subprocess
import sys

import pytest

from tests.support.fixtures import TINY

BASE = TINY / "base"


def run(*arguments):
    done = subprocess.run([sys.executable, "-m", "quantserve", *map(str, arguments)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no/such/model"], "not found"),
        ([], "Name a model"),
        ([BASE, "--model", "other"], "Two models"),
        ([BASE, "--headless"], "--headless"),
        ([BASE, "--served-model-name", "a", "--lora-modules", "a=b"], "Choose another name"),
        ([BASE, "--load-format", "dummy"], "--load-format must be one of"),
        ([BASE, "--gpu-memory-utilization", "90"], "at most 1"),
    ],
)
def test_bad_arguments(arguments, message):
    done = run("serve", "--port=0", "--grpc-port=0", *arguments)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.parametrize(("busy", "free"), [("--port", "--grpc-port"), ("--grpc-port", "--port")])
def test_a_busy_port(busy, free):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = run("serve", BASE, busy, port, free, 0)
    assert done.returncode == 1
    assert str(port) in done.stderr
    assert busy in done.stderr


def test_verify_prints_each_check_and_fails_over_a_limit():
    done = run("verify", TINY / "ct-w4a16", "--max_kl", "1e-9", "--trust-remote-code", "--device=cpu")
    assert done.returncode == 1
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["passed", "failed", *["skipped"] * 3]
    assert "--trust-remote-code has no effect" in done.stderr
    assert "over --max-kl 1e-09" in done.stderr
