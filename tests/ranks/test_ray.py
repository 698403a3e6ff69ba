"""Ray places the ranks, and contacts nothing but them."""

import ipaddress
import re
import shutil
import subprocess
import sys

import pytest

from tests.support.fixtures import TINY

SCRIPT = """
import sys
from safetensors.torch import load_file
from quantserve import Engine

expected = load_file(sys.argv[1] + "/expected.safetensors")
with Engine(sys.argv[1], kernels="reference", dtype="float32", device="cpu", tensor_parallel_size=2) as engine:
    error = engine.score(expected["input_ids"][0]) - expected["logits"][0].log_softmax(-1)
    assert error.abs().max() < 2e-3
"""


@pytest.mark.skipif(not (shutil.which("strace") and shutil.which("ip")), reason="needs strace and iproute2")
def test_ray_ranks_are_right_and_use_loopback_only(tmp_path):
    trace = tmp_path / "trace"
    # In a network of its own, so that a failure of this test still reaches nobody.
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    traced = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,bind", "-e", "signal=none", "-o", trace]
    subprocess.run([*isolated, *traced, sys.executable, "-c", SCRIPT, TINY / "gptq-4bit"], check=True)
    found = re.findall(r'(connect|bind)\(.*?htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert len(found) > 10

    def is_local(call, port, text):
        address = ipaddress.ip_address(text.removeprefix("::ffff:"))
        return address.is_loopback or (call == "bind" and port == "0")

    assert {entry for entry in found if not is_local(*entry)} == set()
