"""A failure exits non-zero, with its cause and no traceback."""

import socket
import subprocess
import sys

import pytest

from quantserve.cli.main import normalize
from quantserve.errors import OptionError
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
        ([BASE, "--enable-lora"], "--enable-lora"),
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


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("serve a_b --max_model_len=1_0", "serve a_b --max-model-len=1_0"),
        ("serve m --served-model-name a b -tp 2", "serve m --served-model-name a --served-model-name b -tp 2"),
        ("serve m --api_key a b", "serve m --api-key a --api-key b"),
        ("serve m --allowed-origins a b", "serve m --allowed-origins a --allowed-origins b"),
        ("serve --served-model-name a m", "serve --served-model-name a m"),
        ("chat --model m --api-key k why", "chat --model m --api-key k why"),
        ("bench --model m --api-key k url", "bench --model m --api-key k url"),
    ],
)
def test_vllm_spellings(typed, meant):
    assert normalize(typed.split()) == meant.split()


@pytest.mark.parametrize("rest", ["--host 0.0.0.0", "--served_model_name=chat", "-tp 2"])
def test_the_flag_after_a_missing_key_is_no_key(rest):
    with pytest.raises(OptionError, match="--api-key has no value"):
        normalize(f"serve m --api-key {rest}".split())
